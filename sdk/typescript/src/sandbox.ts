/** One sandbox. */

import * as history from "./commands/history.js";
import { Process } from "./commands/process.js";
import type { Result } from "./commands/result.js";
import { openShell, Shell, type ShellInfo, type ShellOptions } from "./commands/shell.js";
import { numberOf, type Signal } from "./commands/signals.js";
import { COMMAND_OPTIONS, Commands, type RunOptions, type StartOptions } from "./commands/start.js";
import { create, type ForkOptions, findId, fork, type SandboxOptions } from "./creation.js";
import { ignoring, NotFound } from "./errors.js";
import { type EventOptions, type LifecycleEvent, lifecycleEvents } from "./events.js";
import { Files } from "./files/files.js";
import { type EgressEvent, type EgressEventOptions, egressEvents, type NetworkPolicy } from "./network.js";
import { type Accepted, RESPOND_ASYNC, waitFor } from "./operations.js";
import { type Abortable, type Command, checkOptions, duration } from "./options.js";
import { Ports } from "./ports.js";
import { type Decoded, decode, type Schemas } from "./schemas.js";
import { listSnapshots, type SnapshotInfo, snapshotOf } from "./snapshots.js";
import type { Subscription } from "./subscription.js";
import { findAddress } from "./transport/address.js";
import { Http } from "./transport/http.js";

export type SandboxInfo = Decoded<Schemas["Sandbox"]>;

/**
 * `await using` deletes it. A lifecycle method returns once its operation has ended;
 * an abort stops that wait, and not the operation.
 */
export class Sandbox implements AsyncDisposable {
  readonly id: string;
  readonly files: Files;
  readonly ports: Ports;
  readonly #http: Http;
  readonly #path: { sandbox_id: string };
  readonly #commands: Commands;

  /** Returns a running sandbox, on the server that `new Client()` finds. */
  static async create(options: SandboxOptions = {}): Promise<Sandbox> {
    const http = new Http(findAddress());
    return new Sandbox(http, await create(http, options));
  }

  /** Returns a sandbox that exists, on the server that `new Client()` finds. */
  static async connect(idOrName: string, options: Abortable = {}): Promise<Sandbox> {
    checkOptions(options);
    const http = new Http(findAddress());
    return new Sandbox(http, await findId(http, idOrName, options.signal));
  }

  /** @internal */
  constructor(http: Http, id: string) {
    this.id = id;
    this.files = new Files(http, id);
    this.ports = new Ports(http, id);
    this.#http = http;
    this.#path = { sandbox_id: id };
    this.#commands = new Commands(http, id);
  }

