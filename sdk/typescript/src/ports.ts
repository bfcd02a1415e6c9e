/** Reaches a server in the sandbox, even one that listens only on its localhost. */

import { type Forward, type ForwardOptions, forward } from "./forwarding.js";
import { type Abortable, checkOptions } from "./options.js";
import type { Schemas } from "./schemas.js";
import type { Http } from "./transport/http.js";

/** An open port. Its token does not show when it is logged. */
export class Port {
  readonly port: number;
  readonly url: string;
  readonly isPublic: boolean;
  readonly #token: string | undefined;

  /** @internal */
  constructor(exposure: Schemas["Exposure"]) {
    this.port = exposure.port;
    this.url = exposure.url;
    this.isPublic = exposure.visibility === "public";
    this.#token = exposure.token ?? undefined;
  }

  /** Set only in what `open` returns. */
  get token(): string | undefined {
    return this.#token;
  }

  /** The headers that a request to a private port needs. */
  get headers(): Record<string, string> {
    return this.#token ? { "X-Space-Token": this.#token } : {};
  }

  /** A URL for a browser. Unless the port is public, it holds the token. */
  get link(): string {
    return this.isPublic || !this.#token ? this.url : `${this.url}/?space_token=${this.#token}`;
  }
}

export class Ports {
  readonly #http: Http;
  readonly #path: { sandbox_id: string };

  /** @internal */
  constructor(http: Http, sandboxId: string) {
    this.#http = http;
    this.#path = { sandbox_id: sandboxId };
  }

  /** Gives a port a URL for HTTP and WebSockets, and one more token. */
  async open(port: number, options: Abortable & { public?: boolean } = {}): Promise<Port> {
    checkOptions(options, "public");
    const { exposure } = await this.#http.call("POST /v1/sandboxes/{sandbox_id}/ports/{port}:open", {
      path: { ...this.#path, port },
      body: { visibility: options.public === true ? "public" : "private" },
      signal: options.signal,
    });
    return new Port(exposure);
  }

  /** Revokes a port's tokens and cuts its connections. */
  async close(port: number, { signal }: Abortable = {}): Promise<void> {
    await this.#http.call("POST /v1/sandboxes/{sandbox_id}/ports/{port}:close", {
      path: { ...this.#path, port },
      signal,
    });
  }

  async list({ signal }: Abortable = {}): Promise<Port[]> {
    const { exposures } = await this.#http.call("GET /v1/sandboxes/{sandbox_id}/ports", { path: this.#path, signal });
    return exposures.map((exposure) => new Port(exposure));
  }

  /** Listens on this machine, and carries each TCP connection to the port. It needs no `open`. */
  forward(port: number, options: ForwardOptions = {}): Promise<Forward> {
    return forward(this.#http, this.#path.sandbox_id, port, options);
  }
}
