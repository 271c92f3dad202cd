/** Calls the user's tools, providers and durable functions, and returns their results as JSON. */

import { Context } from "../context.ts";
import { encodeError, type ErrorDecoder } from "../error-codec.ts";
import { buildInvalidArgumentsError, Park } from "../errors.ts";
import { dumpJson } from "../json.ts";
import type { ModelCall, ModelResponse } from "../model.ts";
import type { DeclaredFunction, DeclaredTool, Provider } from "../registry.ts";
import { isStandardSchema, validateValue, ValidationError } from "../schema.ts";
import { currentScope } from "../scope.ts";
import type { Instance } from "./instance.ts";
import type { Task } from "./task.ts";

/** The server would refuse a larger value, and in the end park the run. */
const MAX_OUTCOME_BYTES = 1 << 20;

export async function callTool(tool: DeclaredTool, input: unknown, task: Task): Promise<string> {
  if (tool.input && isStandardSchema(tool.input)) {
    input = await validateValue(tool.input, input).catch((error: unknown) => {
      throw error instanceof ValidationError ? buildInvalidArgumentsError(error.message) : error;
    });
  }
  return dumpJson(await tool.execute(input as never, task));
}

export async function callProvider(
  provider: Provider,
  call: ModelCall,
  task: Task,
): Promise<string> {
  const reply = await provider(call, task);
  const response: ModelResponse =
    typeof reply === "string" ? { message: { role: "assistant", content: reply } } : reply;
  const finishReason = response.message.tool_calls?.length ? "tool_calls" : "stop";
  return dumpJson({ response: { finish_reason: finishReason, ...response } });
}

async function callFunction(
  declared: DeclaredFunction,
  context: Context,
  { agent, input }: Instance["start"],
): Promise<string> {
  try {
    if (declared.input) input = await validateValue(declared.input, input);
  } catch (error) {
    if (!(error instanceof ValidationError)) throw error;
    const reason = `input: ${error.message}`;
    return dumpJson({ outcome: { kind: "invalid_input", value: null, reason } });
  }
  const value = dumpJson(await declared.execute(context, input as never));
  const byteCount = Buffer.byteLength(value);
  if (byteCount > MAX_OUTCOME_BYTES) {
    throw new RangeError(
      `${agent} returned ${byteCount} bytes of JSON, and the limit of a run's value is ` +
        `${MAX_OUTCOME_BYTES}: store the data in a step, and return a reference to it`,
    );
  }
  return `{"value":${value}}`;
}

export async function runInstance(
  instance: Instance,
  declared: DeclaredFunction,
  errorDecoder: ErrorDecoder,
): Promise<void> {
  const context = new Context(instance, errorDecoder);
  const finish = (result: string) => {
    instance.callNative((native, id) => {
      native.finish(id, result);
    });
  };
  try {
    finish(await currentScope.run({ context }, callFunction, declared, context, instance.start));
  } catch (error) {
    finish(dumpJson({ error: { ...encodeError(error), park: error instanceof Park } }));
  }
}
