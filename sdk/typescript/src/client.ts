/** One server, with one API key. */

import { create, createMany, findId, type SandboxOptions } from "./creation.js";
import { type EventOptions, type LifecycleEvent, lifecycleEvents } from "./events.js";
import { type EgressEvent, type EgressEventOptions, egressEvents } from "./network.js";
import { waitFor } from "./operations.js";
import { type Abortable, checkFilter, checkNames, checkOptions, filtersOf, listOf, type Metadata } from "./options.js";
import { Sandbox, type SandboxInfo } from "./sandbox.js";
import { decode, type Schemas } from "./schemas.js";
import { Secrets } from "./secrets.js";
import { listSnapshots, type SnapshotInfo } from "./snapshots.js";
import type { Subscription } from "./subscription.js";
import { Templates } from "./templates/templates.js";
import { findAddress } from "./transport/address.js";
import { Http } from "./transport/http.js";
import { Volumes } from "./volumes.js";

const MAX_BATCH = 1000;

export interface ClientOptions {
  /** By default `SPACE_API_URL`, a saved context, or the server on this machine. */
  url?: string;
  /** By default `SPACE_API_KEY`, or the key of that context or server. */
  apiKey?: string;
}

export interface ListOptions extends Abortable {
  /** Any of these states. */
  state?: string | readonly string[];
  /** All of this metadata. */
  metadata?: Metadata;
}

/** Its idle connections do not keep a program from exiting, so closing it is optional. */
export class Client implements AsyncDisposable {
  readonly url: string;
  readonly templates: Templates;
  readonly secrets: Secrets;
  readonly volumes: Volumes;
  readonly #http: Http;

  constructor(options: ClientOptions = {}) {
    checkNames(options, ["url", "apiKey"]);
    this.#http = new Http(findAddress(options.url, options.apiKey));
    this.url = this.#http.url;
    this.templates = new Templates(this.#http);
    this.secrets = new Secrets(this.#http);
    this.volumes = new Volumes(this.#http);
  }

  /** Returns a running sandbox. If this fails or is aborted, none is left behind. */
  async create(options: SandboxOptions = {}): Promise<Sandbox> {
    return new Sandbox(this.#http, await create(this.#http, options));
  }

  /** Returns that many running sandboxes, or leaves none. */
  async createMany(count: number, options: SandboxOptions = {}): Promise<Sandbox[]> {
    return (await createMany(this.#http, count, options)).map((id) => new Sandbox(this.#http, id));
  }

  /** Returns a sandbox that exists, or throws `NotFound`. It does not wake it. */
  async connect(idOrName: string, { signal }: Abortable = {}): Promise<Sandbox> {
    return new Sandbox(this.#http, await findId(this.#http, idOrName, signal));
  }

  /** Lists sandboxes, newest first. */
  async list(options: ListOptions = {}): Promise<SandboxInfo[]> {
    checkOptions(options, "state", "metadata");
    const query = { state: listOf(options.state), metadata: filtersOf(options.metadata) };
    return decode(await this.#http.list("GET /v1/sandboxes", { query, signal: options.signal }));
  }

  /** Deletes the sandboxes that have all this metadata, and returns their ids. */
  async deleteMany(options: Abortable & { metadata: Metadata }): Promise<string[]> {
    checkOptions(options, "metadata");
    const call = { body: { metadata: checkFilter(options.metadata) }, once: true, signal: options.signal };
    const deleted: string[] = [];
    for (;;) {
      const batch = await this.#http.call("POST /v1/sandboxes:batch_delete", call);
      for (const accepted of batch.data) await waitFor(this.#http, accepted, options.signal);
      deleted.push(...batch.sandbox_ids);
      if (batch.data.length < MAX_BATCH) return deleted;
    }
  }

  /** Follows the lifecycle events of all sandboxes, or of those with this metadata, without end. */
  async events(options: EventOptions & { metadata?: Metadata } = {}): Promise<Subscription<LifecycleEvent>> {
    checkOptions(options, "after", "metadata");
    return lifecycleEvents(this.#http, undefined, options);
  }

  /** Lists snapshots, newest first, including those of deleted sandboxes. */
  async snapshots(options: Abortable & { sandboxId?: string } = {}): Promise<SnapshotInfo[]> {
    checkOptions(options, "sandboxId");
    return listSnapshots(this.#http, options.sandboxId, options.signal);
  }

  async deleteSnapshot(snapshot: string | SnapshotInfo, { signal }: Abortable = {}): Promise<void> {
    const path = { snapshot_id: typeof snapshot === "string" ? snapshot : snapshot.id };
    await this.#http.delete("DELETE /v1/snapshots/{snapshot_id}", { path, signal });
  }

  /** Lists the gateway's decisions for one sandbox, even a deleted one, or for all; oldest first. */
  async egressEvents(options: EgressEventOptions & { sandboxId?: string } = {}): Promise<EgressEvent[]> {
    checkOptions(options, "sandboxId", "decision", "after", "limit");
    return egressEvents(this.#http, options.sandboxId, options);
  }

  /** Lists the operator's named lists of destinations. */
  async egressProfiles({ signal }: Abortable = {}): Promise<Schemas["Profile"][]> {
    return (await this.#http.call("GET /v1/egress-profiles", { signal })).data;
  }

  /** Closes its connections. Calls that are under way fail, as do later ones. Sandboxes live on. */
  close(): Promise<void> {
    return this.#http.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}
