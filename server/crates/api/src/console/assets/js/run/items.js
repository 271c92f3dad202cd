// Renders one item of a conversation.

import {
  formatCount,
  formatQuantity,
  formatDuration,
  formatMoney,
  formatJson,
  toSentenceCase,
  formatValue,
} from "../format.js";
import { createApprovalButtons } from "../ui/approval.js";
import { h, reconcileChildren, setText } from "../ui/dom.js";
import { createIcon, createIconButton } from "../ui/icons.js";
import { createAnswerForm } from "../ui/question.js";
import {
  createPayloadLoader,
  createExpandableText,
  getScopeAttributes,
  createRunLink,
  createStatusBadge,
  LONG_PREVIEW_CHARACTERS,
} from "../ui/widgets.js";
import { isResult } from "./log.js";
import { getReplyText } from "./transcript.js";

/** @import { Child } from "../ui/dom.js" */
/** @import { ParsedEvent } from "./log.js" */
/** @import { Call } from "./spans.js" */
/** @import { Item } from "./transcript.js" */

/**
 * The context that a run's page passes to its components.
 * @typedef {object} RunContext
 * @property {import("../types.js").Caller} caller
 * @property {(title: string, events: ParsedEvent[]) => void} inspect
 * @property {(event: ParsedEvent) => void} fork
 * @property {(nodeId: string) => void} showMapItems
 */

/**
 * An item's element. If it has `update`, that applies the item's changes to it.
 * @typedef {{element: HTMLElement, update?: () => void}} ItemView
 */

/**
 * Renders the text that `selectText` extracts from the data of `event`.
 * @param {ParsedEvent} event
 * @param {(body: any) => string} selectText
 * @param {"pre" | "div.prose"} [selector]
 */
function renderPayloadField(event, selectText, selector = "pre") {
  if (event.body.$erased) return h(selector, h("span.muted", "Erased"));
  const renderData = (/** @type {unknown} */ data) =>
    createExpandableText(selector, selectText(data));
  return event.claimed ? createPayloadLoader(event, renderData) : renderData(event.data);
}

/** @param {any} body */
function formatCallError({ error }) {
  return `${error?.type}: ${error?.message}`;
}

/** @param {any} outcome */
function formatOutcome({ value, reason } = {}) {
  const answer = value?.text ?? value?.answer ?? value?.candidate ?? value;
  return [reason, answer === null || answer === undefined ? "" : formatValue(answer)]
    .filter(Boolean)
    .join("\n");
}

/**
 * @param {RunContext} context
 * @param {string} title
 * @param {ParsedEvent[]} events
 */
function renderToolbar(context, title, events) {
  const result = events.find(isResult);
  const fork = () => result && context.fork(result);
  return h(
    "span.toolbar",
    createIconButton("search", "Show its events", {
      onclick: () => context.inspect(title, events),
    }),
    result &&
      createIconButton("fork", "Fork from here", {
        onclick: fork,
        ...getScopeAttributes(context.caller, "run"),
      }),
  );
}

/**
 * A question that has been approved waits for its answer instead.
 * @param {Pick<Call, "approval" | "state">} call
 */
function needsApproval({ approval, state }) {
  return state === "waiting" && approval?.type === "aaa.approval.requested";
}

/**
 * @param {RunContext} context
 * @param {Call} call
 * @param {...Child} details
 */
function renderCallHeading(context, call, ...details) {
  const { span, request, approval, result, state } = call;
  const events = [request, approval, result].filter((event) => event !== undefined);
  const waitLabel = needsApproval(call) ? "Needs approval" : "Needs an answer";
  return h(
    "header",
    h("strong", { title: span.label }, span.label),
    span.subject && h("span.muted", span.subject),
    ...details,
    renderToolbar(context, span.label, events),
    state !== "done" && createStatusBadge(state, state === "waiting" ? waitLabel : undefined),
    result && h("span.muted.number", formatDuration(result.at - request.at)),
  );
}

