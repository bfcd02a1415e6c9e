/** Calls to the API's routes, with their retries. */

import { randomUUID } from "node:crypto";
import { NotFound, RateLimited, ServiceUnavailable, SpaceError } from "../errors.js";
import type { Answer, Input, Item, Route, Schemas } from "../schemas.js";
import { sleep } from "../waiting.js";
import type { Address } from "./address.js";
import { Connector } from "./connector.js";
import { type Content, Pool, type Reply, wasNeverSent } from "./exchange.js";
import { SessionSocket } from "./socket.js";
import { pathOf } from "./urls.js";

const RETRY_AFTER_MS = [100, 500, 1500];
const QUEUED_PAUSE_MS = 100;
const PAGE_ITEMS = 1000;

export interface Sending {
  signal?: AbortSignal;
  headers?: Record<string, string>;
  /** Sends an `Idempotency-Key`, the same with each attempt, so that the server acts once. */
  once?: boolean;
  /** False if a repeat could do harm. */
  retry?: boolean;
  /** An abort takes effect only while the server is known to have done nothing. For `orUndo`. */
  settles?: boolean;
  /** Raw bytes in place of `body`, made anew for each attempt. */
  content?: () => Content;
  /** The content can be sent only once. */
  isSingleUse?: boolean;
}

type Call<R extends Route> = Input<R> & Sending;
type Untyped = { path?: object; query?: object; body?: unknown } & Sending;

export class Http {
  // Private fields show neither in `inspect` nor in JSON.
  readonly #address: Address;
  readonly #connector: Connector;
  readonly #pool: Pool;
  #isClosed = false;

  constructor(address: Address) {
    this.#address = address;
    this.#connector = new Connector([address.url, address.dataPlaneUrl]);
    this.#pool = new Pool(this.#connector);
  }

  get url(): string {
    return this.#address.url;
  }

  call<R extends Route>(route: R, call: Call<R>): Promise<Answer<R>> {
    return this.open(route, call, async ({ body }) => {
      const text = await body.text();
      try {
        return JSON.parse(text);
      } catch {
        throw new SpaceError(`${this.url} answered, but not in Space's words`);
      }
    });
  }

  /** Hands `take` a successful response. A connection that breaks before that returns is retried too. */
  async open<R extends Route, T>(route: R, call: Call<R>, take: (reply: Reply) => T | Promise<T>): Promise<T> {
    const { path, query, ...rest }: Untyped = call;
    const [method = "", template = ""] = route.split(" ");
    return this.#send(method, this.url + pathOf(template, path, query), this.#address.apiKey, rest, take);
  }

  /** Returns the items of all pages of a list, or the first `limit`. */
  async list<R extends Route>(route: R, call: Call<R>, limit = Number.POSITIVE_INFINITY): Promise<Item<R>[]> {
    const items: Item<R>[] = [];
    for (let cursor: string | null | undefined; items.length < limit; ) {
      const query = { ...(call as Untyped).query, limit: Math.min(limit, PAGE_ITEMS), cursor };
      const page = (await this.call(route, { ...call, query })) as { data: Item<R>[]; next_cursor: string | null };
      items.push(...page.data);
      cursor = page.next_cursor;
      if (!cursor) break;
    }
    return items.slice(0, limit);
  }

  /** For a delete that takes no key. Finding nothing is a success if an earlier attempt may have arrived. */
  async delete<R extends Route>(
    route: R,
    call: Call<R>,
    isMissing = (error: SpaceError): boolean => error instanceof NotFound,
  ): Promise<void> {
    let mayBeDone = false;
    await withRetries(call, async () => {
      try {
        await this.call(route, { ...call, retry: false });
      } catch (error) {
        // A 503 counts too: it may come from a proxy, or after the commit.
        if (error instanceof ServiceUnavailable) mayBeDone ||= !wasNeverSent(error);
        if (!(mayBeDone && error instanceof SpaceError && isMissing(error))) throw error;
      }
    });
  }

  /** Opens a session's events, with its token in place of the API key. */
  events(attach: Schemas["Attach"], sending: Sending): Promise<Reply> {
    return this.#send("GET", this.#onDataPlane(attach.events_url), attach.token, sending, (reply) => reply);
  }

  socket(attach: Schemas["Attach"], query = ""): Promise<SessionSocket> {
    return SessionSocket.open(this.#connector, new URL(this.#onDataPlane(attach.url) + query), attach.token);
  }

  async close(): Promise<void> {
    this.#isClosed = true;
    await this.#pool.close();
  }

  #onDataPlane(url: string): string {
    return url.startsWith("/") ? this.#address.dataPlaneUrl + url : url;
  }

  #send<T>(
    method: string,
    url: string,
    token: string,
    call: Untyped,
    take: (reply: Reply) => T | Promise<T>,
  ): Promise<T> {
    const json = call.body === undefined ? undefined : JSON.stringify(call.body, refuseNonFinite);
    const headers = {
      Authorization: `Bearer ${token}`,
      ...(json && { "Content-Type": "application/json" }),
      ...(call.content && { "Content-Type": "application/octet-stream" }),
      ...(call.once && { "Idempotency-Key": randomUUID() }),
      ...call.headers,
    };
    const signal = call.settles ? undefined : call.signal;
    return withRetries(call, async () => {
      if (this.#isClosed) throw new SpaceError("the client has been closed");
      const reply = await this.#pool.exchange({ method, url, headers, content: call.content?.() ?? json, signal });
      try {
        return await take(reply);
      } catch (error) {
        reply.body.close();
        throw error;
      }
    });
  }
}

async function withRetries<T>(sending: Sending, attempt: () => Promise<T>): Promise<T> {
  const { signal, settles, retry = true, isSingleUse } = sending;
  const pauses = retry ? [...RETRY_AFTER_MS] : [];
  signal?.throwIfAborted();
  for (;;) {
    try {
      return await attempt();
    } catch (error) {
      if (isSingleUse || !(error instanceof ServiceUnavailable || error instanceof RateLimited)) throw error;
      // The sandbox waits for room. The call did nothing, and the server limits that wait.
      const isQueued = error.details.reason === "queued";
      const pauseMs = isQueued ? QUEUED_PAUSE_MS : pauses.shift();
      if (pauseMs === undefined) throw error;
      if (error instanceof ServiceUnavailable) {
        await sleep(pauseMs, settles && !isQueued ? undefined : signal);
      } else if (error.details.retry_after) {
        await sleep(1000 * Number(error.details.retry_after) + pauseMs * Math.random(), signal);
      } else {
        throw error; // Waiting may not help, and some work may be done.
      }
    }
  }
}

/** JSON would send it as null, which the server takes for the default. */
function refuseNonFinite(name: string, value: unknown): unknown {
  if (typeof value === "number" && !Number.isFinite(value)) throw new TypeError(`${name} is ${value}`);
  return value;
}
