import type { UseChatHelpers } from "@ai-sdk/react";
import { getToolName, isToolUIPart } from "ai";
import type { ReactNode } from "react";

import type { ChatMessage } from "./api.ts";

interface PartProps {
  part: ChatMessage["parts"][number];
  chat: UseChatHelpers<ChatMessage>;
}

export function MessagePart({ part, chat }: PartProps) {
  if (part.type === "text") return <p>{part.text}</p>;
  if (part.type === "reasoning") {
    return (
      <details>
        <summary>Reasoning</summary>
        {part.text}
      </details>
    );
  }
  if (part.type === "tool-ask_user" && part.state === "input-available") {
    const submitAnswer = (output: string) =>
      void chat.addToolOutput({ tool: "ask_user", toolCallId: part.toolCallId, output });
    return (
      <fieldset>
        <legend>{part.input.question}</legend>
        <TextForm label="Your answer" buttonLabel="Answer" onSubmit={submitAnswer}>
          {part.input.choices?.map((choice) => (
            <button key={choice} type="button" onClick={() => submitAnswer(choice)}>
              {choice}
            </button>
          ))}
        </TextForm>
      </fieldset>
    );
  }
  if (part.type === "tool-ask_user" && part.state === "output-available") {
    return (
      <fieldset>
        <legend>{part.input.question}</legend>
        {part.output}
      </fieldset>
    );
  }
  if (!isToolUIPart(part)) return null;
  return (
    <fieldset>
      <legend>{getToolName(part)}</legend>
      <code>{JSON.stringify(part.input)}</code>
      {part.state === "approval-requested" && (
        <form>
          {[true, false].map((approved) => (
            <button
              key={String(approved)}
              type="button"
              onClick={() => void chat.addToolApprovalResponse({ id: part.approval.id, approved })}
            >
              {approved ? "Approve" : "Deny"}
            </button>
          ))}
        </form>
      )}
      {part.state === "output-available" && <output>{JSON.stringify(part.output)}</output>}
      {part.state === "output-error" && <output>{part.errorText}</output>}
      {part.state === "output-denied" && <output>Denied</output>}
    </fieldset>
  );
}

interface TextFormProps {
  label: string;
  buttonLabel: string;
  isDisabled?: boolean;
  onSubmit: (text: string) => void;
  children: ReactNode;
}

export function TextForm({ label, buttonLabel, isDisabled, onSubmit, children }: TextFormProps) {
  return (
    <form action={(fields) => onSubmit(fields.get("text") as string)}>
      <input name="text" aria-label={label} placeholder={label} pattern=".*\S.*" required />
      <button disabled={isDisabled}>{buttonLabel}</button>
      {children}
    </form>
  );
}
