/** Makes an agent of the Vercel AI SDK durable. */

import type { StandardSchemaV1 } from "@standard-schema/spec";
import {
  type LanguageModel,
  type PrepareStepFunction,
  ToolLoopAgent,
  type ToolLoopAgentSettings,
  type ToolSet,
} from "ai";

import type { App } from "../app.ts";
import { UnsupportedFeatureError } from "../errors.ts";
import { dumpJson, isRecord } from "../json.ts";
import type { Part, ToolCall } from "../model.ts";
import { checkOptionNames } from "../options.ts";
import type { Agent, AgentFields } from "../registry.ts";
import { buildUserMessage } from "./messages.ts";
import {
  bindSettings,
  buildServerModel,
  getModelName,
  isServerModel,
  sanitizeName,
} from "./model.ts";
import { type AgentToolOptions, ToolCalls } from "./tools.ts";
import type { ProviderModel } from "./types.ts";

export type { AgentToolOptions };

export interface DurableOptions {
  /** A `provider/model` that replaces every model of the agent. */
  model?: string;
  /** By tool name. */
  toolOptions?: Record<string, AgentToolOptions>;
  /** With `false`, no deltas are logged. */
  stream?: boolean;
}

export interface AgentInput {
  task: string;
  attachments?: Part[];
  /** For an agent that has `callOptionsSchema`. */
  options?: unknown;
}

export interface AgentOutput<Output = unknown> {
  text: string;
  /** For an agent that has `output`. */
  output: Output;
  /** The calls to tools without `execute` that have ended the loop. */
  tool_calls?: ToolCall[];
}

/** Any `ToolLoopAgent`, whatever its type parameters. */
interface AnyAgent {
  readonly settings: object;
  generate(options: never): Promise<{ output: unknown }>;
}

type Settings = ToolLoopAgentSettings<unknown, ToolSet>;
type OutputOf<A extends AnyAgent> = Awaited<ReturnType<A["generate"]>>["output"];

const TOOL_OPTION_NAMES = [
  "atLeastOnce",
  "maxAttempts",
  "requiresApproval",
  "timeoutMs",
  "runsAgent",
];
/** By setting: what to use instead. */
const UNSUPPORTED_SETTINGS = {
  timeout:
    "its timer would restart in a replay; use the run's deadline, or timeoutMs in toolOptions",
  experimental_toolCallers: "a tool that calls other tools would do so inside a step",
};

const AGENT_INPUT_SCHEMA: StandardSchemaV1<AgentInput> = {
  "~standard": {
    version: 1,
    vendor: "runlog",
    validate: (input) =>
      isRecord(input) && typeof input.task === "string"
        ? { value: input as unknown as AgentInput }
        : { issues: [{ path: ["task"], message: "expected a string" }] },
  },
};

function checkSettings(settings: object): void {
  for (const [name, reason] of Object.entries(UNSUPPORTED_SETTINGS)) {
    if (Reflect.get(settings, name) !== undefined) {
      throw new UnsupportedFeatureError(
        `a durable agent cannot have the setting ${name}: ${reason}`,
      );
    }
  }
}

function getSettings(agent: AnyAgent, { toolOptions = {} }: DurableOptions): Settings {
  // `instanceof` would refuse an agent from another copy of `ai`.
  if (!isRecord(agent.settings)) throw new TypeError("agent must be a ToolLoopAgent of the AI SDK");
  const settings = agent.settings as Settings;
  checkSettings(settings);
  for (const [name, options] of Object.entries(toolOptions)) {
    checkOptionNames(`toolOptions.${name}`, options, TOOL_OPTION_NAMES);
    // `prepareCall` may add tools.
    if (!settings.prepareCall && !Object.hasOwn(settings.tools ?? {}, name)) {
      throw new TypeError(`toolOptions has "${name}", which is not a tool of the agent`);
    }
  }
  return settings;
}