  async info({ signal }: Abortable = {}): Promise<SandboxInfo> {
    return decode(await this.#http.call("GET /v1/sandboxes/{sandbox_id}", { path: this.#path, signal }));
  }

  /** Runs a command to its end. One that fails is a result, not an error: see `Result.check`. */
  async run(command: Command, options: RunOptions = {}): Promise<Result> {
    checkOptions(options, ...COMMAND_OPTIONS, "input");
    return this.#commands.run(command, options);
  }

  /** Returns a command that waits for its reader, so that no output is lost. */
  async stream(command: Command, options: StartOptions = {}): Promise<Process> {
    checkOptions(options, ...COMMAND_OPTIONS, "stdin");
    return this.#commands.stream(command, options);
  }

  /** Returns a command that runs in the background. The sandbox keeps its output. */
  async spawn(command: Command, options: StartOptions = {}): Promise<Process> {
    checkOptions(options, ...COMMAND_OPTIONS, "stdin");
    return this.#commands.spawn(command, options);
  }

  /** Returns a command that any client has started, or a fork's copy of its parent's. */
  process(id: string): Process {
    return new Process(this.#http, { ...this.#path, process_id: id });
  }

  /** Lists the commands that are running, oldest first. */
  async processes({ signal }: Abortable = {}): Promise<history.ProcessInfo[]> {
    const call = { path: this.#path, signal };
    return decode(await this.#http.list("GET /v1/sandboxes/{sandbox_id}/processes", call, history.MAX_COMMANDS));
  }

  /** Lists the commands that have run or are running, newest first. It does not wake the sandbox. */
  history(options: history.HistoryOptions = {}): Promise<history.CommandInfo[]> {
    return history.listCommands(this.#http, this.id, options);
  }

  /** Lists the processes that commands have left running after their own end, such as `server &`. */
  async backgroundProcesses({ signal }: Abortable = {}): Promise<history.BackgroundProcess[]> {
    const route = "GET /v1/sandboxes/{sandbox_id}/background-processes";
    return decode(await this.#http.list(route, { path: this.#path, signal }, history.MAX_BACKGROUND));
  }

  /** Kills one of those and its descendants, and waits until they are gone; or only sends them `with`. */
  async killBackground(pid: number, options: Abortable & { with?: Signal } = {}): Promise<void> {
    checkOptions(options, "with");
    await this.#http.call("POST /v1/sandboxes/{sandbox_id}/background-processes/{pid}:kill", {
      path: { ...this.#path, pid },
      body: options.with === undefined ? undefined : { signal: numberOf(options.with) },
      retry: false,
      signal: options.signal,
    });
  }

  /** Opens a shell that keeps its directory, variables and functions between commands. */
  openShell(options: ShellOptions = {}): Promise<Shell> {
    return openShell(this.#http, this.id, options);
  }

  /** Returns a shell that any client has opened, or a fork's copy of its parent's. */
  shell(name: string): Shell {
    return new Shell(this.#http, this.id, name);
  }

  async shells({ signal }: Abortable = {}): Promise<ShellInfo[]> {
    const call = { path: this.#path, signal };
    return decode(await this.#http.list("GET /v1/sandboxes/{sandbox_id}/shells", call, history.MAX_COMMANDS));
  }

  /** Throws `Conflict` if another sandbox of the project has the name. Null removes the name. */
  async rename(name: string | null, { signal }: Abortable = {}): Promise<void> {
    // The name changes with the request, so there is no need to wait for the operation's turn.
    const call = { ...this.#action(signal), body: { name: name ?? "" }, headers: RESPOND_ASYNC };
    await this.#http.call("PATCH /v1/sandboxes/{sandbox_id}", call);
  }

  /** Freezes the sandbox in the host's memory. That is quick, and not durable. */
  async pause({ signal }: Abortable = {}): Promise<void> {
    await this.#wait(this.#http.call("POST /v1/sandboxes/{sandbox_id}:pause", this.#action(signal)), signal);
  }

  /** Stores the sandbox's memory and disk durably, and frees its room on the host. */
  async suspend({ signal }: Abortable = {}): Promise<void> {
    await this.#wait(this.#http.call("POST /v1/sandboxes/{sandbox_id}:suspend", this.#action(signal)), signal);
  }

  /** Undoes a pause or a suspend. */
  async wake({ signal }: Abortable = {}): Promise<void> {
    await this.#wait(this.#http.call("POST /v1/sandboxes/{sandbox_id}:wake", this.#action(signal)), signal);
  }

  /** Ends the processes and stores the files durably. `startFromDisk` boots it again. */
  async stop({ signal }: Abortable = {}): Promise<void> {
    await this.#wait(this.#http.call("POST /v1/sandboxes/{sandbox_id}:stop", this.#action(signal)), signal);
  }

  /** Boots the sandbox anew. Returns where its files came from: `own`, `snapshot` or `template`. */
  async startFromDisk(options: Abortable & { runtime?: string } = {}): Promise<string> {
    checkOptions(options, "runtime");
    const { runtime, signal } = options;
    const request = this.#http.call("POST /v1/sandboxes/{sandbox_id}:start", {
      ...this.#action(signal),
      body: { runtime },
    });
    return (await this.#wait(request, signal)).disk ?? "own";
  }

  /** Never ends a process. A size that cannot apply at once is in `pendingResources` until a start. */
  async resize(options: Abortable & { vcpu?: number; memoryMib?: number }): Promise<SandboxInfo> {
    checkOptions(options, "vcpu", "memoryMib");
    const { vcpu, memoryMib, signal } = options;
    await this.#update({ resources: { vcpu, memory_mib: memoryMib } }, signal);
    return this.info({ signal });
  }

  /** Sets how long the sandbox may be idle, counting from now. */
  async setTimeout(idleTimeoutMs: number, { signal }: Abortable = {}): Promise<void> {
    const body = { timeout: duration(idleTimeoutMs, "idleTimeoutMs") };
    await this.#http.call("POST /v1/sandboxes/{sandbox_id}:set_timeout", { ...this.#action(signal), body });
  }

  /** Returns a running copy, with the same files, memory and processes. */
  async fork(options: ForkOptions = {}): Promise<Sandbox> {
    const [copy] = await this.forkMany(1, options);
    return copy as Sandbox;
  }

  /** Returns that many copies, or leaves none. */
  async forkMany(count: number, options: ForkOptions = {}): Promise<Sandbox[]> {
    return (await fork(this.#http, this.id, count, options)).map((id) => new Sandbox(this.#http, id));
  }

  /** Stores a snapshot, which stays until it is deleted, or if `temporary` until the sandbox is. */
  async checkpoint(options: Abortable & { name?: string; temporary?: boolean } = {}): Promise<SnapshotInfo> {
    checkOptions(options, "name", "temporary");
    const { signal, ...body } = options;
    const request = this.#http.call("POST /v1/sandboxes/{sandbox_id}:checkpoint", { ...this.#action(signal), body });
    const { snapshot_id = "" } = await this.#wait(request, signal);
    return snapshotOf(await this.#http.call("GET /v1/snapshots/{snapshot_id}", { path: { snapshot_id }, signal }));
  }

  /** Restores one of the sandbox's snapshots, by name or id. All that it has done since is lost. */
  async rollback(snapshot: string | SnapshotInfo, { signal }: Abortable = {}): Promise<void> {
    const body = { snapshot_name: typeof snapshot === "string" ? snapshot : snapshot.id };
    await this.#wait(
      this.#http.call("POST /v1/sandboxes/{sandbox_id}:rollback", { ...this.#action(signal), body }),
      signal,
    );
  }

  /** Lists its snapshots, newest first. */
  snapshots({ signal }: Abortable = {}): Promise<SnapshotInfo[]> {
    return listSnapshots(this.#http, this.id, signal);
  }

  /** Follows its lifecycle events, without end. */
  async events(options: EventOptions = {}): Promise<Subscription<LifecycleEvent>> {
    checkOptions(options, "after");
    return lifecycleEvents(this.#http, this.id, options);
  }

  /** Returns the sandbox's policy, or null if it has none, and so no network. */
  async networkPolicy({ signal }: Abortable = {}): Promise<NetworkPolicy | null> {
    try {
      return await this.#http.call("GET /v1/sandboxes/{sandbox_id}/network-policy", { path: this.#path, signal });
    } catch (error) {
      if (error instanceof NotFound && error.details.reason === "no_policy") return null;
      throw error;
    }
  }

  /** Replaces the policy, and cuts the connections that it forbids. Null restores the template's. */
  async setNetworkPolicy(policy: NetworkPolicy | null, { signal }: Abortable = {}): Promise<void> {
    const change: Schemas["PolicyChange"] =
      policy === null
        ? { mode: "inherit_template_default" }
        : { mode: "set", policy: policy as Schemas["Policy-Input"] };
    await this.#update({ network_policy: change }, signal);
  }

  /** Returns the policy, plus what was denied for want of a rule. The guest chose those: review them. */
  suggestNetworkPolicy({ signal }: Abortable = {}): Promise<NetworkPolicy> {
    return this.#http.call("GET /v1/sandboxes/{sandbox_id}/network-policy/suggestion", { path: this.#path, signal });
  }

  /** Lists the gateway's decisions, oldest first. */
  async egressEvents(options: EgressEventOptions = {}): Promise<EgressEvent[]> {
    checkOptions(options, "decision", "after", "limit");
    return egressEvents(this.#http, this.id, options);
  }

  /** Ends the sandbox and removes its disk. Its checkpoints stay. */
  async delete({ signal }: Abortable = {}): Promise<void> {
    await this.#wait(this.#http.call("DELETE /v1/sandboxes/{sandbox_id}", this.#action(signal)), signal);
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.delete().catch(ignoring(NotFound));
  }

  #action(signal: AbortSignal | undefined) {
    return { path: this.#path, once: true, signal };
  }

  async #wait(request: Promise<Accepted>, signal: AbortSignal | undefined) {
    return waitFor(this.#http, await request, signal);
  }

  async #update(body: Schemas["UpdateSandbox"], signal: AbortSignal | undefined): Promise<void> {
    await this.#wait(this.#http.call("PATCH /v1/sandboxes/{sandbox_id}", { ...this.#action(signal), body }), signal);
  }
}
