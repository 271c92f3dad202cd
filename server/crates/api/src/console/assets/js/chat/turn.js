// The agent's side of one turn of a chat.

import { callRpc, followStream } from "../api.js";
import { createCardList } from "../inbox/list.js";
import { buildRunHref } from "../routes.js";
import { RunLog } from "../run/log.js";
import { getReplyText } from "../run/transcript.js";
import { requestRefresh, throttle } from "../schedule.js";
import { Action } from "../ui/action.js";
import { h, setText } from "../ui/dom.js";
import { createPollingView, formatError } from "../ui/notices.js";
import {
  createExpandableText,
  createStatusBadge,
  getScopeAttributes,
  LONG_PREVIEW_CHARACTERS,
} from "../ui/widgets.js";

/** @import { Caller, LogEvent } from "../types.js" */

const RENDER_INTERVAL_MS = 40;
const CARD_LIMITS = { itemCount: 50, pageCount: 10 };

/**
 * @param {Caller} caller
 * @param {string} run_id The turn's run.
 * @param {AbortSignal} signal
 */
export function createTurn(caller, run_id, signal) {
  const [streamedText, replyController] = [new Text(), new AbortController()];
  const state = h("span", createStatusBadge("running", "No reply yet"));
  const [reply, decisions] = [h("div", h("div.prose", streamedText)), h("div")];
  const details = h("a.link", { href: buildRunHref(run_id) }, "Details");
  const action = new Action();
  const cancelTurn = async () => void (await callRpc("CancelRun", { run_id }));
  const scopeAttributes = getScopeAttributes(caller, "run");
  const stopButton = action.createButton("button.small", "Stop", cancelTurn, scopeAttributes);
  const footer = h("footer", state, details, stopButton, action.element);
  const element = h("div.turn", decisions, reply, footer);
  let isFollowed = false;

  async function followLog() {
    const log = new RunLog();
    const renderText = throttle(RENDER_INTERVAL_MS, () => {
      if (replyController.signal.aborted) return;
      const item = log.transcript.items.findLast(({ kind }) => kind === "reply");
      setText(streamedText, item ? getReplyText(item) : "");
    });
    const buildRequest = () => ({ run_id, from_seq: log.events.length, previews: true });
    const logSignal = AbortSignal.any([signal, replyController.signal]);
    await followStream("WatchRun", buildRequest, logSignal, {
      onMessage: ({ events, previews }) => {
        for (const event of events) log.add(event);
        for (const preview of previews) log.addPreview(preview);
        renderText();
      },
      isComplete: () => log.outcome !== undefined,
      // The session's stream reports an outage.
      onConnectionChange: () => {},
    });
  }

  /** Polls until one poll has started after the reply, which settles every card. */
  function followDecisions() {
    const list = createCardList(caller, { run_id, kinds: ["approval", "question"] }, signal);
    const pollController = new AbortController();
    const pollSignal = AbortSignal.any([signal, pollController.signal]);
    const view = createPollingView(list.element, pollSignal, async () => {
      const hasReply = replyController.signal.aborted;
      await list.update(CARD_LIMITS);
      if (hasReply) pollController.abort();
    });
    decisions.append(view);
  }

  /** Shows the turn's progress, unless it has its reply. */
  function followTurn() {
    if (isFollowed || replyController.signal.aborted) return;
    isFollowed = true;
    followDecisions();
    followLog().catch((error) => reply.append(h("p.error", formatError(error))));
  }

  /** @param {LogEvent} event An `aaa.session.reply`. */
  function showReply({ claimed, data: { text = "", kind, reason } }) {
    replyController.abort();
    if (stopButton === document.activeElement) details.focus();
    stopButton.remove();
    if (claimed || kind === undefined) {
      state.replaceChildren();
      reply.replaceChildren(h("p.muted", "This reply is over 1 MiB, or has been erased."));
    } else {
      state.replaceChildren(createStatusBadge(kind));
      if (text !== streamedText.data) {
        reply.replaceChildren(createExpandableText("div.prose", text, LONG_PREVIEW_CHARACTERS));
      }
      if (kind !== "success" && reason) reply.append(h("p.error", String(reason)));
    }
    if (isFollowed) requestRefresh();
  }
  return { element, followTurn, showReply };
}
