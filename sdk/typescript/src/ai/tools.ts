/** Runs the tool calls of one execution of an agent as steps. */

import { isDeepStrictEqual } from "node:util";

import { asSchema, type ToolExecutionOptions, type ToolSet } from "ai";

import { buildInvalidArgumentsError } from "../errors.ts";
import { isRecord } from "../json.ts";
import type { Reply } from "../model.ts";
import { requireContext, sanitizeName } from "./model.ts";

export interface AgentToolOptions {
  /** The default is whether the tool has `replay: "safe"`. */
  atLeastOnce?: boolean;
  maxAttempts?: number;
  requiresApproval?: boolean;
  timeoutMs?: number;
  /** The tool is not a step. Its code is replayed, and the durable agent that it runs is logged. */
  runsAgent?: boolean;
}

type AgentTool = ToolSet[string];
type ExecutionOptions = ToolExecutionOptions<unknown>;
type Arguments = Record<string, unknown>;

function isAsyncIterable(value: unknown): value is AsyncIterable<unknown> {
  return typeof value === "object" && value !== null && Symbol.asyncIterator in value;
}

/** The last value of a generator is its result. */
async function invokeTool(
  tool: AgentTool,
  input: unknown,
  options: ExecutionOptions,
): Promise<unknown> {
  const result: unknown = tool.execute?.(input as never, options as never);
  if (!isAsyncIterable(result)) return result;
  let output: unknown;
  for await (output of result);
  return output;
}

async function parseInput(tool: AgentTool, value: unknown): Promise<unknown> {
  const result = await asSchema<unknown>(tool.inputSchema as never).validate?.(value);
  if (result?.success === false) throw buildInvalidArgumentsError(result.error.message);
  return result ? result.value : value;
}

export class ToolCalls {
  readonly #toolOptions: Readonly<Record<string, AgentToolOptions>>;
  readonly #approvalCallIds = new Set<string>();
  /** By call id: the arguments as the model wrote them. */
  readonly #modelArguments = new Map<string, Arguments>();

  constructor(toolOptions: Readonly<Record<string, AgentToolOptions>>) {
    this.#toolOptions = toolOptions;
  }

  readonly addReply = (reply: Reply): void => {
    for (const call of reply.toolCalls) this.#modelArguments.set(call.id ?? "", call.arguments);
  };

  wrapTools(tools: ToolSet): ToolSet {
    return Object.fromEntries(
      Object.entries(tools).map(([name, tool]) => [name, this.#wrapTool(name, tool)]),
    );
  }

  /** Replaces the status `user-approval` of the agent's `toolApproval` with a runlog approval. */
  wrapApproval(toolApproval: unknown): unknown {
    type Decide = (...parameters: unknown[]) => unknown;
    const convertStatus = (status: unknown, { toolCallId }: { toolCallId: string }) => {
      if ((isRecord(status) ? status.type : status) !== "user-approval") return status;
      this.#approvalCallIds.add(toolCallId);
      return "not-applicable";
    };
    if (typeof toolApproval === "function") {
      return async (request: { toolCall: { toolCallId: string } }) =>
        convertStatus(await (toolApproval as Decide)(request), request.toolCall);
    }
    const wrapRule = (rule: unknown) => async (input: unknown, options: { toolCallId: string }) =>
      convertStatus(
        typeof rule === "function" ? await (rule as Decide)(input, options) : rule,
        options,
      );
    const rules = Object.entries(toolApproval ?? {}).filter(([, rule]) => rule != null);
    return Object.fromEntries(rules.map(([name, rule]) => [name, wrapRule(rule)]));
  }

  #wrapTool(name: string, tool: AgentTool): AgentTool {
    if (!tool.execute) return tool;
    const { needsApproval } = tool as {
      needsApproval?: boolean | ((...parameters: unknown[]) => unknown);
    };
    return {
      ...tool,
      // With `true`, the AI SDK would end its loop.
      // eslint-disable-next-line @typescript-eslint/no-deprecated -- existing tools use it
      needsApproval: async (input: unknown, options: ExecutionOptions) => {
        if (
          typeof needsApproval === "function" ? await needsApproval(input, options) : needsApproval
        ) {
          this.#approvalCallIds.add(options.toolCallId);
        }
        return false;
      },
      execute: (input: unknown, options: ExecutionOptions) =>
        this.#runCall(name, tool, input, options),
    };
  }

  /**
   * An approver corrects what the model wrote, before the schema's transforms. If a hook has
   * repaired the call, the log has the input that the tool receives.
   */
  async #chooseArguments(tool: AgentTool, input: unknown, callId: string): Promise<Arguments> {
    const written = this.#modelArguments.get(callId);
    const parsed = written && (await parseInput(tool, written).catch(() => undefined));
    if (written && isDeepStrictEqual(parsed, input)) return written;
    return isRecord(input) ? input : { input };
  }

  async #runCall(
    name: string,
    tool: AgentTool,
    input: unknown,
    options: ExecutionOptions,
  ): Promise<unknown> {
    const context = requireContext();
    const { runsAgent, ...ownOptions } = this.#toolOptions[name] ?? {};
    const requested = await this.#chooseArguments(tool, input, options.toolCallId);
    const stepOptions = {
      atLeastOnce: tool.replay === "safe",
      ...ownOptions,
      requiresApproval:
        this.#approvalCallIds.has(options.toolCallId) || ownOptions.requiresApproval,
      arguments: requested,
      // The call id identifies the step, so a deployment can change a tool's options.
      key: options.toolCallId,
      ignoreChanges: true,
    };
    const getInput = (approved: Arguments) =>
      isDeepStrictEqual(approved, requested) ? input : parseInput(tool, approved);
    if (!runsAgent) {
      return context.step(
        sanitizeName(name),
        async (approved, task) =>
          invokeTool(tool, await getInput(approved), { ...options, abortSignal: task.signal }),
        stepOptions,
      );
    }
    const approved = stepOptions.requiresApproval
      ? await context.step(sanitizeName(name), (approved) => approved, {
          ...stepOptions,
          atLeastOnce: true,
        })
      : requested;
    return invokeTool(tool, await getInput(approved), options);
  }
}