/** @param {Call} call */
function renderAttemptFailure({ attemptFailure, state }) {
  if (!attemptFailure || state === "failed") return null;
  const { attempt, error } = attemptFailure.body;
  return h("p.muted", error && `Attempt ${attempt} failed: ${error.message}`);
}

/** @param {ParsedEvent | undefined} result */
function describeReply(result) {
  const { usage, cost, response } = result?.body ?? {};
  const details = [
    usage &&
      `${formatCount(usage.prompt_tokens ?? 0)} in, ${formatCount(usage.completion_tokens ?? 0)} out`,
    usage?.reasoning_tokens && `${formatCount(usage.reasoning_tokens)} of them reasoning`,
    typeof cost === "number" && cost > 0 && formatMoney(cost),
    response?.finish_reason === "length" && "truncated",
  ];
  return details.filter(Boolean).join(" · ");
}

/**
 * A reply is updated in place, so that its text can be selected and clicked while it streams.
 * @param {RunContext} context
 * @param {Call} call
 * @param {Item} item
 * @returns {ItemView}
 */
function createReplyView(context, call, item) {
  const [answerText, reasoningText] = [new Text(), new Text()];
  const [heading, footer, answer] = [h("div"), h("div"), h("div.prose.reply-text", answerText)];
  const reasoning = h(
    "details.reasoning",
    h("summary", h("span.muted", "Reasoning")),
    h("div.reasoning-text", reasoningText),
  );
  const element = h("article.item.reply", createIcon("model"), heading, reasoning, answer, footer);
  const update = () => {
    const { result, state } = call;
    const text = getReplyText(item);
    const isLong = result && answerText.length === 0 && text.length > LONG_PREVIEW_CHARACTERS;
    element.dataset.state = state;
    reconcileChildren(heading, [
      renderCallHeading(context, call, h("span.muted", describeReply(result))),
    ]);
    setText(reasoningText, item.draft?.reasoning.shown ?? "");
    setText(answerText, isLong ? "" : text);
    reasoning.hidden = reasoningText.length === 0;
    answer.hidden = answerText.length === 0 && state !== "running";
    const finalText = result?.claimed
      ? renderPayloadField(result, (body) => body.response?.message?.content ?? "", "div.prose")
      : isLong
        ? createExpandableText("div.prose", text, LONG_PREVIEW_CHARACTERS)
        : result?.type === "aaa.llm.failed" && renderFailure(result);
    reconcileChildren(
      footer,
      [renderAttemptFailure(call), finalText].filter((child) => child instanceof HTMLElement),
    );
  };
  update();
  return { element, update };
}

/** @param {ParsedEvent} failure */
function renderFailure({ body }) {
  return h("p.error", body.$erased ? "Erased" : formatCallError(body));
}

/**
 * The controls with which a person decides or answers `call`, if it waits for one.
 * @param {RunContext} context
 * @param {Call} call
 */
function renderPrompt({ caller }, call) {
  const { approval, question, state, name, request } = call;
  const { run_id } = request;
  const renderInboxLink = (/** @type {string} */ label) => h("a", { href: "#/inbox" }, label);
  if (state === "outcome_unknown") {
    const explanation = h("span", "The run ended during this call, so it may have taken effect.");
    return h("div.approval-prompt", explanation, renderInboxLink("Resolve it in the inbox"));
  }
  if (approval && needsApproval(call)) {
    const { call_id, reason, arguments: callArguments } = approval.body;
    const controls = call_id
      ? createApprovalButtons(caller, { run_id, call_id, name, arguments: callArguments })
      : renderInboxLink("Answer it in the inbox");
    return h("div.approval-prompt", h("span", toSentenceCase(reason ?? "")), controls);
  }
  if (!question || state !== "waiting") return null;
  const { call_id, choices } = question.body;
  return h("div.approval-prompt", createAnswerForm(caller, { run_id, call_id, choices }));
}

/**
 * @param {RunContext} context
 * @param {Call} call
 */
