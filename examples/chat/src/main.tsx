import { createRoot } from "react-dom/client";

import { loadMessages } from "./api.ts";
import { Chat } from "./chat.tsx";

// The chat's id is in the URL, so that a reload opens the same chat.
const chatId = new URLSearchParams(location.search).get("chat") ?? crypto.randomUUID();
history.replaceState(null, "", `?${new URLSearchParams({ chat: chatId })}`);

const root = createRoot(document.querySelector("main") as HTMLElement);
try {
  root.render(<Chat id={chatId} initialMessages={await loadMessages(chatId)} />);
} catch (error) {
  root.render(<p role="alert">Cannot load the chat. Is `runlog serve` running? {String(error)}</p>);
}
