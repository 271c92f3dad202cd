import { RunFailedError, RunlogError } from "./errors.ts";
import type * as v1 from "./gen/v1.ts";
import { isJsonObject, type Json } from "./json.ts";

export type OutcomeKind =
  | "success"
  | "no_solution"
  | "invalid_input"
  | "blocked"
  | "failed"
  | "timeout"
  | "budget_exceeded"
  | "cancelled";

/** How a run ended. */
export class Outcome {
  readonly runId: string;
  readonly kind: OutcomeKind;
  readonly value: Json;
  readonly reason: string | undefined;
  /** What the run and its children have spent. */
  readonly ledger: v1.Ledger;
  /** The items of its maps that failed under `on_error: continue`. `retry` repeats them. */
  readonly failedItems: number;

  constructor({ runId, outcome, ledger, failedItems }: v1.Run) {
    if (!outcome) throw new RunlogError(`run ${JSON.stringify(runId)} has not ended`);
    this.runId = runId;
    this.kind = outcome.kind as OutcomeKind;
    this.value = outcome.value;
    this.reason = outcome.reason;
    this.ledger = ledger ?? { steps: 0, tokens: 0, cost: 0 };
    this.failedItems = failedItems;
  }

  /**
   * The answer: the `text`, `answer` or `candidate` of `value`, or else `value` itself. For a run
   * that did not succeed and has no answer, it throws as `unwrap` does.
   */
  get text(): string {
    const fields = isJsonObject(this.value) ? this.value : {};
    const answer = fields.text ?? fields.answer ?? fields.candidate ?? this.unwrap();
    return typeof answer === "string" ? answer : JSON.stringify(answer);
  }

  /** The answer that matches the agent's `output_schema`. It throws as `unwrap` does. */
  get output(): Json {
    const value = this.unwrap();
    if (isJsonObject(value) && value.output !== undefined) return value.output;
    const runName = JSON.stringify(this.runId);
    throw new RunlogError(`run ${runName} has no output: its agent sets no output_schema`);
  }

  /** Returns `value` after `success`, and otherwise throws `RunFailedError`. */
  unwrap(): Json {
    if (this.kind === "success") return this.value;
    throw new RunFailedError(this.runId, this.kind, this.reason ?? "", this.value);
  }
}
