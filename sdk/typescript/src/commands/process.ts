/** A command in a sandbox. */

import { Conflict, ignoring, NotFound, SpaceError, Unauthorized } from "../errors.js";
import { type Abortable, checkOptions } from "../options.js";
import { decode } from "../schemas.js";
import { bytesOf } from "../text.js";
import type { Http } from "../transport/http.js";
import type { Reader } from "../transport/reader.js";
import { abortable, onAbort } from "../waiting.js";
import { Attachment, type ProcessPath } from "./attachment.js";
import { Backlog } from "./backlog.js";
import { type CommandInfo, type OutputSoFar, outputSoFar } from "./history.js";
import { Input } from "./input.js";
import { type Exit, type Output, Result } from "./result.js";
import { numberOf, type Signal } from "./signals.js";

/**
 * Iterate over it to get its output as it comes. After a broken connection, or a `break`, the output
 * goes on where it was. `await using` kills the command if it is still running.
 */
export class Process implements AsyncIterable<Output>, AsyncDisposable {
  readonly id: string;
  readonly #http: Http;
  readonly #path: ProcessPath;
  readonly #attachment: Attachment;
  readonly #backlog = new Backlog();
  readonly #input: Input;
  // A socket of its own, so that a resize does not wait behind input that the command is not reading.
  readonly #resizes: Input;
  #receiving: Promise<void> | undefined;
  #loops = 0;
  #waits = 0;
  #detaches = 0;
  #exit: Exit | undefined;
  #result: Result | undefined;
  #lifetime: AbortSignal | undefined;
  #forgetLifetime = () => {};

  /** @internal `body` is the rest of the response that started it. */
  constructor(http: Http, path: ProcessPath, body?: Reader) {
    this.id = path.process_id;
    this.#http = http;
    this.#path = path;
    this.#attachment = new Attachment(http, path, body);
    this.#input = new Input(http, path);
    this.#resizes = new Input(http, path);
  }

  /** @internal An abort then kills the command, and rejects whatever reads it. */
  endWith(signal: AbortSignal | undefined): void {
    this.#lifetime = signal;
    this.#forgetLifetime = onAbort(signal, () => {
      this.#hangUp();
      this.kill().catch(ignoring(SpaceError));
    });
  }

  async *[Symbol.asyncIterator](): AsyncGenerator<Output, void> {
    const detaches = this.#detaches;
    this.#loops++;
    try {
      while (this.#detaches === detaches) {
        if (!this.#exit) this.#lifetime?.throwIfAborted();
        const output = this.#backlog.take();
        if (output) yield output;
        else if (this.#exit) return yield* this.#backlog.unfinished();
        else await this.#receive();
      }
    } finally {
      this.#loops--;
      this.#hangUpIfUnread();
    }
  }

  /**
   * Waits for the exit. The result holds the output that no loop has taken.
   * After an abort the command runs on, and you can wait again with nothing lost.
   */
  async wait(options: Abortable = {}): Promise<Result> {
    checkOptions(options);
    this.#waits++;
    try {
      while (!this.#exit) {
        options.signal?.throwIfAborted();
        this.#lifetime?.throwIfAborted();
        await abortable(this.#receive(), options.signal);
      }
    } finally {
      this.#waits--;
      this.#hangUpIfUnread();
    }
    const backlog = this.#backlog;
    this.#result ??= new Result(this.#exit, backlog.isTruncated, backlog.capture("stdout"), backlog.capture("stderr"));
    if (!this.#loops) backlog.clear();
    return this.#result;
  }

  /** Returns the exit code, or null while the command runs. */
  async poll(options: Abortable = {}): Promise<number | null> {
    const { state, exitCode } = await this.info(options);
    if (state === "lost") {
      throw new NotFound("the command was lost: its sandbox was stopped or rolled back, or it crashed");
    }
    return exitCode;
  }

  /** Returns the command's entry in the sandbox's history. */
  async info({ signal }: Abortable = {}): Promise<CommandInfo> {
    return decode(
      await this.#http.call("GET /v1/sandboxes/{sandbox_id}/commands/{process_id}", { path: this.#path, signal }),
    );
  }

  /**
   * Returns the output so far, from the byte `offset` on. A negative one counts from the end.
   * It waits for nothing, and takes nothing from `wait` or from a loop.
   */
  async output(options: Abortable & { offset?: number } = {}): Promise<OutputSoFar> {
    checkOptions(options, "offset");
    return outputSoFar(this.#http, this.#path, options.offset ?? 0, options.signal);
  }

  /** Sends a signal to the command's process group. */
  async sendSignal(which: Signal, { signal }: Abortable = {}): Promise<void> {
    const call = { path: this.#path, body: { signal: numberOf(which) }, retry: false, signal };
    await this.#http.call("POST /v1/sandboxes/{sandbox_id}/processes/{process_id}:signal", call);
  }

  /** Kills the command and all its descendants. */
  async kill(options: Abortable = {}): Promise<void> {
    checkOptions(options); // `kill("SIGTERM")` must not pass for a gentle one.
    const call = { path: this.#path, signal: options.signal };
    await this.#http.call("POST /v1/sandboxes/{sandbox_id}/processes/{process_id}:kill", call);
  }

  /** Returns once the command has taken the data. As with a pipe, much input needs its output read meanwhile. */
  async write(data: string | Uint8Array): Promise<void> {
    await this.#input.write(bytesOf(data));
  }

  /** Ends the command's input. On a terminal, this is Ctrl-D. */
  closeStdin(): Promise<void> {
    return this.#input.control({ type: "close_stdin", seq: 0 });
  }

  resize(cols: number, rows: number): Promise<void> {
    return this.#resizes.control({ type: "resize", seq: 0, cols, rows });
  }

  /** Ends the loops over it and closes its connections. The command runs on, no longer at a reader's pace. */
  detach(): void {
    this.#detaches++;
    this.#hangUp();
  }

  async [Symbol.asyncDispose](): Promise<void> {
    this.detach();
    this.#forgetLifetime();
    // It may be gone, or its sandbox not running.
    if (!this.#exit) await this.kill().catch(ignoring(NotFound, Conflict));
  }

  /** Takes in one event. Loops and waits share the call, so each event arrives once. */
  #receive(): Promise<void> {
    this.#receiving ??= this.#receiveOne().finally(() => {
      this.#receiving = undefined;
    });
    return this.#receiving;
  }

  async #receiveOne(): Promise<void> {
    const event = await this.#attachment.next();
    switch (event?.type) {
      case "stdout":
      case "stderr":
        return this.#backlog.add(event.type, event.data);
      case "resync_required":
        this.#backlog.isTruncated = true;
        return;
      case "process_exited":
        this.#forgetLifetime();
        await this.#attachment.finish();
        this.#exit = event;
        this.#input.closeWhenIdle();
        return this.#resizes.closeWhenIdle();
      case "closed":
        if (event.reason !== "revoked") return;
        this.#hangUp();
        throw new Unauthorized("the command's session has been revoked");
    }
  }

  /** Or the command would wait for a reader that has left. */
  #hangUpIfUnread(): void {
    if (!this.#loops && !this.#waits) this.#attachment.hangUp();
  }

  #hangUp(): void {
    this.#attachment.hangUp();
    this.#input.close();
    this.#resizes.close();
  }
}
