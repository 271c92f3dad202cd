// Folds events into the items of a conversation.

/** @import { ParsedEvent } from "./log.js" */
/** @import { Preview } from "../types.js" */
/** @import { Call } from "./spans.js" */

/**
 * @typedef {object} Item
 * @property {"message" | "input" | "reply" | "call" | "note" | "outcome"} kind
 * @property {ParsedEvent} event The event that created the item.
 * @property {number} version Incremented on each change.
 * @property {string} text For a reply, its final text. For an outcome, the reply text that is already shown.
 * @property {string} [role]
 * @property {Call} [call]
 * @property {Draft} [draft] For a reply, what its current attempt has streamed.
 */

/**
 * @typedef {object} Draft
 * @property {number} attempt
 * @property {StreamedText} text
 * @property {StreamedText} reasoning
 */

/**
 * @typedef {object} StreamedText
 * @property {string} logged What the delta events contain.
 * @property {string} previewed `logged`, and the previews since the one at offset 0.
 * @property {string} shown Not shortened when a reconnection restarts the previews.
 */

/** @type {Record<string, "text" | "reasoning" | undefined>} */
const DELTA_KINDS = { "aaa.llm.delta": "text", "runlog.llm.reasoning_delta": "reasoning" };

const USER_MESSAGE_TYPES = [
  "aaa.session.message",
  "runlog.session.steered",
  "runlog.session.answered",
];

/** @type {Record<string, ((body: any) => string | false) | undefined>} */
const NOTE_FORMATTERS = {
  "aaa.plan.created": ({ steps }) => `Made a plan of ${steps?.length ?? "several"} steps`,
  "aaa.plan.revised": ({ steps }) =>
    `Revised the plan, with ${steps?.length ?? "several"} new steps`,
  "aaa.route.selected": ({ route }) => `Chose the route ${route}`,
  "aaa.node.skipped": ({ node_id }) => `Skipped ${node_id}`,
  "runlog.node.failed": ({ node_id, error }) => `${node_id} failed: ${error?.message}`,
  "aaa.fsm.transitioned": ({ from, to, on }) => `${from} → ${to}, on ${on}`,
  "aaa.fsm.ignored": ({ state, event }) => `Ignored ${event} in the state ${state}`,
  "aaa.context.summary": ({ upto }) => `Summarised the first ${upto} messages`,
  "aaa.guard.verdict": ({ guard, action, stage, mode }) =>
    action !== "allow" && `Guard ${guard} on ${stage}: ${action} (${mode})`,
  "runlog.llm.redacted": () => "A guard redacted the request before it was sent",
  "runlog.session.queued": ({ on_busy, text }) => `Queued a message (${on_busy}): ${text ?? ""}`,
  "runlog.run.interrupted": () => "A new message interrupted this run",
  "runlog.run.paused": ({ reason, message }) => `Paused: ${message ?? reason}`,
  "runlog.run.resumed": () => "Resumed",
  "runlog.tool.resolved": ({ name, no_effect, by }) =>
    `${by ?? "A person"} found that ${name} ${no_effect ? "had no effect" : "took effect"}`,
  "runlog.budget.changed": () => "The budget was changed",
  "runlog.run.retried": ({ run_id }) => `Retried as ${run_id}`,
  "aaa.run.erased": () => "This run has been erased. What is left has no content.",
};

/** @param {ParsedEvent} event An event with a user-defined type. */
function describeSignal({ type, data, claimed }) {
  const text = JSON.stringify(data);
  return claimed || text === "{}" ? `Event ${type}` : `Event ${type} ${text.slice(0, 300)}`;
}

/**
 * Returns the draft of the reply `item`, which is empty if it was another attempt's.
 * @param {Item} item
 * @param {number} attempt
 */
function selectDraft(item, attempt) {
  const createText = () => ({ logged: "", previewed: "", shown: "" });
  if (item.draft?.attempt !== attempt) {
    item.draft = { attempt, text: createText(), reasoning: createText() };
  }
  return item.draft;
}

/**
 * @param {StreamedText} text
 * @param {string} knownText
 */
function showKnownText(text, knownText) {
  if (!text.shown.startsWith(knownText)) text.shown = knownText;
}

/**
 * The text of the reply `item`: what has been streamed, until the call has its result.
 * @param {Item} item
 */
export function getReplyText({ call, text, draft }) {
  return call?.result ? text : (draft?.text.shown ?? "");
}

export class Transcript {
  /** @type {Item[]} */
  items = [];
  /** @type {Map<Call, Item>} */
  #openItems = new Map();
  /** The task and the system prompts, which requests repeat. */
  #shownMessages = new Set();
  #hasModelRequest = false;
  #forkedAt = -1;
  /** If false, the algorithm generated the messages with the role `user`. */
  #hasInputMessages = false;

