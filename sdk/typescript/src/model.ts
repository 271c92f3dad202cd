/** Model requests and replies, with the field names that they have in the log. */

import type { StandardSchemaV1 } from "@standard-schema/spec";

import { type JsonSchema, validateValue } from "./schema.ts";

/** An attachment, with either `data` in base64 or an https `url`. */
export interface Part {
  type: "image" | "audio" | "file";
  media_type: string;
  data?: string;
  url?: string;
  name?: string;
  detail?: string;
}

export interface ToolCall {
  /** Assigned by the server. */
  id?: string;
  name: string;
  arguments: Record<string, unknown>;
  /** The model's text, if that was not a JSON object. */
  raw_arguments?: string | null;
}

export interface Message {
  role: "system" | "user" | "assistant" | "tool";
  content?: string | null;
  tool_calls?: ToolCall[];
  tool_call_id?: string | null;
  name?: string | null;
  parts?: Part[];
  is_error?: boolean;
}

export interface ToolSpec {
  name: string;
  description?: string;
  parameters?: JsonSchema;
}

export interface Usage {
  prompt_tokens: number;
  completion_tokens: number;
  cached_tokens?: number;
  cache_write_tokens?: number;
  reasoning_tokens?: number;
}

export interface ModelRequest {
  model: string | null;
  messages: Message[];
  tools: ToolSpec[];
  response_schema: JsonSchema | null;
  params: Record<string, unknown>;
  stream: boolean;
}

export interface ModelResponse {
  message: Message;
  usage?: Usage;
  /** In dollars. Set by the server. */
  cost?: number | null;
  model?: string;
  /** `stop`, `tool_calls`, or `length` for a reply that a limit cut short. */
  finish_reason?: string | null;
}

/** One attempt at a model's reply, as a provider receives it. */
export interface ModelCall {
  /** With the whole transcript. */
  readonly request: ModelRequest;
  /** The reply must not be longer, since a budget depends on it. */
  readonly maxOutputTokens: number | null;
  /** Streams more of the answer, if the request has `stream`. */
  pushText(text: string): void;
  pushReasoning(text: string): void;
}

/** A model's reply. Pass it as `after` to continue its conversation. */
export class Reply {
  readonly response: ModelResponse;
  /** The whole conversation, which ends with this reply. */
  readonly messages: readonly Message[];

  constructor(response: ModelResponse, prompt: readonly Message[]) {
    this.response = response;
    this.messages = [...prompt, response.message];
  }

  get text(): string {
    return this.response.message.content ?? "";
  }

  get toolCalls(): readonly ToolCall[] {
    return this.response.message.tool_calls ?? [];
  }

  /** Validates the text as JSON, as asked for with `responseSchema`. */
  async parse<Output>(schema: StandardSchemaV1<unknown, Output>): Promise<Output> {
    return validateValue(schema, JSON.parse(this.text));
  }
}
