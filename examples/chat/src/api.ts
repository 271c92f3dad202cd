// Everything that is specific to runlog. The rest of the page is an ordinary use of `useChat`.

import { DefaultChatTransport, type UIMessage } from "ai";

export type ChatMessage = UIMessage<
  { outcome: string },
  never,
  {
    ask_user: { input: { question: string; choices?: string[] }; output: string };
    refund: { input: { order: string }; output: unknown };
  }
>;

const SERVER_URL: string = import.meta.env.VITE_RUNLOG_URL ?? "http://127.0.0.1:7470";
const CHAT_URL = `${SERVER_URL}/v1/agents/support/chat`;

export const transport = new DefaultChatTransport<ChatMessage>({
  api: CHAT_URL,
  // The server has the history, so only the message that the request concerns is sent.
  prepareSendMessagesRequest: ({ id, messages, messageId }) => ({
    body: {
      id,
      messages: [messages.find((message) => message.id === messageId) ?? messages.at(-1)],
    },
  }),
});

/** Returns the latest page of a chat's messages. */
export async function loadMessages(chatId: string): Promise<ChatMessage[]> {
  const response = await fetch(`${CHAT_URL}/${encodeURIComponent(chatId)}`);
  if (!response.ok) throw new Error(await response.text());
  return ((await response.json()) as { messages: ChatMessage[] }).messages;
}

/** Cancels the turn of the assistant message `messageId`. */
export async function cancelTurn(chatId: string, messageId: string): Promise<void> {
  const response = await fetch(`${CHAT_URL}/${encodeURIComponent(chatId)}/cancel`, {
    method: "POST",
    headers: { "content-type": "application/json" },
    body: JSON.stringify({ messageId }),
  });
  if (!response.ok) throw new Error(await response.text());
}
