/** What an app has declared. */

import type { StandardSchemaV1 } from "@standard-schema/spec";

import { convertToMilliseconds } from "./client/index.ts";
import type { Context } from "./context.ts";
import { dumpJson, isRecord } from "./json.ts";
import type { ModelCall, ModelResponse } from "./model.ts";
import { checkFunction, checkOptionNames, convertKeysToSnakeCase } from "./options.ts";
import { buildJsonSchema, type JsonSchema, type Schema } from "./schema.ts";
import type { Task } from "./worker/task.ts";

declare const types: unique symbol;

/** A declared tool. `Input` and `Output` type the calls to it. */
export interface Tool<Input = unknown, Output = unknown> {
  readonly kind: "tool";
  readonly name: string;
  readonly [types]?: { input: Input; output: Output };
}

/** A declared agent or durable function. `Input` and `Output` type its runs. */
export interface Agent<Input = unknown, Output = unknown> {
  readonly kind: "agent";
  readonly name: string;
  readonly [types]?: { input: Input; output: Output };
}

export interface ToolOptions {
  description?: string;
  /** Calls wait for a person: all of them, or those for which this expression is true. */
  requiresApproval?: boolean | string;
  /** A lost attempt is made again, with the same idempotency key. */
  atLeastOnce?: boolean;
  /** For `atLeastOnce`. The default is 3. */
  maxAttempts?: number;
  /** A run's calls to sequential tools are made one at a time, in order. */
  sequential?: boolean;
  /** For one attempt. The default is 10 minutes. */
  timeoutMs?: number;
  /** The most calls that this process makes at once. */
  capacity?: number;
}

const TOOL_OPTION_NAMES = [
  ...["description", "input", "requiresApproval", "atLeastOnce", "maxAttempts"],
  ...["sequential", "timeoutMs", "capacity"],
];

/** The fields of an agent file. Those at the top level and in `budget` may be in camel case. */
export interface AgentFields {
  model?: string;
  system?: string;
  stream?: boolean;
  tools?: readonly (Tool | string)[];
  /** The agents and functions that it may run as children. */
  agents?: readonly (Agent | string)[];
  outputSchema?: Schema | JsonSchema;
  budget?: {
    maxSteps?: number;
    maxTokens?: number;
    maxCost?: number;
    deadlineS?: number;
    onExhausted?: "end" | "pause";
  };
  [field: string]: unknown;
}

export type Provider = (
  call: ModelCall,
  task: Task,
) => string | ModelResponse | PromiseLike<string | ModelResponse>;

export interface DeclaredTool {
  /** A `ToolDeclaration` in protobuf's JSON mapping. */
  declaration: Record<string, unknown>;
  input: Schema | JsonSchema | undefined;
  execute: (input: never, task: Task) => unknown;
}

export interface DeclaredFunction {
  input: StandardSchemaV1 | undefined;
  execute: (context: Context, input: never) => unknown;
}

export function getName(declared: Tool | Agent | string): string {
  if (typeof declared === "string") return declared;
  if (isRecord(declared) && "kind" in declared) return declared.name;
  throw new TypeError("expected a name, or what app.tool, app.agent or app.function has returned");
}

function convertField(name: string, value: unknown): unknown {
  if (name === "tools" || name === "agents") {
    if (!Array.isArray(value)) throw new TypeError(`${name} must be an array, not ${typeof value}`);
    return value.map(getName);
  }
  if (name === "budget" && isRecord(value)) return convertKeysToSnakeCase(value);
  return name === "output_schema" ? buildJsonSchema("outputSchema", value as JsonSchema) : value;
}

export class Registry {
  readonly tools = new Map<string, DeclaredTool>();
  readonly functions = new Map<string, DeclaredFunction>();
  readonly providers = new Map<string, Provider>();
  /** Of agents and functions, in the order of their declaration. */
  readonly #definitions = new Map<string, Record<string, unknown>>();
  /** Changes with each declaration. */
  version = 0;

  addTool(
    name: string,
    options: ToolOptions & { input?: Schema | JsonSchema },
    execute: DeclaredTool["execute"],
  ): void {
    const subject = `tool "${name}"`;
    checkFunction(subject, execute);
    checkOptionNames(subject, options, TOOL_OPTION_NAMES);
    if (this.tools.has(name)) throw new Error(`${subject} is declared already`);
    const { input, requiresApproval: approval } = options;
    const parameters = buildJsonSchema(subject, input ?? { type: "object", properties: {} });
    if (parameters.type !== undefined && parameters.type !== "object") {
      throw new TypeError(
        `${subject}: input must describe an object, not ${dumpJson(parameters.type)}`,
      );
    }
    const declaration = {
      name,
      description: options.description,
      parameters: dumpJson(parameters),
      delivery: options.atLeastOnce ? "DELIVERY_AT_LEAST_ONCE" : undefined,
      [typeof approval === "string" ? "approval_condition" : "requires_approval"]: approval,
      timeout_ms: convertToMilliseconds(options.timeoutMs ?? 0, "timeoutMs"),
      max_attempts: options.maxAttempts,
      capacity: options.capacity,
      sequential: options.sequential,
    };
    this.tools.set(name, { declaration, input, execute });
    this.version++;
  }

  addAgent(name: string, fields: AgentFields): void {
    if (this.#definitions.has(name)) throw new Error(`agent "${name}" is declared already`);
    const definition: Record<string, unknown> = { name };
    for (const [field, value] of Object.entries(convertKeysToSnakeCase(fields))) {
      if (value !== undefined) definition[field] = convertField(field, value);
    }
    this.#definitions.set(name, definition);
    this.version++;
  }

  addFunction(name: string, fields: AgentFields, declared: DeclaredFunction): void {
    checkFunction(`function "${name}"`, declared.execute);
    this.addAgent(name, { algorithm: "external", models: ["*"], ...fields });
    this.functions.set(name, declared);
  }

  addProvider(name: string, provider: Provider): void {
    checkFunction(`provider "${name}"`, provider);
    this.providers.set(name, provider);
    this.version++;
  }

  /** A function may call every tool of the app, unless it lists its own. */
  buildDefinitions(): Record<string, unknown>[] {
    const tools = [...this.tools.keys()];
    return Array.from(this.#definitions, ([name, definition]) =>
      this.functions.has(name) ? { tools, ...definition } : definition,
    );
  }
}
