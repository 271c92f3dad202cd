import type { Client } from "./client.ts";
import { buildRpcError, RunlogError } from "./errors.ts";
import type * as v1 from "./gen/v1.ts";
import type { CallOptions } from "./rpc-caller.ts";
import type { Run } from "./run.ts";

/** A file for the model, with either `data` in base64 or an https `url`. */
export interface Attachment {
  type: "image" | "audio" | "file";
  mediaType: string;
  data?: string;
  url?: string;
  name?: string;
  /** For an image. */
  detail?: "auto" | "low" | "high";
}

export interface SendOptions extends CallOptions {
  attachments?: readonly Attachment[] | undefined;
  /** Messages with the same `nonce` are one message. */
  nonce?: string | undefined;
  /** Overrides the agent's `on_busy`. */
  onBusy?: Exclude<v1.OnBusy, "unspecified"> | undefined;
}

const DELIVERY_TYPES = ["aaa.session.message", "runlog.session.steered"];

/** A conversation with one agent. */
export class Session {
  readonly client: Client;
  readonly id: string;

  constructor(client: Client, id: string) {
    this.client = client;
    this.id = id;
  }

  /** Sends a message, and returns the turn that it starts, joins or answers. */
  async send(text: string, options: SendOptions = {}): Promise<Run> {
    return (await this.submit(text, options)).turn(options);
  }

  /** As `send`, but returns once the message is stored, even if it must wait for its turn. */
  async submit(text: string, options: SendOptions = {}): Promise<SentMessage> {
    const { signal, attachments, ...fields } = options;
    const request = {
      ...fields,
      sessionId: this.id,
      text,
      attachments: attachments?.map(({ mediaType, ...rest }) => ({
        media_type: mediaType,
        ...rest,
      })),
      // None of the turn's events is needed.
      fromSeq: Number.MAX_SAFE_INTEGER,
    };
    for await (const response of this.client.sendMessage(request, { signal })) {
      return new SentMessage(this, response);
    }
    throw new RunlogError("SendMessage ended without a response");
  }

  /** Lists the calls of its turns and their descendants that wait for approval. */
  approvals(options?: CallOptions): AsyncGenerator<v1.Approval, void> {
    return this.client.listApprovals({ runId: this.id }, options);
  }

  /** Lists the pending questions, oldest first. The next message answers the first. */
  questions(options?: CallOptions): AsyncGenerator<v1.Question, void> {
    return this.client.listQuestions({ runId: this.id }, options);
  }

  /** Ends the session, and cancels a running turn. */
  async close(options?: CallOptions): Promise<void> {
    await this.client.closeSession({ sessionId: this.id }, options);
  }
}

/** A message that a session has stored. */
export class SentMessage {
  readonly session: Session;
  /** What it had done when it was acknowledged. */
  readonly status: v1.MessageStatus;
  /** In the session's log. */
  readonly seq: number;
  readonly #runId: string;

  constructor(session: Session, { status, messageSeq, runId }: v1.SendMessageResponse) {
    this.session = session;
    this.status = status;
    this.seq = messageSeq;
    this.#runId = runId;
  }

  /** Waits until the message has started a turn or joined one, and returns that turn. */
  async turn(options?: CallOptions): Promise<Run> {
    const { client, id } = this.session;
    if (this.#runId) return client.attach(this.#runId);
    for await (const { type, data } of client.attach(id).events(this.seq, options)) {
      if (DELIVERY_TYPES.includes(type) && data.queued_seq === this.seq) {
        return client.attach(`${id}:t${data.turn as number}`);
      }
    }
    const message = `session ${JSON.stringify(id)} ended before this message had a turn`;
    throw buildRpcError(message, "FAILED_PRECONDITION", "RUN_ENDED");
  }
}
