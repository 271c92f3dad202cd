/** A language model of the AI SDK whose calls the server makes. */

import { AsyncLocalStorage } from "node:async_hooks";
import { hash } from "node:crypto";

import { type LanguageModel, simulateStreamingMiddleware, wrapLanguageModel } from "ai";

import type { Context } from "../context.ts";
import { UnsupportedFeatureError } from "../errors.ts";
import type { Message, Reply, ToolSpec } from "../model.ts";
import type { JsonSchema } from "../schema.ts";
import { currentScope } from "../scope.ts";
import {
  buildUnsupportedError,
  checkProviderOptions,
  convertPrompt,
  convertResponse,
} from "./messages.ts";
import type { CallOptions, ProviderModel } from "./types.ts";

const PROVIDER_NAME = "runlog";
/** By the host of a provider package's default base URL. */
const PROVIDERS_BY_HOST = new Map([
  ["api.openai.com", "openai"],
  ["api.anthropic.com", "anthropic"],
  ["generativelanguage.googleapis.com", "gemini"],
  ["openrouter.ai", "openrouter"],
]);
/** The `providerOptions` that are a parameter of the provider's API. */
const PARAMS_BY_OPTION = new Map([
  ["openai.reasoningEffort", "reasoning_effort"],
  ["openai.textVerbosity", "verbosity"],
  ["openai.parallelToolCalls", "parallel_tool_calls"],
  ["openai.serviceTier", "service_tier"],
  ["openai.promptCacheKey", "prompt_cache_key"],
  ["openai.user", "user"],
]);
/** The server drops these from `params`, since it controls what is sent, billed and stored. */
const RESERVED_PARAMS = new Set([
  ...["background", "best_of", "conversation", "functions", "input", "instructions", "messages"],
  ...["model", "n", "n_cmpl", "previous_response_id", "prompt", "system", "tools"],
]);

export interface ModelSettings {
  /** Distinguishes the calls of several agents in one run. */
  agentName: string;
  /** The `model` of the function's definition, which a start request can replace. */
  declaredModel?: string;
  stream: boolean;
  onReply?: (reply: Reply) => void;
}

/** Passes a durable agent's settings through the user's middleware. */
const agentSettings = new AsyncLocalStorage<ModelSettings>();

export function requireContext(): Context {
  const { context, task } = currentScope.getStore() ?? {};
  if (context) return context;
  throw new UnsupportedFeatureError(
    task
      ? "a durable agent cannot run inside a step: give the tool that runs it runsAgent in toolOptions"
      : "a durable agent was called outside a durable function: start it with app.run",
  );
}

export function sanitizeName(name: string): string {
  return name.replace(/[^\w.-]/g, "_").slice(0, 64) || "_";
}

export function isServerModel(model: LanguageModel): model is ProviderModel {
  return typeof model !== "string" && model.provider === PROVIDER_NAME;
}

