// Turns a run's events and previews into a stream of tokens.

import type * as v1 from "./gen/v1.ts";

/** A fragment of a model's reply. */
export interface Token {
  /** `reset` retracts the earlier tokens of `request`, whose attempt has failed. */
  kind: "text" | "reasoning" | "arguments" | "reset";
  /** The id of the model request. */
  request: string;
  text: string;
  /** For `arguments`: the index of the tool call in the reply, and the tool's name. */
  callIndex?: number;
  tool?: string;
}

/** The text, the reasoning or one call's arguments, as far as they have been yielded. */
interface Part {
  firstToken: Token;
  loggedText: string;
  /** What follows `loggedText`, and has arrived only in previews. */
  previewedText: string;
}

interface Reply {
  attempt: number;
  parts: Map<string, Part>;
}

/** The fields that the decoded event types have between them. */
interface EventData {
  request: string;
  attempt: number;
  text: string;
  calls: { index: number; name: string; text: string }[];
  response: { message: { content: string | null } };
}

const encoder = new TextEncoder();

export class TokenDecoder {
  readonly #replies = new Map<string, Reply>();

  *decodeEvent({ id, type, data }: v1.Event): Generator<Token> {
    if (data.$erased) return;
    const { request, attempt, text, calls, response } = data as unknown as EventData;
    const resultRequest = id.replace(/:result$/, "");
    switch (type) {
      case "aaa.llm.delta":
        return yield* this.#mergeToken({ kind: "text", request, text }, attempt);
      case "runlog.llm.reasoning_delta":
        return yield* this.#mergeToken({ kind: "reasoning", request, text }, attempt);
      case "runlog.llm.arguments_delta":
        for (const { index: callIndex, name: tool, text } of calls) {
          yield* this.#mergeToken({ kind: "arguments", request, text, callIndex, tool }, attempt);
        }
        return;
      case "runlog.llm.attempt_failed":
        return yield* this.#resetReply(request);
      case "aaa.llm.failed":
        return yield* this.#resetReply(resultRequest);
      case "aaa.llm.completed":
        return yield* this.#completeText(resultRequest, response.message.content ?? "");
    }
  }

  *decodePreview(preview: v1.Preview): Generator<Token> {
    const { kind, request, text, callIndex, tool, attempt, offset } = preview;
    if (kind === "arguments") {
      yield* this.#mergeToken({ kind, request, text, callIndex, tool }, attempt, offset);
    } else if (kind === "text" || kind === "reasoning") {
      yield* this.#mergeToken({ kind, request, text }, attempt, offset);
    }
  }

  /** Yields the new text of `token`. `offset` is a preview's, in UTF-8 bytes. */
  *#mergeToken(token: Token, attempt: number, offset?: number): Generator<Token, void> {
    const { request, text } = token;
    if (this.#replies.get(request)?.attempt !== attempt) yield* this.#resetReply(request);
    const reply = this.#replies.get(request) ?? { attempt, parts: new Map<string, Part>() };
    this.#replies.set(request, reply);
    const key = String(token.callIndex ?? token.kind);
    const part = reply.parts.get(key) ?? { firstToken: token, loggedText: "", previewedText: "" };
    reply.parts.set(key, part);

    const start = encoder.encodeInto(part.previewedText, new Uint8Array(offset ?? 0)).read;
    const knownText = part.previewedText.slice(start, start + text.length);
    const isConsistent = text.startsWith(knownText);
    const newText = text.slice(knownText.length);
    part.previewedText = isConsistent
      ? part.previewedText + newText
      : part.previewedText.slice(0, start) + text;
    if (offset === undefined) {
      part.loggedText += text;
      part.previewedText = part.previewedText.slice(text.length);
    }
    if (!isConsistent) {
      // A server was killed, and the worker did not send the previewed deltas again.
      yield { kind: "reset", request, text: "" };
      for (const { firstToken, loggedText, previewedText } of reply.parts.values()) {
        yield { ...firstToken, text: loggedText + previewedText };
      }
    } else if (newText) {
      yield { ...token, text: newText };
    }
  }

  *#resetReply(request: string): Generator<Token, void> {
    if (this.#replies.delete(request)) yield { kind: "reset", request, text: "" };
  }

  /** Deltas may cover none or only the start of `text`, or differ from it. */
  *#completeText(request: string, text: string): Generator<Token, void> {
    const part = this.#replies.get(request)?.parts.get("text");
    this.#replies.delete(request);
    let streamedText = part ? part.loggedText + part.previewedText : "";
    if (!text.startsWith(streamedText)) {
      yield { kind: "reset", request, text: "" };
      streamedText = "";
    }
    const remainder = text.slice(streamedText.length);
    if (remainder) yield { kind: "text", request, text: remainder };
  }
}
