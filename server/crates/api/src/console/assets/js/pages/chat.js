// A chat with an agent. It is a session, and everything shown comes from the session's log.

import { callRpc, followStream, streamRpc } from "../api.js";
import { createTurn } from "../chat/turn.js";
import { generateId } from "../ids.js";
import { updateQuery } from "../routes.js";
import { Action } from "../ui/action.js";
import { h } from "../ui/dom.js";
import { createEmptyState, createErrorState, createStaleNotice } from "../ui/notices.js";
import { createExpandableText, createPageHeading, getScopeAttributes } from "../ui/widgets.js";

/** @import { Caller, LogEvent, PageContext } from "../types.js" */

/** Within this distance of the end, the view scrolls automatically. */
const NEAR_END_PX = 60;
/** @type {Record<string, string | undefined>} */
const MESSAGE_NOTES = {
  "aaa.session.message": "",
  "runlog.session.queued": "Queued",
  "runlog.session.steered": "Added to the running turn",
  "runlog.session.answered": "Answered the question",
};

/**
 * @param {Caller} caller
 * @param {AbortSignal} signal
 */
function createMessageList(caller, signal) {
  /** @type {Map<number, ReturnType<typeof createTurn>>} */
  const turns = new Map();
  /** @type {Map<number, HTMLElement>} */
  const messagesBySeq = new Map();
  const element = h("div.messages");
  let [nextSeq, hasEnded] = [0, false];

  /** @param {LogEvent} event */
  function addEvent(event) {
    const { type, data, seq, run_id } = event;
    nextSeq = seq + 1;
    const note = MESSAGE_NOTES[type];
    if (note !== undefined) {
      const text = createExpandableText("div.prose", data.text ?? "(over 1 MiB, or erased)");
      const message = h("div.user-message", text, note && h("small.muted", note));
      messagesBySeq.get(data.queued_seq)?.remove();
      messagesBySeq.set(seq, message);
      element.append(message);
    }
    // The id has the turn's number even if the data is claimed or erased.
    const turnNumber = Number(event.id.split(":").at(-1));
    if (type === "aaa.session.message") {
      const turn = createTurn(caller, `${run_id}:t${turnNumber}`, signal);
      turns.set(turnNumber, turn);
      element.append(turn.element);
    }
    if (type === "aaa.session.reply") turns.get(turnNumber)?.showReply(event);
    if (type === "aaa.run.completed") {
      hasEnded = true;
      element.append(h("p.muted", "This session has ended."));
    }
  }

  /**
   * @param {string} sessionId
   * @param {(isConnected: boolean) => void} onConnectionChange
   */
  const followSession = (sessionId, onConnectionChange) =>
    followStream("WatchRun", () => ({ run_id: sessionId, from_seq: nextSeq }), signal, {
      onMessage: ({ events }) => {
        events.forEach(addEvent);
        turns.get(turns.size - 1)?.followTurn();
      },
      isComplete: () => hasEnded,
      onConnectionChange,
    });
  return { element, followSession };
}

/**
 * @param {Caller} caller
 * @param {(text: string, nonce: string) => Promise<void>} sendMessage
 */
function createComposer(caller, sendMessage) {
  const [action, scopeAttributes] = [new Action(), getScopeAttributes(caller, "run")];
  // The nonce changes with the text, so a retry after a lost response starts no second turn.
  let nonce = generateId();
  /** @param {KeyboardEvent} event */
  const onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  };
  const input = h("textarea", scopeAttributes, {
    "aria-label": "Message",
    placeholder: "Message",
    required: true,
    rows: 2,
    "data-key": "/",
    onkeydown,
    oninput: () => (nonce = generateId()),
  });
  const button = h("button.primary", scopeAttributes, "Send");
  /** @param {SubmitEvent} event */
  const onsubmit = (event) => {
    event.preventDefault();
    action.run(button, async () => {
      const text = input.value;
      await sendMessage(text, nonce);
      if (input.value === text) input.value = "";
    });
  };
  /** @type {HTMLFormElement} */
  const form = h("form.composer", { onsubmit }, input, button);
  return h("div", action.element, form);
}

/**
 * @param {HTMLElement} scroller
 * @param {HTMLElement} content
 */
function keepScrolledToEnd(scroller, content) {
  let previousHeight = 0;
  new ResizeObserver(() => {
    const { scrollTop, clientHeight, scrollHeight } = scroller;
    if (previousHeight - scrollTop - clientHeight < NEAR_END_PX) scroller.scrollTop = scrollHeight;
    previousHeight = scrollHeight;
  }).observe(content);
}

/**
 * @param {string} agent
 * @param {PageContext} context
 */
export function renderChatPage(agent, { caller, query, signal }) {
  const session_id = query.get("session") ?? generateId();
  const [messages, notice] = [createMessageList(caller, signal), createStaleNotice()];
  const description = "Each message starts a real run: its tools take effect, and it is billed.";
  const emptyState = createEmptyState("model", `Try ${agent}`, description);
  const scroller = h("div.card.chat-log", emptyState, messages.element, {
    role: "region",
    "aria-label": "Chat",
    tabindex: 0,
  });
  keepScrolledToEnd(scroller, messages.element);

  const showSession = () => {
    emptyState.remove();
    messages
      .followSession(session_id, (isConnected) => notice.setStale(!isConnected))
      .catch((error) => scroller.replaceChildren(createErrorState(error)));
  };
  const composer = createComposer(caller, async (text, nonce) => {
    if (emptyState.parentNode) {
      await callRpc("CreateSession", { session_id, agent, title: "Console chat" });
      if (!signal.aborted) updateQuery({ session: session_id });
      showSession();
    }
    // The first response confirms that the message is stored. The turn continues without a reader.
    const responses = streamRpc("SendMessage", { session_id, text, nonce });
    await responses.next();
    await responses.return(undefined);
  });
  if (query.has("session")) showSession();

  const newChat = h("a.link", { href: `#/agents/${encodeURIComponent(agent)}/chat` }, "New chat");
  const heading = createPageHeading(agent, h("div.actions", newChat));
  heading.prepend(h("a.muted", { href: "#/agents" }, "Agents"), h("span.muted", "/"));
  return h("div.page.narrow.chat", heading, notice.element, scroller, composer);
}
