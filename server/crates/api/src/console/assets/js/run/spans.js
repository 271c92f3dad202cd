// Folds events into calls, and each call into spans: one time interval per phase.

import { getRequestId } from "./log.js";

/** @import { Preview } from "../types.js" */
/** @import { ParsedEvent } from "./log.js" */

/**
 * @typedef {object} Span
 * @property {"model" | "tool" | "step" | "child" | "approval" | "wait"} kind
 * @property {string} label
 * @property {string} subject For a workflow's call, whose label is its node: the tool or the model.
 * @property {string} detail
 * @property {string} state
 * @property {number} start
 * @property {number} [end]
 * @property {ParsedEvent[]} events Its start event and end event.
 */

/**
 * @typedef {object} Call A request, a child run or a timer.
 * @property {Span["kind"]} kind
 * @property {string} name
 * @property {string} tag The algorithm's label for the call.
 * @property {string} [node] The workflow node that made it.
 * @property {number} [index] Its item in that node's map.
 * @property {string} state
 * @property {ParsedEvent} request
 * @property {ParsedEvent} [result]
 * @property {ParsedEvent} [approval] The approval request, or its decision.
 * @property {ParsedEvent} [correction] The approval that replaced the arguments.
 * @property {ParsedEvent} [question]
 * @property {ParsedEvent} [attemptFailure] The latest failure of an attempt.
 * @property {boolean} [isCutOff] Whether it was open when the run ended.
 * @property {Span} span The latest span.
 * @property {number} attempt The number of attempts that the log shows.
 */

/** A shorter wait for a worker gets no row. */
const MIN_VISIBLE_WAIT_MS = 50;
/** A node's id, and for a map, the index of one of its 100,000 items. */
const NODE_TAG = /^([^:]+)(?::(\d{1,5}))?$/;
const RESULT_TYPES = /\.(completed|failed|fired)$/;
const MODEL_ATTEMPT_TYPES = /\.llm\.\w*(delta|completed|failed)$/;

/**
 * The state of whatever was open when the run ended with `outcome`.
 * @param {ParsedEvent} outcome
 */
export function getCutOffState(outcome) {
  return outcome.body.kind === "cancelled" ? "cancelled" : "stopped";
}

export class Spans {
  /** @type {Span[]} */
  all = [];
  /** @type {Call[]} */
  calls = [];
  /**
   * By the id of the request, and also by `call ID` or `child ID`.
   * @type {Map<string, Call>}
   */
  #callsById = new Map();
  /** @type {Map<string, string>} */
  #callNames = new Map();
  /**
   * The latest timeout timer of a state machine.
   * @type {Call | undefined}
   */
  #fsmTimeoutCall;
  #isWorkflow = false;