/** Replaces the model, the tools and the approvals of one call of an agent. */
function adaptCall(
  call: Settings,
  agentName: string,
  options: DurableOptions,
  declaredModel?: string,
): Settings {
  checkSettings(call);
  const toolCalls = new ToolCalls(options.toolOptions ?? {});
  const modelSettings = {
    agentName,
    declaredModel,
    stream: options.stream ?? true,
    onReply: toolCalls.addReply,
  };
  const adaptModel = (model: LanguageModel) =>
    bindSettings(
      // One from `createModel` may have middleware.
      isServerModel(model) && !options.model
        ? model
        : buildServerModel(options.model ?? getModelName(model)),
      modelSettings,
    );
  const prepareStep: PrepareStepFunction<ToolSet> = async (step) => {
    const prepared = await call.prepareStep?.(step);
    return prepared?.model ? { ...prepared, model: adaptModel(prepared.model) } : prepared;
  };
  return {
    ...call,
    model: adaptModel(call.model),
    tools: toolCalls.wrapTools(call.tools ?? {}),
    toolApproval: toolCalls.wrapApproval(call.toolApproval) as Settings["toolApproval"],
    prepareStep,
    // The server retries.
    maxRetries: 0,
  };
}

function buildDurableAgent(settings: Settings, options: DurableOptions, declaredModel?: string) {
  const prepareCall: Settings["prepareCall"] = async (call) => {
    const prepared = (await settings.prepareCall?.(call)) ?? call;
    return adaptCall(
      prepared as unknown as Settings,
      settings.id ?? "agent",
      options,
      declaredModel,
    ) as never;
  };
  return new ToolLoopAgent<unknown, ToolSet>({ ...settings, prepareCall });
}

/** Returns a copy of `agent` to call in a durable function, or in a tool that has `runsAgent`. */
export function makeDurable<A extends AnyAgent>(agent: A, options: DurableOptions = {}): A {
  checkOptionNames("makeDurable()", options, ["model", "toolOptions", "stream"]);
  return buildDurableAgent(getSettings(agent, options), options) as unknown as A;
}

/** Returns a model whose calls the server makes, for use in a durable function. */
export function createModel(name: string, options: { stream?: boolean } = {}): ProviderModel {
  checkOptionNames("createModel()", options, ["stream"]);
  return buildServerModel(name, options.stream);
}

/**
 * Declares `agent` as a durable function of `app`. The default `name` is its `id`. Other options
 * are the fields of an agent file, such as `budget`.
 */
export function addAgent<A extends AnyAgent>(
  app: App,
  agent: A,
  {
    name,
    model,
    toolOptions,
    stream,
    ...fields
  }: DurableOptions & AgentFields & { name?: string } = {},
): Agent<AgentInput, AgentOutput<OutputOf<A>>> {
  const options = { model, toolOptions, stream };
  const settings = getSettings(agent, options);
  name ??= settings.id && sanitizeName(settings.id);
  if (!name) throw new TypeError("the agent has no id: pass name to addAgent");
  const declaredModel = model ?? getModelName(settings.model);
  const durableAgent = buildDurableAgent(settings, options, declaredModel);
  const definition = { tools: [], model: declaredModel, ...fields, input: AGENT_INPUT_SCHEMA };
  return app.function(name, definition, async (_context, input) => {
    const result = await durableAgent.generate({
      messages: [buildUserMessage(input.task, input.attachments ?? [])],
      options: settings.callOptionsSchema && input.options,
    });
    const { toolCalls, content } = result.finalStep;
    const isAnswered = (callId: string) =>
      content.some(
        (part) =>
          (part.type === "tool-result" || part.type === "tool-error") && part.toolCallId === callId,
      );
    const openCalls = toolCalls
      .filter((call) => !isAnswered(call.toolCallId))
      .map((call) => ({
        id: call.toolCallId,
        name: call.toolName,
        arguments: call.input as ToolCall["arguments"],
      }));
    const output: unknown = Reflect.get(agent.settings, "output") ? result.output : undefined;
    const text =
      output === undefined || typeof output === "string" ? result.text : dumpJson(output);
    return {
      text,
      output: output as OutputOf<A>,
      tool_calls: openCalls.length > 0 ? openCalls : undefined,
    };
  });
}