  /**
   * @param {ParsedEvent} event
   * @param {Call | undefined} call The call that `event` belongs to.
   */
  add(event, call) {
    const { type, body } = event;
    const item = call && this.#openItems.get(call);
    if (item) this.#update(item, event);
    else if (call?.request === event && type !== "runlog.timer.set") this.#addCall(call);
    if (call?.result) this.#openItems.delete(call);

    const note = /^(aaa|runlog)\./.test(type)
      ? NOTE_FORMATTERS[type]?.(body)
      : describeSignal(event);
    if (note && !body.$erased) this.#addItem("note", event, note);
    if (type === "aaa.run.started") this.#addInput(event);
    if (USER_MESSAGE_TYPES.includes(type)) this.#addItem("message", event, body.text).role = "user";
    if (type === "aaa.session.reply") this.#addItem("message", event, body.text).role = "assistant";
    if (event.seq === this.#forkedAt)
      this.#addItem("note", event, "Forked here. What is above is a copy.");
    if (type === "aaa.run.completed") {
      for (const openItem of this.#openItems.values()) {
        // No reply will complete the text that has been streamed.
        openItem.draft = undefined;
        openItem.version++;
      }
      this.#addItem("outcome", event, this.items.findLast(({ kind }) => kind === "reply")?.text);
    }
  }

  /**
   * @param {Call} call
   * @param {Preview} preview
   */
  addPreview(call, { kind, attempt, offset, text }) {
    const item = this.#openItems.get(call);
    if (!item || call.isCutOff || (kind !== "text" && kind !== "reasoning")) return;
    const part = selectDraft(item, attempt)[kind];
    part.previewed = (offset === 0 ? part.logged : part.previewed) + text;
    showKnownText(part, part.previewed);
    item.version++;
  }

  /** @param {ParsedEvent} event */
  #addInput(event) {
    const { task, ...rest } = event.body.input ?? {};
    this.#forkedAt = event.body.forked_from?.seq ?? -1;
    if (event.body.algo?.startsWith("aaa.session:")) return;
    this.#hasInputMessages = "messages" in rest;
    if (typeof task === "string") {
      this.#shownMessages.add(task);
      this.#addItem("message", event, task).role = "user";
    }
    if (event.claimed || Object.keys(rest).some((key) => key !== "messages")) {
      this.#addItem("input", event, "");
    }
  }

  /** @param {Call} call */
  #addCall(call) {
    const isModel = call.request.type === "aaa.llm.requested";
    if (isModel) this.#addPrompt(call.request);
    const item = this.#addItem(isModel ? "reply" : "call", call.request, "");
    this.#openItems.set(call, Object.assign(item, { call }));
  }

  /**
   * Adds the messages of the request `event` that are not in the conversation yet.
   * @param {ParsedEvent} event
   */
  #addPrompt(event) {
    /** @type {{role: string, content: string | null, name?: string | null}[]} */
    const messages = event.body.conv?.delta ?? event.body.request?.messages ?? [];
    const lastShownIndex = this.#hasModelRequest
      ? messages.findLastIndex(({ role }) => role === "assistant")
      : -1;
    const isUserInput = !this.#hasModelRequest && this.#hasInputMessages;
    this.#hasModelRequest = true;
    for (const { role, content, name } of messages.slice(lastShownIndex + 1)) {
      if (role === "tool" || !content || this.#shownMessages.has(content)) continue;
      if (role === "system") this.#shownMessages.add(content);
      this.#addItem("message", event, content).role =
        role === "user" && !isUserInput && !name?.startsWith("runlog-steer-") ? "prompt" : role;
    }
  }

  /**
   * @param {Item} item
   * @param {ParsedEvent} event
   */
  #update(item, { type, body }) {
    item.version++;
    const deltaKind = DELTA_KINDS[type];
    if (deltaKind) {
      const part = selectDraft(item, body.attempt)[deltaKind];
      part.logged += body.text ?? "";
      showKnownText(part, part.logged);
    } else if (type === "runlog.llm.attempt_failed" || type === "aaa.llm.failed") {
      item.draft = undefined;
    } else if (type === "aaa.llm.completed") {
      item.text = body.response?.message?.content ?? "";
    }
  }

  /**
   * @param {Item["kind"]} kind
   * @param {ParsedEvent} event
   * @param {string | null | undefined} text
   */
  #addItem(kind, event, text) {
    /** @type {Item} */
    const item = { kind, event, text: text ?? "", version: 0 };
    this.items.push(item);
    return item;
  }
}
