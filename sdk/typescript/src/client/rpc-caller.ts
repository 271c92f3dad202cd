import { decodeMessage, encodeMessage } from "./codec.ts";
import type { UnaryMethods } from "./gen/methods.ts";
import { METHODS } from "./gen/schema.ts";
import type { Identity, Transport } from "./transport.ts";

export interface CallOptions {
  /** Aborts the call and its retries, with the signal's reason. It does not cancel a run. */
  signal?: AbortSignal | undefined;
}

/** The three shapes of a call, on which the generated methods are built. */
export class RpcCaller {
  readonly #transport: Transport;
  readonly #identity: Identity;

  constructor(transport: Transport, identity: Identity) {
    this.#transport = transport;
    this.#identity = identity;
  }

  protected getConnection(): { transport: Transport; identity: Identity } {
    return { transport: this.#transport, identity: this.#identity };
  }

  /** Calls a unary RPC by its name. For a list, it returns one page with all its fields. */
  async call<Method extends keyof UnaryMethods>(
    method: Method,
    request: UnaryMethods[Method]["request"],
    { signal }: CallOptions = {},
  ): Promise<UnaryMethods[Method]["response"]> {
    const [requestName, responseName] = METHODS[method];
    const options = { signal, identity: this.#identity };
    const response = this.#transport.call(method, encodeMessage(requestName, request), options);
    return decodeMessage(responseName, await response) as UnaryMethods[Method]["response"];
  }

  protected async *stream<Response>(
    method: keyof typeof METHODS,
    request: object,
    { signal }: CallOptions = {},
  ): AsyncGenerator<Response, void> {
    const [requestName, responseName] = METHODS[method];
    const options = { signal, identity: this.#identity };
    const responses = this.#transport.stream(method, encodeMessage(requestName, request), options);
    for await (const response of responses) yield decodeMessage(responseName, response) as Response;
  }

  protected async *listItems<Item>(
    method: keyof UnaryMethods,
    itemsField: string,
    request: { pageToken?: string | undefined },
    options?: CallOptions,
  ): AsyncGenerator<Item, void> {
    let { pageToken } = request;
    do {
      const pageRequest = { ...request, pageToken };
      const page = (await this.call(method, pageRequest, options)) as Record<string, unknown>;
      yield* page[itemsField] as Item[];
      pageToken = page.nextPageToken as string;
    } while (pageToken);
  }
}
