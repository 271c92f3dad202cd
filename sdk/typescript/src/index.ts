/** Tools, agents and durable functions for Node.js. It also exports all of `runlog/client`. */

export { App, type AppOptions, type TypedOutcome } from "./app.ts";
export * from "./client/index.ts";
export type { AskOptions, Context, StepOptions } from "./context.ts";
export {
  ApprovalDeniedError,
  CallError,
  ModelError,
  OutcomeUnknownError,
  Park,
  QuestionExpiredError,
  RunParkedError,
  TimeoutError,
  ToolError,
  ToolTimeoutError,
  UnsupportedFeatureError,
} from "./errors.ts";
export type {
  Message,
  ModelCall,
  ModelRequest,
  ModelResponse,
  Part,
  Reply,
  ToolCall,
  ToolSpec,
  Usage,
} from "./model.ts";
export type { Agent, AgentFields, Provider, Tool, ToolOptions } from "./registry.ts";
export { type JsonSchema, type Schema, ValidationError } from "./schema.ts";
export { getContext, getTask } from "./scope.ts";
export type { Task } from "./worker/task.ts";
