/** Where calls go: the configured servers, or a child process on the embedded store. */

import { readFileSync } from "node:fs";

import {
  Client,
  convertToMilliseconds,
  type Transport,
  type TransportOptions,
} from "./client/index.ts";
import { EmbeddedServer } from "./embedded-server.ts";
import { dumpJson } from "./json.ts";
import { loadNativeModule, type NativeClient } from "./native.ts";
import { Operations } from "./operations.ts";

/** The default of each but `user` and `retryTimeoutMs` is the variable `RUNLOG_<NAME>`. */
export interface ConnectionOptions {
  /** One URL or several. Without it, the embedded store is used. */
  server?: string | readonly string[];
  /** The directory of the embedded store. The default is `./.runlog`. */
  data?: string;
  /** The configuration file of the embedded store. The default is `./runlog.yaml`, if any. */
  config?: string;
  token?: string;
  tenant?: string;
  /** Confines the client to this user's runs. */
  user?: string;
  /** The certificate authority to trust instead of the system's, as a PEM file. */
  caCert?: string;
  /** For how long a call is retried while the server is unavailable. The default is a minute. */
  retryTimeoutMs?: number;
}

const UPLOAD_CHUNK_BYTES = 1 << 20;

function readVariable(name: string): string | undefined {
  const value = process.env[name]?.trim();
  return value === "" ? undefined : value;
}

function listUrls({ server, data, config }: ConnectionOptions): string[] {
  if (server !== undefined && (data ?? config) !== undefined) {
    throw new TypeError("data and config are for the embedded store, not for server");
  }
  const urls = server ?? (data === undefined ? readVariable("RUNLOG_SERVER") : undefined) ?? [];
  return typeof urls === "string" ? urls.split(",") : [...urls];
}

/** An upload has its whole content in `chunk`, and its other fields go in the first message. */
function encodeRequests(method: string, request: object): string[] {
  const { chunk, ...fields } = request as { chunk?: unknown };
  if (!(chunk instanceof Uint8Array)) return [dumpJson(request)];
  const length = Math.max(1, Math.ceil(chunk.length / UPLOAD_CHUNK_BYTES));
  return Array.from({ length }, (_, index) => {
    const part = chunk.subarray(index * UPLOAD_CHUNK_BYTES, (index + 1) * UPLOAD_CHUNK_BYTES);
    const last = method === "ImportRuns" ? index === length - 1 : undefined;
    return dumpJson({ ...(index === 0 && fields), chunk: part.toBase64(), last });
  });
}

/** The transport of the Rust SDK. It connects at its first use, and again after `disconnect`. */
export class Connection implements Transport {
  readonly operations = new Operations();
  readonly client: Client;
  embeddedServer: EmbeddedServer | undefined;
  readonly #options: ConnectionOptions;
  readonly #urls: string[];
  readonly #retryTimeoutMs: number;
  readonly #workingDirectory = process.cwd();
  #nativeClient: Promise<NativeClient> | undefined;

  constructor(options: ConnectionOptions) {
    this.#options = options;
    this.#urls = listUrls(options);
    const retryTimeoutMs = convertToMilliseconds(
      options.retryTimeoutMs ?? 60_000,
      "retryTimeoutMs",
    );
    this.#retryTimeoutMs = Math.min(retryTimeoutMs, 2 ** 32 - 1);
    this.client = new Client(this);
  }

  get isEmbedded(): boolean {
    return this.#urls.length === 0;
  }

  getNativeClient(): Promise<NativeClient> {
    return (this.#nativeClient ??= this.#connect().catch((error: unknown) => {
      this.#nativeClient = undefined;
      throw error;
    }));
  }

  async call(method: string, request: object, options: TransportOptions): Promise<unknown> {
    if ("chunk" in request)
      return (await Array.fromAsync(this.stream(method, request, options)))[0];
    const client = await this.#getClientFor(options);
    return this.operations.run(client.call(method, dumpJson(request)), options);
  }

  async *stream(method: string, request: object, options: TransportOptions): AsyncGenerator {
    const stream = (await this.#getClientFor(options)).openStream(
      method,
      encodeRequests(method, request),
    );
    try {
      for (let response; (response = await this.operations.run(stream.receive(), options));) {
        yield response;
      }
    } finally {
      stream.close();
    }
  }

  /** Releases the embedded store. */
  async disconnect(): Promise<void> {
    const server = this.embeddedServer;
    await this.#nativeClient?.catch(() => undefined);
    await server?.stop();
    this.embeddedServer = this.#nativeClient = undefined;
  }

  async #getClientFor({ identity }: TransportOptions): Promise<NativeClient> {
    const client = await this.getNativeClient();
    const { token, tenant, user, traceparent, tracestate } = identity;
    if ((token ?? tenant ?? user ?? traceparent) === undefined) return client;
    return client.withIdentity(token, tenant, user, traceparent, tracestate);
  }

  async #connect(): Promise<NativeClient> {
    const { data, config, caCert = readVariable("RUNLOG_CA_CERT"), user } = this.#options;
    const { token = readVariable("RUNLOG_TOKEN"), tenant = readVariable("RUNLOG_TENANT") } =
      this.#options;
    const { Client: NativeClient } = loadNativeModule();
    let urls = this.#urls;
    if (this.isEmbedded) {
      const storeArguments = [
        ...(data === undefined ? [] : ["--data", data]),
        ...(config === undefined ? [] : ["--config", config]),
      ];
      this.embeddedServer = new EmbeddedServer(storeArguments, this.#workingDirectory);
      urls = [await this.embeddedServer.readUrl()];
    }
    const caPem = caCert && !this.isEmbedded ? readFileSync(caCert, "utf8") : undefined;
    return new NativeClient(urls, caPem, this.#retryTimeoutMs).withIdentity(token, tenant, user);
  }
}
