/** Starts commands. */

import { FailedPrecondition, ServiceUnavailable, SpaceError } from "../errors.js";
import { type Abortable, argvOf, type Command, duration } from "../options.js";
import { bytesOf } from "../text.js";
import { FRAMES, nextFrame } from "../transport/events.js";
import type { Http } from "../transport/http.js";
import { orUndo } from "../waiting.js";
import { Process } from "./process.js";
import type { Result } from "./result.js";

export interface CommandOptions extends Abortable {
  /** Aborting it kills the command, at any time before its end. */
  signal?: AbortSignal;
  cwd?: string;
  env?: Readonly<Record<string, string>>;
  user?: string;
  /** When it is up, the command and all its children are killed, and the `status` is `timed_out`. */
  timeoutMs?: number;
  /** Runs it on a terminal, of 80 by 24 for `true`. All its output is then `stdout`. */
  pty?: boolean | { cols: number; rows: number };
}

export interface RunOptions extends CommandOptions {
  /** Its whole input, which is otherwise empty. */
  input?: string | Uint8Array;
}

export interface StartOptions extends CommandOptions {
  /** Whether it reads what `write` sends. Otherwise its input is empty. */
  stdin?: boolean;
}

export const COMMAND_OPTIONS = ["cwd", "env", "user", "timeoutMs", "pty"] as const;

/** Runs commands in a sandbox, or in one of its shells. */
export class Commands {
  readonly #http: Http;
  readonly #sandboxId: string;
  readonly #shell: string | undefined;

  constructor(http: Http, sandboxId: string, shell?: string) {
    this.#http = http;
    this.#sandboxId = sandboxId;
    this.#shell = shell;
  }

  run(command: Command, { input, ...options }: RunOptions): Promise<Result> {
    const data = input === undefined ? undefined : bytesOf(input);
    return this.#start(command, { ...options, stdin: data !== undefined }, async (process) => {
      const waiting = process.wait({ signal: options.signal });
      const result = await (data ? Promise.race([waiting, feed(process, data).then(() => waiting)]) : waiting);
      process.detach(); // From input that it has not read.
      return result;
    });
  }

  stream(command: Command, options: StartOptions): Promise<Process> {
    return this.#start(command, options, (process) => {
      process.endWith(options.signal);
      return process;
    });
  }

  async spawn(command: Command, options: StartOptions): Promise<Process> {
    const process = await this.stream(command, options);
    process.detach();
    return process;
  }

  /** If `use` fails, the caller has no handle on the command, so it is killed. */
  #start<T>(command: Command, options: StartOptions, use: (process: Process) => T | Promise<T>): Promise<T> {
    const { cwd, env, user, stdin, pty, signal } = options;
    const path = { sandbox_id: this.#sandboxId };
    const body = {
      command: argvOf(command),
      shell: this.#shell,
      cwd,
      env,
      user,
      stdin,
      timeout: duration(options.timeoutMs, "timeoutMs"),
      pty: pty === true ? { cols: 80, rows: 24 } : pty || undefined,
    };
    const request = this.#http.open(
      "POST /v1/sandboxes/{sandbox_id}/commands",
      { path, body, headers: { Accept: FRAMES }, once: true, settles: true, signal },
      async (reply) => {
        // Such a server has made a session, and started nothing.
        if (reply.headers.get("content-type") !== FRAMES) {
          throw new FailedPrecondition("the server is too old for this SDK; upgrade it");
        }
        const first = (await nextFrame(reply.body))?.event;
        if (first?.type !== "command") throw new ServiceUnavailable("the server hung up before it named the command");
        return new Process(this.#http, { ...path, process_id: first.command.process_id }, reply.body);
      },
    );
    return orUndo(request, signal, { finish: use, undo: (process) => process[Symbol.asyncDispose]() });
  }
}

async function feed(process: Process, data: Uint8Array): Promise<void> {
  try {
    await process.write(data);
    await process.closeStdin();
  } catch (error) {
    // A command may end without reading it all. Any other would wait for the rest for ever.
    if (!(error instanceof SpaceError) || (await process.poll()) === null) throw error;
  }
}
