import type { Client } from "./client.ts";
import { RunlogError } from "./errors.ts";
import type * as v1 from "./gen/v1.ts";
import { type BudgetOptions, buildRequestFields } from "./options.ts";
import { Outcome } from "./outcome.ts";
import type { CallOptions } from "./rpc-caller.ts";
import { type Token, TokenDecoder } from "./tokens.ts";

/** Returns the run of a response that always has one. */
export function extractRun(response: { run?: v1.Run } | undefined): v1.Run {
  if (!response?.run) throw new RunlogError("the server's response has no run");
  return response.run;
}

/** A handle on a run. It holds no state. */
export class Run {
  readonly client: Client;
  readonly id: string;

  constructor(client: Client, id: string) {
    this.client = client;
    this.id = id;
  }

  async getState(options?: CallOptions): Promise<v1.Run> {
    return extractRun(await this.client.getRun({ runId: this.id }, options));
  }

  /** Waits for the run to end. An outcome other than `success` throws nothing. */
  async result(options?: CallOptions): Promise<Outcome> {
    return new Outcome(extractRun(await this.client.waitRun({ runId: this.id }, options)));
  }

  /** Follows the log until the run ends: each event once, across broken connections. */
  async *events(fromSeq = 0, options?: CallOptions): AsyncGenerator<v1.Event, void> {
    for await (const response of this.client.watchRun({ runId: this.id, fromSeq }, options)) {
      yield* response.events;
    }
  }

  /** Reads the log as far as it is written. In `types`, `*` matches any text. */
  async *history(
    fromSeq = 0,
    { signal, ...filter }: CallOptions & { types?: readonly string[] } = {},
  ): AsyncGenerator<v1.Event, void> {
    for (;;) {
      const page = await this.client.readEvents({ ...filter, runId: this.id, fromSeq }, { signal });
      yield* page.events;
      if (!page.more) return;
      fromSeq = page.nextSeq;
    }
  }

  /** Follows the replies of the run's models as they are written, from the first. */
  async *tokens(options?: CallOptions): AsyncGenerator<Token, void> {
    const decoder = new TokenDecoder();
    const request = { runId: this.id, previews: true };
    for await (const { events, previews } of this.client.watchRun(request, options)) {
      for (const event of events) yield* decoder.decodeEvent(event);
      for (const preview of previews) yield* decoder.decodePreview(preview);
    }
  }

  /** Sends the run an event of your own type. `data` must serialize to a JSON object. */
  async signal(type: string, data?: object, options?: CallOptions): Promise<void> {
    await this.client.signal({ runId: this.id, type, data }, options);
  }

  /** Lists the calls of this run that wait for approval, oldest first. */
  approvals({
    signal,
    ...filter
  }: CallOptions & { includeDescendants?: boolean } = {}): AsyncGenerator<v1.Approval, void> {
    return this.client.listApprovals({ ...filter, runId: this.id }, { signal });
  }

  /** Lets a waiting call run, with `correctedArguments` instead of its own if they are given. */
  async approve(callId: string, correctedArguments?: object, options?: CallOptions): Promise<void> {
    const request = { runId: this.id, callId, granted: true, arguments: correctedArguments };
    await this.client.resolveApproval(request, options);
  }

  /** Refuses a waiting call. The model is shown `reason`. */
  async deny(callId: string, reason?: string, options?: CallOptions): Promise<void> {
    await this.client.resolveApproval({ runId: this.id, callId, reason }, options);
  }

  /** Lists the pending questions of this run and its descendants, oldest first. */
  questions(options?: CallOptions): AsyncGenerator<v1.Question, void> {
    return this.client.listQuestions({ runId: this.id }, options);
  }

  /** Answers a question of this run. */
  async answer(callId: string, text: string, options?: CallOptions): Promise<void> {
    await this.client.answerQuestion({ runId: this.id, callId, text }, options);
  }

  /** Ends the run and its descendants. */
  async cancel(reason?: string, options?: CallOptions): Promise<void> {
    await this.client.cancelRun({ runId: this.id, reason }, options);
  }

  /** Stops the run and its descendants from starting calls. Attempts in flight finish. */
  async pause(options?: CallOptions): Promise<void> {
    await this.client.pauseRun({ runId: this.id }, options);
  }

  /** Continues a paused run. */
  async resume(options?: CallOptions): Promise<void> {
    await this.client.resumeRun({ runId: this.id }, options);
  }

  /** Replaces the given limits, and resumes the run if its budget has paused it. */
  async updateBudget(options: BudgetOptions & CallOptions): Promise<void> {
    await this.client.updateBudget({ ...buildRequestFields(options), runId: this.id }, options);
  }

  /**
   * Starts a run that keeps this one's finished calls and children, and repeats the rest. A run has
   * one retry, so a second call returns the same one.
   */
  async retry(options: BudgetOptions & CallOptions & { model?: string } = {}): Promise<Run> {
    const request = { ...buildRequestFields(options), runId: this.id };
    return this.client.attach(extractRun(await this.client.retryRun(request, options)).runId);
  }

  /** Starts a run that begins with this one's events up to and including `atSeq`. */
  async fork(
    atSeq: number,
    options: BudgetOptions & CallOptions & { runId?: string; model?: string } = {},
  ): Promise<Run> {
    const request = {
      ...buildRequestFields(options),
      runId: this.id,
      forkId: options.runId,
      atSeq,
    };
    return this.client.attach(extractRun(await this.client.forkRun(request, options)).runId);
  }
}
