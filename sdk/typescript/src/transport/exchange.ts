/** One request and its response, by `fetch`. */

import { Agent, fetch } from "undici";
import { errorFrom, isEnvelope, ServiceUnavailable, SpaceError } from "../errors.js";
import { onAbort } from "../waiting.js";
import { type Connector, NeverSent, reasonOf } from "./connector.js";
import { Reader } from "./reader.js";

// The server sends a keep-alive every 15 s, and no call waits for over 90 s without an answer.
const SILENCE_TIMEOUT_MS = 100_000;
const MAX_IDLE_MS = 30_000;
const MAX_ERROR_BYTES = 1 << 20;

export type Content = string | Uint8Array | AsyncIterable<Uint8Array>;

export interface Outgoing {
  method: string;
  url: string;
  headers: Record<string, string>;
  content: Content | undefined;
  signal: AbortSignal | undefined;
}

/** A successful response. The caller reads its body to the end, or closes it. */
export interface Reply {
  headers: { get(name: string): string | null };
  body: Reader;
}

const unsent = new WeakSet<object>();

/** Whether the server is known to have seen nothing of the request that failed so. */
export function wasNeverSent(error: SpaceError): boolean {
  return unsent.has(error);
}

export function isWhole(content: Content | undefined): content is string | Uint8Array | undefined {
  return content === undefined || typeof content === "string" || ArrayBuffer.isView(content);
}

/** A pool of connections with timeouts of its own, so that the program's global dispatcher has no effect. */
export class Pool {
  readonly #agent: Agent;

  constructor(connector: Connector) {
    this.#agent = new Agent({
      connect: ({ protocol, host }, done) => {
        connector.connect(new URL(`${protocol}//${host}`)).then(
          (socket) => done(null, socket),
          (error) => done(error, null),
        );
      },
      // Neither timeout runs while the caller is slow to give or to take a body.
      headersTimeout: SILENCE_TIMEOUT_MS,
      bodyTimeout: SILENCE_TIMEOUT_MS,
      keepAliveTimeout: MAX_IDLE_MS,
    });
  }

  async exchange({ method, url, headers, content, signal }: Outgoing): Promise<Reply> {
    const { origin } = new URL(url);
    const connection = new AbortController();
    const forget = onAbort(signal, () => connection.abort(signal?.reason));
    const close = () => {
      forget();
      connection.abort(new ServiceUnavailable("the response was closed"));
    };
    const fail = (error: unknown): never => {
      forget();
      throw connection.signal.aborted ? connection.signal.reason : unreachable(origin, error);
    };
    const response = await fetch(url, {
      method,
      headers: { "Accept-Encoding": "identity", ...headers },
      signal: connection.signal,
      dispatcher: this.#agent,
      // No redirect is followed. Without both of the second settings, fetch keeps a copy of all that it streams.
      ...(isWhole(content)
        ? { body: content, redirect: "manual" }
        : { body: aborting(connection, content), duplex: "half", redirect: "error", window: null }),
    }).catch(fail);
    const parts = response.body?.getReader();
    const read = async () => {
      const part = await parts?.read().catch(fail);
      if (part && !part.done) return part.value;
      forget();
    };
    const body = new Reader({ read, close });
    if (response.ok) return { headers: response.headers, body };
    throw refusal(origin, response.status, await body.text(MAX_ERROR_BYTES).finally(close));
  }

  async close(): Promise<void> {
    await this.#agent.destroy();
  }
}

/** Makes a failure of the source the request's own, which fetch would report as a broken connection. */
async function* aborting(connection: AbortController, parts: AsyncIterable<Uint8Array>) {
  try {
    for await (const part of parts) {
      if (connection.signal.aborted) break;
      if (part.length) yield part;
    }
  } catch (error) {
    connection.abort(error);
  }
  connection.signal.throwIfAborted(); // Ending well would tell the server that it has everything.
}

function unreachable(origin: string, cause: unknown): SpaceError {
  const error = new ServiceUnavailable(`cannot reach Space at ${origin}: ${reasonOf(cause)}`);
  if (Object(cause).cause instanceof NeverSent) unsent.add(error);
  return error;
}

function refusal(origin: string, status: number, text: string): SpaceError {
  if (status < 400) return new SpaceError(`${origin} answered with a redirect (${status}); use the server's own URL`);
  try {
    const body = JSON.parse(text);
    if (isEnvelope(body.error ?? body)) return errorFrom(body.error ?? body);
  } catch {
    // It may come from a proxy.
  }
  const Kind = [502, 503, 504].includes(status) ? ServiceUnavailable : SpaceError;
  return new Kind(`${origin} answered ${status}, and not in Space's words`);
}