/** Returns `provider/model`. It throws rather than redirect the requests of another endpoint. */
export function getModelName(model: LanguageModel): string {
  if (isServerModel(model)) return model.modelId;
  if (typeof model === "string") return model.replace(/^google\//, "gemini/");
  if (model.provider === "gateway") return getModelName(model.modelId);
  const { config } = model as { config?: { baseURL?: string; url?: (request: object) => string } };
  const baseUrl = config?.baseURL ?? config?.url?.({ path: "", modelId: model.modelId });
  const provider = PROVIDERS_BY_HOST.get(URL.parse(baseUrl ?? "")?.host ?? "");
  if (provider) return `${provider}/${model.modelId}`;
  throw new UnsupportedFeatureError(
    `the model "${model.modelId}" of "${model.provider}" has middleware, a custom base URL or a ` +
      'provider that is not built in: add its provider to runlog.yaml, and use createModel("PROVIDER/MODEL")',
  );
}

function convertProviderOptions(
  provider: string,
  options: CallOptions["providerOptions"] = {},
): object {
  const params: Record<string, unknown> = { ...options[PROVIDER_NAME] };
  // As in the AI SDK, the options of other providers do not apply.
  for (const namespace of [provider === "gemini" ? "google" : provider, "gateway"]) {
    for (const [name, value] of Object.entries(options[namespace] ?? {})) {
      const param = PARAMS_BY_OPTION.get(`${namespace}.${name}`);
      if (param) params[param] = value;
      else if (value !== undefined && name !== "cacheControl") {
        throw buildUnsupportedError(`providerOptions.${namespace}.${name}`);
      }
    }
  }
  const reserved = Object.keys(params).find((name) => RESERVED_PARAMS.has(name));
  if (reserved) throw buildUnsupportedError(`the parameter "${reserved}"`);
  return params;
}

function convertToolChoice({ toolChoice, tools }: CallOptions): unknown {
  if (!tools?.length || toolChoice?.type === "auto") return undefined;
  return toolChoice?.type === "tool"
    ? { type: "function", function: { name: toolChoice.toolName } }
    : toolChoice?.type;
}

function buildParams(model: string, options: CallOptions): Record<string, unknown> {
  const provider = model.split("/")[0] ?? "";
  const header = Object.keys(options.headers ?? {}).find((name) => name !== "user-agent");
  if (header) throw buildUnsupportedError(`the header "${header}"`);
  const reasoning = options.reasoning === "provider-default" ? undefined : options.reasoning;
  if (reasoning && provider === "anthropic") {
    throw buildUnsupportedError(
      "the setting reasoning of an Anthropic model (set providerOptions.runlog.thinking)",
    );
  }
  return {
    max_tokens: options.maxOutputTokens,
    temperature: options.temperature,
    top_p: options.topP,
    top_k: options.topK,
    presence_penalty: options.presencePenalty,
    frequency_penalty: options.frequencyPenalty,
    seed: options.seed,
    [provider === "anthropic" ? "stop_sequences" : "stop"]: options.stopSequences,
    reasoning_effort: reasoning,
    tool_choice: convertToolChoice(options),
    ...convertProviderOptions(provider, options.providerOptions),
  };
}

function convertTool(tool: Required<CallOptions>["tools"][number]): ToolSpec {
  if (tool.type === "provider") throw buildUnsupportedError(`the provider's tool ${tool.id}`);
  checkProviderOptions(`the tool ${tool.name}`, tool.providerOptions);
  const parameters = { ...tool.inputSchema, $schema: undefined };
  return { name: tool.name, description: tool.description ?? tool.name, parameters };
}

function getResponseSchema({ responseFormat }: CallOptions): JsonSchema | undefined {
  if (responseFormat?.type !== "json") return undefined;
  if (!responseFormat.schema) throw buildUnsupportedError("JSON output without a schema");
  return { ...responseFormat.schema, $schema: undefined };
}

/**
 * Identifies a call by its agent, its user messages and the earlier replies. Instructions, tools
 * and settings may contain the date, or change in a deployment, without invalidating a reply.
 */
function buildKey(agentName: string, messages: readonly Message[]): string {
  const turns = messages
    .filter(({ role }) => role === "user" || role === "assistant")
    .map((message) => [message.content, message.tool_calls?.map((call) => call.id)]);
  return `${sanitizeName(agentName)}-${hash("sha256", JSON.stringify(turns)).slice(0, 16)}`;
}

/** Gives the calls of `model`, which is from `buildServerModel`, the settings of a durable agent. */
export function bindSettings(model: ProviderModel, settings: ModelSettings): ProviderModel {
  return wrapLanguageModel({
    model,
    middleware: {
      wrapGenerate: async ({ doGenerate }) => agentSettings.run(settings, doGenerate),
      wrapStream: async ({ doStream }) => agentSettings.run(settings, doStream),
    },
  });
}

/** `stream` applies outside a durable agent. */
export function buildServerModel(name: string, stream = true): ProviderModel {
  const doGenerate = async (options: CallOptions) => {
    if (options.tools?.length && !agentSettings.getStore()) {
      throw new UnsupportedFeatureError(
        "tools would run again in each replay: give them to a ToolLoopAgent, and call makeDurable(agent)",
      );
    }
    const settings = agentSettings.getStore() ?? { agentName: "model", stream };
    const messages = convertPrompt(options.prompt);
    const reply = await requireContext().ask(messages, {
      model: name === settings.declaredModel ? undefined : name,
      tools: options.tools?.map(convertTool),
      responseSchema: getResponseSchema(options),
      params: buildParams(name, options),
      stream: settings.stream,
      key: buildKey(settings.agentName, messages),
      ignoreChanges: true,
    });
    settings.onReply?.(reply);
    return convertResponse(reply.response);
  };
  const model: ProviderModel = {
    specificationVersion: "v4",
    provider: PROVIDER_NAME,
    modelId: name,
    // The AI SDK would download any other URL, in each replay.
    supportedUrls: { "*/*": [/^/] },
    doGenerate,
    doStream: () => Promise.reject(new Error("simulateStreamingMiddleware replaces doStream")),
  };
  return wrapLanguageModel({ model, middleware: simulateStreamingMiddleware() });
}
