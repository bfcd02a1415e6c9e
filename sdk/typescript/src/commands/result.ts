/** What a command gives back. */

import { SpaceError } from "../errors.js";
import type { Schemas } from "../schemas.js";
import { printable } from "../text.js";
import type { Stream } from "../transport/events.js";

const SHOWN_CHARS = 500;

export type Exit = Pick<Schemas["ProcessExitedFrame"], "exit_code" | "status" | "reason">;

/** A piece of a command's output. */
export interface Output {
  stream: Stream;
  data: Uint8Array;
  /** The data as UTF-8. A character that is split between pieces comes whole, with the later one. */
  text: string;
}

export interface Captured {
  bytes: Uint8Array;
  text: string;
}

export class Result {
  /** 128 plus the signal's number if one ended it; 127 if there was no such program. */
  readonly exitCode: number;
  readonly status: Exit["status"];
  /** `out_of_memory`, if that is why it was killed. */
  readonly reason: Exit["reason"];
  /** Whether any output is missing. */
  readonly truncated: boolean;
  /** As UTF-8, with U+FFFD for what is not. */
  readonly stdout: string;
  readonly stderr: string;
  readonly #bytes: Record<Stream, Uint8Array>;

  /** @internal */
  constructor(exit: Exit, truncated: boolean, stdout: Captured, stderr: Captured) {
    this.exitCode = exit.exit_code;
    this.status = exit.status;
    this.reason = exit.reason;
    this.truncated = truncated;
    this.stdout = stdout.text;
    this.stderr = stderr.text;
    this.#bytes = { stdout: stdout.bytes, stderr: stderr.bytes };
  }

  get stdoutBytes(): Uint8Array {
    return this.#bytes.stdout;
  }

  get stderrBytes(): Uint8Array {
    return this.#bytes.stderr;
  }

  /** Throws `CommandFailed` unless the exit code is 0. After a timeout, that is a `CommandTimedOut`. */
  check(): this {
    if (this.status === "timed_out") throw new CommandTimedOut(this, "the command timed out, and was killed");
    if (this.exitCode) throw new CommandFailed(this, `exit code ${this.exitCode} (${this.reason ?? this.status})`);
    return this;
  }
}

export class CommandFailed extends SpaceError {
  override readonly name: string = "CommandFailed";
  override readonly code: string = "command_failed";
  readonly result: Result;

  constructor(result: Result, summary: string) {
    const tail = printable((result.stderr || result.stdout).slice(-SHOWN_CHARS).trim(), SHOWN_CHARS);
    super(tail ? `${summary}: ${tail}` : summary);
    this.result = result;
  }
}

/** The command's own `timeoutMs` ended it. */
export class CommandTimedOut extends CommandFailed {
  override readonly name = "CommandTimedOut";
  override readonly code = "command_timed_out";
}