  /**
   * Returns the call that `event` belongs to.
   * @param {ParsedEvent} event
   */
  findCall(event) {
    const { type, body, causation_id } = event;
    if (type.startsWith("aaa.child.")) {
      return this.#callsById.get(body.child_run_id ? `child ${body.child_run_id}` : causation_id);
    }
    if (!/^(aaa|runlog)\./.test(type)) return undefined;
    if (/^(aaa\.approval|runlog\.(question|step|tool))\./.test(type)) {
      return this.#callsById.get(body.call_id ? `call ${body.call_id}` : causation_id);
    }
    return this.#callsById.get(
      typeof body.request === "string" ? body.request : getRequestId(event),
    );
  }

  /** @param {ParsedEvent} event */
  add(event) {
    const { type, body } = event;
    switch (type) {
      case "aaa.run.started":
        this.#isWorkflow = body.algo === "workflow";
        return;
      case "aaa.llm.requested":
        return this.#openCall(event, "model", body.request?.model ?? "Model", body.tag);
      case "aaa.tool.requested":
        return this.#openCall(
          event,
          body.step ? "step" : "tool",
          body.name ?? "Tool",
          body.call_id,
          `call ${body.call_id}`,
        );
      case "aaa.validate.requested":
        return this.#openCall(event, "tool", `Validate with ${body.validator ?? "a validator"}`);
      case "aaa.memory.requested":
        return this.#openCall(event, "tool", `Memory: ${body.op ?? "request"}`, body.tag);
      case "aaa.child.started":
        return this.#openCall(
          event,
          "child",
          this.#getChildName(event),
          body.tag,
          `child ${body.child_run_id}`,
        );
      case "runlog.timer.set":
        return this.#openCall(event, "wait", "Timer", body.kind);
      case "aaa.fsm.transitioned": {
        // The machine ignores the timeout of a state that it has left.
        const timer = this.#fsmTimeoutCall;
        if (timer && !timer.result) this.#endSpan(timer, event, "stopped");
        return;
      }
      case "aaa.llm.completed":
        for (const { id, name } of body.response?.message?.tool_calls ?? [])
          this.#callNames.set(id, name);
        break;
      case "aaa.run.completed":
        for (const call of this.calls.filter(({ result }) => !result)) {
          call.isCutOff = true;
          this.#endSpan(call, event, getCutOffState(event));
        }
        return;
    }
    const call = this.findCall(event);
    if (call) this.#applyCallEvent(call, event);
  }

  /**
   * Returns the call that `preview` belongs to.
   * @param {Preview} preview
   */
  addPreview({ request, attempt }) {
    const call = this.#callsById.get(request);
    if (call) this.#startModelAttempt(call, attempt, Date.now());
    return call;
  }

  /**
   * A supervisor tags a child with the id of the model's call, whose tool name is more descriptive.
   * @param {ParsedEvent} started
   */
  #getChildName({ body }) {
    return this.#callNames.get(body.tag) ?? body.tag ?? "Child";
  }

  /**
   * @param {Call} call
   * @param {ParsedEvent} event
   */
  #applyCallEvent(call, event) {
    const { type, body } = event;
    if (MODEL_ATTEMPT_TYPES.test(type)) this.#startModelAttempt(call, body.attempt, event.at);
    if (type === "aaa.tool.started") {
      call.attempt = body.attempt;
      const details = [
        body.attempt > 1 && `attempt ${body.attempt}`,
        body.worker && `on ${body.worker}`,
      ];
      const detail = details.filter(Boolean).join(" ");
      const endState = call.state === "running" ? "lost" : "done";
      this.#startNextSpan(call, event, endState, { kind: call.kind, state: "running", detail });
    } else if (type === "aaa.approval.requested") {
      call.approval = event;
      this.#startWait(call, event, "done", "approval", "waiting");
    } else if (type === "runlog.question.asked") {
      call.question = event;
      this.#startWait(call, event, "done", "answer", "waiting");
    } else if (type === "aaa.approval.granted") {
      call.approval = event;
      if (body.arguments) call.correction = event;
      this.#startWait(call, event, "granted", "queued", "queued");
    } else if (type === "aaa.approval.denied") {
      call.approval = event;
      this.#endSpan(call, event, "denied");
    } else if (type.endsWith(".attempt_failed")) {
      this.#applyAttemptFailure(call, event);
    } else if (type === "runlog.tool.interrupted") {
      call.state = call.span.state = "outcome_unknown";
    } else if (type === "runlog.tool.resolved" && call.isCutOff) {
      call.state = call.span.state = "resolved";
    } else if (RESULT_TYPES.test(type)) {
      call.result = event;
      this.#endSpan(call, event, call.state === "denied" ? "denied" : getResultState(event));
      // A child's own outcome replaces the state that the end of this run gave it.
      if (call.isCutOff) call.span.state = call.state;
    }
  }

  /**
   * @param {Call} call
   * @param {ParsedEvent} event
   */
  #applyAttemptFailure(call, event) {
    call.attemptFailure = event;
    if (call.isCutOff) return;
    if (typeof event.body.retry_in_ms === "number") {
      this.#startWait(call, event, "failed", "backoff", "backoff");
    } else if (call.kind === "step") {
      this.#startWait(call, event, "failed", "until the code matches the log", "parked");
    }
  }

  /**
   * No event marks the start of a model's attempt, so it is shown only once it has output or has
   * ended. It began at the end of the backoff at the earliest.
   * @param {Call} call
   * @param {number | undefined} attempt
   * @param {number} time When that became known.
   */
  #startModelAttempt(call, attempt, time) {
    const failure = call.attemptFailure;
    if (call.state === "requested") call.state = call.span.state = "running";
    if (call.state !== "backoff" || !failure) return;
    call.attempt = attempt ?? failure.body.attempt + 1;
    const at = Math.max(failure.at, Math.min(time, failure.at + failure.body.retry_in_ms));
    const { fallback_model } = failure.body;
    const detail = `attempt ${call.attempt}`;
    this.#startNextSpan(call, { ...failure, at }, "done", {
      kind: "model",
      state: "running",
      detail,
    });
    call.span.events = [call.request];
    if (!fallback_model) return;
    call.name = call.span[call.node ? "subject" : "label"] = fallback_model;
  }

  /**
   * @param {ParsedEvent} request
   * @param {Span["kind"]} kind
   * @param {string} name
   * @param {string} [tag]
   * @param {string} [alias]
   */
  #openCall(request, kind, name, tag, alias) {
    const isNodeCall = this.#isWorkflow && kind !== "wait" && tag;
    const [, node, indexText] = (isNodeCall && NODE_TAG.exec(tag)) || [];
    const index = indexText === undefined ? undefined : Number(indexText);
    /** @type {Span} */
    const span = {
      kind,
      label: node === undefined ? name : index === undefined ? node : `${node}[${index}]`,
      subject: node === undefined || kind === "child" ? "" : name,
      detail: kind === "child" ? "child" : node || tag === "main" ? "" : (tag ?? ""),
      state: kind === "child" ? "running" : kind === "wait" ? "waiting" : "requested",
      start: request.at,
      events: [request],
    };
    if (request.type === "aaa.tool.requested") {
      Object.assign(span, { kind: "wait", state: "queued", detail: "queued" });
    }
    const { state } = span;
    const call = { kind, name, tag: tag ?? "", node, index, state, request, span, attempt: 1 };
    this.all.push(span);
    this.calls.push(call);
    if (kind === "wait" && tag === "fsm.timeout") this.#fsmTimeoutCall = call;
    this.#callsById.set(alias ?? request.id, call).set(request.id, call);
  }

  /**
   * @param {Call} call
   * @param {ParsedEvent} event
   * @param {string} endState
   * @param {string} detail
   * @param {string} state
   */
  #startWait(call, event, endState, detail, state) {
    const kind = state === "waiting" ? "approval" : "wait";
    this.#startNextSpan(call, event, endState, { kind, state, detail });
  }

  /**
   * Ends the current span of `call` with `endState`, and starts the span `next`.
   * @param {Call} call
   * @param {ParsedEvent} event
   * @param {string} endState
   * @param {Pick<Span, "kind" | "state" | "detail">} next
   */
  #startNextSpan(call, event, endState, next) {
    const wasQueued = call.state === "queued";
    const span = { ...call.span, ...next, start: event.at, end: undefined, events: [event] };
    if (event.type === "aaa.tool.started") span.events = [call.request];
    if (wasQueued && event.at - call.span.start < MIN_VISIBLE_WAIT_MS) {
      Object.assign(call.span, span);
    } else {
      this.#endSpan(call, event, wasQueued ? "done" : endState);
      this.all.push((call.span = span));
    }
    call.state = next.state;
  }

  /**
   * @param {Call} call
   * @param {ParsedEvent} event
   * @param {string} state
   */
  #endSpan(call, event, state) {
    const { span } = call;
    if (span.end === undefined) {
      if (span.state === "queued" && call.result)
        Object.assign(span, { kind: call.kind, detail: "not run" });
      Object.assign(span, { state, end: Math.max(span.start, event.at) });
      span.events.push(event);
    }
    call.state = state;
  }
}

/** @param {ParsedEvent} result */
function getResultState({ type, body }) {
  if (type.endsWith(".failed")) return "failed";
  if (body.verdict?.ok === false) return "rejected";
  return (body.outcome?.kind ?? "success") === "success" ? "done" : body.outcome.kind;
}
