import { useChat } from "@ai-sdk/react";
import {
  lastAssistantMessageIsCompleteWithApprovalResponses,
  lastAssistantMessageIsCompleteWithToolCalls,
} from "ai";
import { useEffect, useState } from "react";

import { cancelTurn, type ChatMessage, transport } from "./api.ts";
import { MessagePart, TextForm } from "./parts.tsx";

const RECONNECT_DELAY_MS = 1_000;

export function Chat({ id, initialMessages }: { id: string; initialMessages: ChatMessage[] }) {
  const chat = useChat<ChatMessage>({
    id,
    messages: initialMessages,
    transport,
    resume: true,
    sendAutomaticallyWhen: (options) =>
      lastAssistantMessageIsCompleteWithApprovalResponses(options) ||
      lastAssistantMessageIsCompleteWithToolCalls(options),
  });
  const { messages, status, error, sendMessage } = chat;
  const [cancelError, setCancelError] = useState<Error>();
  const lastMessage = messages.at(-1);
  const isTurnOpen = lastMessage?.role === "assistant" && !lastMessage.metadata?.outcome;

  // `fetch` reports a network failure as a TypeError. Repeating the last request is always safe.
  const isDisconnected = error instanceof TypeError && lastMessage !== undefined;
  useEffect(() => {
    if (!isDisconnected) return;
    const timer = setTimeout(() => void sendMessage(), RECONNECT_DELAY_MS);
    return () => clearTimeout(timer);
  }, [isDisconnected, error, sendMessage]);

  async function stopTurn(messageId: string) {
    setCancelError(undefined);
    await cancelTurn(id, messageId);
    // No stream is open while the turn waits for the user.
    if (status === "ready") await chat.resumeStream();
  }

  return (
    <>
      <header>
        <h1>Support</h1>
        <a href="/">New chat</a>
      </header>
      {messages.map((message) => (
        <article key={message.id} className={message.role}>
          {message.parts.map((part, index) => (
            <MessagePart key={index} part={part} chat={chat} />
          ))}
        </article>
      ))}
      {error && <p role="alert">{isDisconnected ? "Reconnecting…" : error.message}</p>}
      {cancelError && <p role="alert">Cannot stop the turn: {cancelError.message}</p>}
      <TextForm
        label="Message"
        buttonLabel="Send"
        isDisabled={isTurnOpen || isDisconnected || status === "submitted"}
        onSubmit={(text) => void sendMessage({ text })}
      >
        {isTurnOpen && (
          <button type="button" onClick={() => stopTurn(lastMessage.id).catch(setCancelError)}>
            Stop
          </button>
        )}
      </TextForm>
    </>
  );
}
