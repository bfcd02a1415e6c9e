/** Secrets, which the gateway adds to a sandbox's requests. No sandbox sees one, and no call returns one. */

import { type Abortable, checkOptions, listOf } from "./options.js";
import { type Decoded, decode, type Schemas } from "./schemas.js";
import type { Http } from "./transport/http.js";

export type SecretInfo = Decoded<Schemas["Secret"]>;

export interface SecretScope extends Abortable {
  /** By default the project; with `sandboxId`, that sandbox. */
  scope?: SecretInfo["scope"];
  sandboxId?: string;
}

export interface BindOptions extends SecretScope {
  /** The headers that it may go in, besides `Authorization`, `X-Api-Key` and their like. */
  headers?: string | readonly string[];
  /** The only query parameters that it may go in. */
  queryParameters?: string | readonly string[];
}

export interface SecretOptions extends BindOptions {
  /** The only hosts that it is sent to. A new secret needs some. */
  hosts?: string | readonly string[];
  /** 0 removes the limit. By default it stays. */
  rateLimitPerMinute?: number;
  /** If false, a secret of this name and scope is a `Conflict`. */
  replace?: boolean;
  /** If false, a revoked secret of this name and scope is a `Conflict`. By default it is a process warning. */
  reinstate?: boolean;
}

const BIND_OPTIONS = ["headers", "queryParameters", "scope", "sandboxId"] as const;

export class Secrets {
  readonly #http: Http;

  /** @internal */
  constructor(http: Http) {
    this.#http = http;
  }

  /** Stores a secret, or gives it a new value. Running sandboxes use that from their next request. */
  async set(name: string, value: string, options: SecretOptions = {}): Promise<SecretInfo> {
    checkOptions(options, ...BIND_OPTIONS, "hosts", "rateLimitPerMinute", "replace", "reinstate");
    const { hosts, rateLimitPerMinute, replace, reinstate, signal } = options;
    const limit = { rate_limit_per_minute: rateLimitPerMinute };
    const body = { ...bindingOf(options), ...limit, value, hosts: listOf(hosts), replace, reinstate };
    const retry = replace !== false; // Or a repeat would find what the first attempt stored.
    const call = { path: { name }, body, retry, signal };
    const { warning, ...stored } = await this.#http.call("PUT /v1/secrets/{name}", call);
    if (warning) process.emitWarning(warning, "SpaceWarning");
    return decode(stored);
  }

  /** Changes a secret's rate limit, and keeps its value. Null is no limit. */
  async limit(name: string, perMinute: number | null, options: SecretScope = {}): Promise<SecretInfo> {
    checkOptions(options, "scope", "sandboxId");
    const { scope, sandboxId, signal } = options;
    const body = { scope, sandbox_id: sandboxId, rate_limit_per_minute: perMinute };
    return decode(await this.#http.call("PUT /v1/secrets/{name}/rate-limit", { path: { name }, body, signal }));
  }

  /** Replaces the hosts that a secret may be sent to. It needs an admin's key. */
  async bind(name: string, hosts: string | readonly string[], options: BindOptions = {}): Promise<SecretInfo> {
    checkOptions(options, ...BIND_OPTIONS);
    const body = { ...bindingOf(options), hosts: listOf(hosts) };
    return decode(await this.#http.call("PATCH /v1/secrets/{name}", { path: { name }, body, signal: options.signal }));
  }

  /** Revokes a secret, also for running sandboxes. */
  async delete(name: string, options: SecretScope = {}): Promise<void> {
    checkOptions(options, "scope", "sandboxId");
    const { scope, sandboxId, signal } = options;
    await this.#http.delete("DELETE /v1/secrets/{name}", {
      path: { name },
      query: { scope, sandbox_id: sandboxId },
      signal,
    });
  }

  async list({ signal }: Abortable = {}): Promise<SecretInfo[]> {
    return decode(await this.#http.list("GET /v1/secrets", { signal }));
  }
}

function bindingOf({ scope, sandboxId, headers, queryParameters }: BindOptions) {
  return { scope, sandbox_id: sandboxId, headers: listOf(headers), query_parameters: listOf(queryParameters) };
}
