/** Persistent shells. */

import { Conflict, ignoring, NotFound } from "../errors.js";
import { type Abortable, checkOptions } from "../options.js";
import { type Decoded, decode, type Schemas } from "../schemas.js";
import type { Http } from "../transport/http.js";
import { orUndo } from "../waiting.js";
import type { Process } from "./process.js";
import type { Result } from "./result.js";
import { Commands, type RunOptions, type StartOptions } from "./start.js";

export type ShellInfo = Decoded<Schemas["Shell"]>;
export type ShellRunOptions = Pick<RunOptions, "input" | "timeoutMs" | "signal">;
export type ShellStartOptions = Pick<StartOptions, "stdin" | "timeoutMs" | "signal">;

export interface ShellOptions extends Abortable {
  /** Unique among the sandbox's open shells. By default, a new one. */
  name?: string;
  cwd?: string;
  env?: Readonly<Record<string, string>>;
  user?: string;
}

/** A shell that keeps its directory, variables and functions between commands. `await using` closes it. */
export class Shell implements AsyncDisposable {
  readonly name: string;
  readonly #http: Http;
  readonly #path: { sandbox_id: string; name: string };
  readonly #commands: Commands;

  /** @internal */
  constructor(http: Http, sandboxId: string, name: string) {
    // Without one, its commands would run outside any shell.
    if (typeof name !== "string") throw new TypeError("a shell's name must be a string");
    this.name = name;
    this.#http = http;
    this.#path = { sandbox_id: sandboxId, name };
    this.#commands = new Commands(http, sandboxId, name);
  }

  /** Runs a command after the shell's earlier ones. A timeout or an abort ends the command, and leaves the shell. */
  async run(command: string, options: ShellRunOptions = {}): Promise<Result> {
    checkOptions(options, "input", "timeoutMs");
    return this.#commands.run(command, options);
  }

  /** Returns a command that waits for its reader, so that no output is lost. */
  async stream(command: string, options: ShellStartOptions = {}): Promise<Process> {
    checkOptions(options, "stdin", "timeoutMs");
    return this.#commands.stream(command, options);
  }

  /** Returns a command without waiting for its end. The shell's later commands do wait for that. */
  async spawn(command: string, options: ShellStartOptions = {}): Promise<Process> {
    checkOptions(options, "stdin", "timeoutMs");
    return this.#commands.spawn(command, options);
  }

  async info({ signal }: Abortable = {}): Promise<ShellInfo> {
    return decode(await this.#http.call("GET /v1/sandboxes/{sandbox_id}/shells/{name}", { path: this.#path, signal }));
  }

  /** Kills its unfinished commands, and ends it. Its background jobs keep running. */
  async close({ signal }: Abortable = {}): Promise<void> {
    await this.#http.delete("DELETE /v1/sandboxes/{sandbox_id}/shells/{name}", { path: this.#path, signal });
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.close().catch(ignoring(NotFound, Conflict)); // It is gone, or its sandbox is not running.
  }
}

export async function openShell(http: Http, sandboxId: string, options: ShellOptions): Promise<Shell> {
  checkOptions(options, "name", "cwd", "env", "user");
  const { signal, ...body } = options;
  const call = { path: { sandbox_id: sandboxId }, body, once: true, settles: true, signal };
  const request = http
    .call("POST /v1/sandboxes/{sandbox_id}/shells", call)
    .then(({ name }) => new Shell(http, sandboxId, name));
  return orUndo(request, signal, { finish: (shell) => shell, undo: (shell) => shell.close() });
}
