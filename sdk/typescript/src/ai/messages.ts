/** Converts between the AI SDK's messages and runlog's. */

import type { ModelMessage } from "ai";

import { UnsupportedFeatureError } from "../errors.ts";
import { dumpJson, isRecord } from "../json.ts";
import type { Message, ModelResponse, Part } from "../model.ts";
import type { GenerateResult, PromptMessage, PromptPart } from "./types.ts";

type FilePart = Extract<PromptPart, { type: "file" }>;
type ToolResultPart = Extract<PromptPart, { type: "tool-result" }>;

const FINISH_REASONS = new Map<string, GenerateResult["finishReason"]["unified"]>([
  ["stop", "stop"],
  ["length", "length"],
  ["tool_calls", "tool-calls"],
  ["content_filter", "content-filter"],
]);

export function buildUnsupportedError(feature: string): UnsupportedFeatureError {
  return new UnsupportedFeatureError(`${feature} cannot be expressed in a runlog model request`);
}

/** `cacheControl` is ignored, since the server places the cache breakpoints. */
export function checkProviderOptions(
  subject: string,
  options: PromptMessage["providerOptions"],
): void {
  for (const [provider, settings] of Object.entries(options ?? {})) {
    const name = Object.keys(settings).find(
      (key) => !["cacheControl", "imageDetail"].includes(key),
    );
    if (name) throw buildUnsupportedError(`providerOptions.${provider}.${name} of ${subject}`);
  }
}

function convertFile({ data, mediaType, filename, providerOptions }: FilePart): Part {
  const category = mediaType.split("/")[0];
  if (category === "video") throw buildUnsupportedError(`an attachment of type ${mediaType}`);
  const type = category === "image" || category === "audio" ? category : "file";
  const detail = providerOptions?.openai?.imageDetail as string | undefined;
  const part = { type, media_type: mediaType, name: filename, detail } as const;
  switch (data.type) {
    case "url":
      return { ...part, url: data.url.href };
    case "data":
      return { ...part, data: typeof data.data === "string" ? data.data : data.data.toBase64() };
    case "text":
      return { ...part, data: Buffer.from(data.text).toBase64() };
    case "reference":
      throw buildUnsupportedError("a reference to a file that the provider stores");
  }
}

function convertContent(
  role: Message["role"],
  content: readonly (PromptPart | { type: "custom" })[],
): Message {
  const texts: string[] = [];
  const message = { role, parts: [] as Part[], tool_calls: [] as Required<Message>["tool_calls"] };
  for (const part of content) {
    if (part.type === "text") {
      checkProviderOptions("a text part", part.providerOptions);
      texts.push(part.text);
    } else if (part.type === "file") {
      checkProviderOptions("a file part", part.providerOptions);
      message.parts.push(convertFile(part));
    } else if (part.type === "tool-call" && !part.providerExecuted) {
      const input = isRecord(part.input) ? part.input : {};
      message.tool_calls.push({ id: part.toolCallId, name: part.toolName, arguments: input });
    } else if (part.type !== "reasoning") {
      throw buildUnsupportedError(`a "${part.type}" part in a message of the role ${role}`);
    }
  }
  return { ...message, content: texts.length > 0 ? texts.join("\n") : null };
}

function convertToolResult({ toolCallId, toolName, output }: ToolResultPart): Message {
  const message = { role: "tool", tool_call_id: toolCallId, name: toolName } as const;
  switch (output.type) {
    case "content":
      return { ...convertContent("tool", output.value), ...message };
    case "execution-denied":
      return {
        ...message,
        content: `ApprovalDenied: ${output.reason ?? "the call was denied"}`,
        is_error: true,
      };
    default: {
      const content = typeof output.value === "string" ? output.value : dumpJson(output.value);
      return { ...message, content, is_error: output.type.startsWith("error-") };
    }
  }
}

export function convertPrompt(prompt: readonly PromptMessage[]): Message[] {
  return prompt.flatMap((message): Message[] => {
    checkProviderOptions("a message", message.providerOptions);
    if (message.role === "system") return [{ role: "system", content: message.content }];
    if (message.role !== "tool") return [convertContent(message.role, message.content)];
    return message.content.filter((part) => part.type === "tool-result").map(convertToolResult);
  });
}

export function convertResponse({
  message,
  usage,
  model,
  finish_reason: raw,
}: ModelResponse): GenerateResult {
  const calls = (message.tool_calls ?? []).map((call) => ({
    type: "tool-call" as const,
    toolCallId: call.id ?? "",
    toolName: call.name,
    input: call.raw_arguments ?? dumpJson(call.arguments),
  }));
  const {
    cached_tokens: cacheRead = 0,
    cache_write_tokens: cacheWrite = 0,
    reasoning_tokens: reasoning = 0,
  } = usage ?? {};
  return {
    content: message.content ? [{ type: "text", text: message.content }, ...calls] : calls,
    finishReason: {
      unified: FINISH_REASONS.get(raw ?? (calls.length > 0 ? "tool_calls" : "stop")) ?? "other",
      raw: raw ?? undefined,
    },
    usage: {
      inputTokens: {
        total: usage?.prompt_tokens,
        noCache: usage && usage.prompt_tokens - cacheRead - cacheWrite,
        cacheRead,
        cacheWrite,
      },
      outputTokens: {
        total: usage?.completion_tokens,
        text: usage && usage.completion_tokens - reasoning,
        reasoning,
      },
    },
    response: { modelId: model },
    warnings: [],
  };
}

export function buildUserMessage(task: string, attachments: readonly Part[]): ModelMessage {
  const files = attachments.map((part) => ({
    type: "file" as const,
    mediaType: part.media_type,
    filename: part.name,
    data: part.url === undefined ? (part.data ?? "") : new URL(part.url),
    providerOptions:
      part.detail === undefined ? undefined : { openai: { imageDetail: part.detail } },
  }));
  return { role: "user", content: [{ type: "text", text: task }, ...files] };
}
