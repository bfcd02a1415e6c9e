/** The calls that make sandboxes. If one fails or is aborted, it leaves none behind. */

import { ignoring, NotFound, SpaceError } from "./errors.js";
import type { NetworkPolicy } from "./network.js";
import { type Accepted, RESPOND_ASYNC, waitFor } from "./operations.js";
import { type Abortable, checkOptions, duration, type Login, type Metadata } from "./options.js";
import type { Schemas } from "./schemas.js";
import { followBuild, type OnLog, toStderr } from "./templates/log.js";
import { printable } from "./text.js";
import type { Http } from "./transport/http.js";
import { orUndo } from "./waiting.js";

type Request = Schemas["CreateSandbox"];

export interface SandboxOptions extends Abortable {
  /** By default `base`, unless `image` or `snapshot` is given. */
  template?: string;
  /** A container image. It is imported at its first use, and its CMD is not run. */
  image?: string;
  /** When to ask the registry for `image`. By default `missing`. */
  pull?: Request["pull"];
  /** For the registry of `image`. They are never stored. */
  logins?: Login[];
  /** A snapshot's id, to run on from. It decides the template, the runtime and the size. */
  snapshot?: string;
  /** Unique in the project. Several sandboxes get `NAME-1`, `NAME-2` and so on. */
  name?: string;
  metadata?: Metadata;
  runtime?: string;
  vcpu?: number;
  memoryMib?: number;
  diskMib?: number;
  env?: Readonly<Record<string, string>>;
  /** By default the template's, or else no network. */
  networkPolicy?: NetworkPolicy;
  volumes?: Request["volume_mounts"];
  /** By default 6 hours. If it is given, using a suspended or stopped sandbox also wakes it. */
  idleTimeoutMs?: number;
  idleAction?: Request["idle_action"];
  /** The long form of those two, as the API has it. */
  autoLifecycle?: Request["auto_lifecycle"];
  /** It is deleted after this long, even if it is busy. */
  maxLifetimeMs?: number;
  /** How long it may wait for room on a full host; 0 fails at once. By default the server's setting. */
  queueTimeoutMs?: number;
  /** Gets the log of a stock template's build or an image's import. By default it goes to standard error. */
  onBuildLog?: OnLog;
}

export interface ForkOptions extends Abortable {
  /** Several copies get `NAME-1`, `NAME-2` and so on. */
  name?: string;
  /** Merged into the parent's. */
  metadata?: Metadata;
}

const SANDBOX_ID = /^sbx_[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$/;

/** Returns the id of a sandbox that exists. */
export async function findId(http: Http, idOrName: string, signal?: AbortSignal): Promise<string> {
  const id = idOrName.trim().toLowerCase();
  if (SANDBOX_ID.test(id))
    return (await http.call("GET /v1/sandboxes/{sandbox_id}", { path: { sandbox_id: id }, signal })).id;
  try {
    return (await http.call("GET /v1/sandboxes:find", { query: { name: idOrName }, signal })).id;
  } catch (error) {
    if (!(error instanceof NotFound) || error.details.reason !== "no_such_name") throw error;
    throw new NotFound(`no sandbox has the id or name "${printable(idOrName)}"`, error.details);
  }
}

export function create(http: Http, options: SandboxOptions): Promise<string> {
  const { signal } = options;
  // Most creates end within this wait, and an abort has to sit through it.
  const headers = { Prefer: "wait=1" };
  const request = http.call("POST /v1/sandboxes", {
    body: bodyOf(options),
    headers,
    once: true,
    settles: true,
    signal,
  });
  return orUndo(request, signal, {
    async finish(accepted) {
      await waitRunning(http, [accepted], options);
      return accepted.sandbox_id;
    },
    undo: (accepted) => abandon(http, [accepted.sandbox_id]),
  });
}

export function createMany(http: Http, count: number, options: SandboxOptions): Promise<string[]> {
  const { signal } = options;
  const call = { body: { ...bodyOf(options), count }, headers: RESPOND_ASYNC, once: true, settles: true, signal };
  return orUndo(http.call("POST /v1/sandboxes:batch_create", call), signal, {
    async finish(batch) {
      await waitRunning(http, batch.data, options);
      return batch.sandbox_ids;
    },
    undo: (batch) => abandon(http, batch.sandbox_ids),
  });
}

export function fork(http: Http, sandboxId: string, count: number, options: ForkOptions): Promise<string[]> {
  checkOptions(options, "name", "metadata");
  const { name, metadata, signal } = options;
  const request = http.call("POST /v1/sandboxes/{sandbox_id}:fork", {
    path: { sandbox_id: sandboxId },
    body: { count, name, metadata },
    headers: RESPOND_ASYNC,
    once: true,
    settles: true,
    signal,
  });
  return orUndo(request, signal, {
    async finish(accepted) {
      await waitFor(http, accepted, signal);
      return accepted.sandbox_ids ?? [];
    },
    undo: (accepted) => abandon(http, accepted.sandbox_ids ?? []),
  });
}

async function waitRunning(http: Http, batch: Accepted[], options: SandboxOptions): Promise<void> {
  const { image, onBuildLog = toStderr, signal } = options;
  if (batch[0]?.build_id) {
    onBuildLog(
      image
        ? `Importing ${image}. Later sandboxes start from this import.`
        : "This template is being built, which happens once.",
    );
    await followBuild(http, batch[0].build_id, onBuildLog, signal); // If it fails, so do the operations.
  }
  for (const accepted of batch) await waitFor(http, accepted, signal);
}

async function abandon(http: Http, sandboxIds: string[]): Promise<void> {
  for (const id of sandboxIds) {
    await http
      .call("DELETE /v1/sandboxes/{sandbox_id}", { path: { sandbox_id: id }, headers: RESPOND_ASYNC })
      .catch(ignoring(SpaceError));
  }
}

function bodyOf(options: SandboxOptions): Request {
  // biome-ignore format: one line for each topic
  checkOptions(
    options,
    "template", "image", "pull", "logins", "snapshot", "onBuildLog",
    "name", "metadata", "env", "networkPolicy", "volumes",
    "runtime", "vcpu", "memoryMib", "diskMib",
    "idleTimeoutMs", "idleAction", "autoLifecycle", "maxLifetimeMs", "queueTimeoutMs",
  );
  const { image, pull, logins, snapshot, name, metadata, runtime, env } = options;
  return {
    template: options.template ?? (image === undefined && snapshot === undefined ? "base" : undefined),
    image,
    pull,
    logins,
    snapshot,
    name,
    metadata,
    runtime,
    env,
    resources: { vcpu: options.vcpu, memory_mib: options.memoryMib, disk_mib: options.diskMib },
    network_policy: options.networkPolicy as Request["network_policy"],
    volume_mounts: options.volumes,
    idle_timeout: duration(options.idleTimeoutMs, "idleTimeoutMs"),
    idle_action: options.idleAction,
    auto_lifecycle: options.autoLifecycle,
    max_lifetime: duration(options.maxLifetimeMs, "maxLifetimeMs"),
    queue_timeout: duration(options.queueTimeoutMs, "queueTimeoutMs"),
  };
}
