/** A command's input, which goes by a WebSocket of its own. */

import { ServiceUnavailable } from "../errors.js";
import type { Schemas } from "../schemas.js";
import { base64Of } from "../text.js";
import type { Http } from "../transport/http.js";
import type { SessionSocket } from "../transport/socket.js";
import { abortable } from "../waiting.js";
import { newAttach, type ProcessPath } from "./attachment.js";

const FRAME_BYTES = 512 << 10;

type Frame = Schemas["ClientFrame"];

/** Calls take effect in their order, and each returns once the sandbox has taken what it sent. */
export class Input {
  readonly #http: Http;
  readonly #path: ProcessPath;
  #socket: SessionSocket | undefined;
  #last: Promise<unknown> = Promise.resolve();
  #using = new AbortController();

  constructor(http: Http, path: ProcessPath) {
    this.#http = http;
    this.#path = path;
  }

  write(data: Uint8Array): Promise<void> {
    return this.#inTurn(async (signal) => {
      for (let start = 0; start < data.length; start += FRAME_BYTES) {
        const data_base64 = base64Of(data.subarray(start, start + FRAME_BYTES));
        await this.#send({ type: "input", seq: 0, data_base64 }, "input_accepted", signal);
      }
    });
  }

  control(frame: Frame): Promise<void> {
    return this.#inTurn((signal) => this.#send(frame, "control_accepted", signal));
  }

  /** Fails the calls that are under way. A later one connects again. */
  close(): void {
    this.#fail(new ServiceUnavailable("the command was detached before it took the input"));
  }

  /** For a command that has ended. The answer to the write that ended it may still be on its way. */
  closeWhenIdle(): void {
    this.#last = this.#last.then(() => this.#socket?.close());
  }

  /** After a failure, the calls that wait behind it fail too, or the input would have a hole. */
  #inTurn(work: (signal: AbortSignal) => Promise<void>): Promise<void> {
    const { signal } = this.#using;
    const done = this.#last.then(async () => {
      signal.throwIfAborted();
      try {
        await abortable(work(signal), signal);
      } catch (error) {
        if (!signal.aborted) this.#fail(error);
        throw error;
      }
    });
    this.#last = done.catch(() => {});
    return done;
  }

  /** A frame that may have arrived is never sent again. */
  async #send(frame: Frame, answer: "input_accepted" | "control_accepted", signal: AbortSignal): Promise<void> {
    const socket = this.#socket?.isOpen ? this.#socket : await this.#connect(signal);
    socket.setIdle(false);
    await socket.send(frame);
    await socket.waitFor(answer);
    socket.setIdle(true);
  }

  async #connect(signal: AbortSignal): Promise<SessionSocket> {
    this.#socket?.close();
    const socket = await this.#http.socket(await newAttach(this.#http, this.#path, signal), "?output=false");
    if (signal.aborted) socket.close();
    else this.#socket = socket;
    await socket.waitFor("process_started");
    return socket;
  }

  #fail(error: unknown): void {
    this.#using.abort(error);
    this.#using = new AbortController();
    this.#socket?.close();
    this.#socket = undefined;
  }
}