function renderToolCall(context, call) {
  const { request, result, attempt, approval, correction } = call;
  const [answer, by] = [approval?.type.match(/granted|denied/)?.[0], approval?.body.by];
  const details = [
    call.kind === "step" && "step",
    approval?.body.expired ? "approval expired" : answer && (by ? `${answer} by ${by}` : answer),
    correction && "arguments corrected",
    attempt > 1 && formatQuantity(attempt, "attempt"),
  ];
  const formatRequest = (/** @type {any} */ body) =>
    body.raw_arguments ?? formatValue(body.arguments ?? body.candidate ?? body);
  const formatResult = (/** @type {any} */ body) =>
    body.error
      ? formatCallError(body)
      : formatValue("result" in body ? body.result : (body.verdict ?? body));
  return h(
    "article.item.call",
    { "data-state": call.state },
    createIcon(call.kind),
    renderCallHeading(context, call, h("span.muted", details.filter(Boolean).join(" · "))),
    h(
      "div.payloads",
      renderPayloadField(correction ?? request, formatRequest),
      result && h("div.result", renderPayloadField(result, formatResult)),
    ),
    renderAttemptFailure(call),
    renderPrompt(context, call),
  );
}

/**
 * @param {RunContext} context
 * @param {Call} call
 */
function renderChildRun(context, call) {
  const { request, result } = call;
  const isTurn = request.body.child_run_id?.startsWith(`${request.run_id}:t`);
  return h(
    "article.item",
    createIcon("child"),
    renderCallHeading(context, call, createRunLink(request.body.child_run_id ?? "")),
    result &&
      !isTurn &&
      renderPayloadField(result, (body) => formatOutcome(body.outcome), "div.prose"),
  );
}

/** @param {Item} item */
function renderMessage({ role = "user", text, event }) {
  const textBlock =
    text === ""
      ? renderPayloadField(event, (body) => body.text ?? "", "div.prose")
      : createExpandableText("div.prose", text);
  const { kind = "success", reason } = event.type === "aaa.session.reply" ? event.body : {};
  if (role === "system") {
    const summary = h("summary", h("strong", "System prompt"), h("span.muted", text.slice(0, 200)));
    return h("article.item", createIcon("note"), h("details", summary, textBlock));
  }
  return h(
    "article.item",
    createIcon(role === "assistant" ? "model" : role === "user" ? "user" : "note"),
    h("header", h("strong", toSentenceCase(role)), kind !== "success" && createStatusBadge(kind)),
    textBlock,
    kind !== "success" && h("p.error", reason),
  );
}

/**
 * @param {RunContext} context
 * @param {Item} item
 */
function renderItem(context, item) {
  const { kind, event, call, text } = item;
  if (call)
    return event.type === "aaa.child.started"
      ? renderChildRun(context, call)
      : renderToolCall(context, call);
  if (kind === "message") return renderMessage(item);
  if (kind === "input") {
    const input = h(
      "div.payloads",
      renderPayloadField(event, (body) => formatJson(body.input)),
    );
    return h("article.item", createIcon("user"), h("header", h("strong", "Input")), input);
  }
  if (kind === "note") {
    const heading = h("header", h("span.muted", text), renderToolbar(context, event.type, [event]));
    return h("article.item.note", createIcon("note"), heading);
  }
  const isNew = formatOutcome(event.body) !== text;
  return h(
    "article.item.outcome",
    createIcon(event.body.kind === "success" ? "check" : "alert"),
    h(
      "header",
      h("strong", "Outcome"),
      renderToolbar(context, "Outcome", [event]),
      createStatusBadge(event.body.kind),
    ),
    isNew && renderPayloadField(event, formatOutcome, "div.prose"),
  );
}

/**
 * @param {RunContext} context
 * @param {Item} item
 * @returns {ItemView}
 */
export function createItemView(context, item) {
  return item.call && item.kind === "reply"
    ? createReplyView(context, item.call, item)
    : { element: renderItem(context, item) };
}
