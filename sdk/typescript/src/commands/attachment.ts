/** Follows a command's events across broken connections. */

import { Conflict, errorFrom, ignoring, NotFound, ServiceUnavailable } from "../errors.js";
import type { Schemas } from "../schemas.js";
import { FRAMES, type Frame, nextFrame } from "../transport/events.js";
import type { Http } from "../transport/http.js";
import type { Reader } from "../transport/reader.js";
import { Outage, sleep } from "../waiting.js";

const DORMANT: unknown[] = ["pausing", "paused", "suspending", "suspended"];
const POLL_MS = 1000;

export interface ProcessPath {
  sandbox_id: string;
  process_id: string;
}

export async function newAttach(http: Http, path: ProcessPath, signal?: AbortSignal): Promise<Schemas["Attach"]> {
  return (await http.call("POST /v1/sandboxes/{sandbox_id}/processes/{process_id}:attach", { path, signal })).attach;
}

/** It takes one call of `next` at a time. */
export class Attachment {
  readonly #http: Http;
  readonly #path: ProcessPath;
  #body: Reader | undefined;
  #lastId: string | undefined;
  #reading = new AbortController();

  /** `body` is the response that started the command, if that is still open. */
  constructor(http: Http, path: ProcessPath, body?: Reader) {
    this.#http = http;
    this.#path = path;
    this.#body = body;
  }

  /** Returns the event after the last that it returned, or undefined if `hangUp` came first. */
  async next(): Promise<Frame | undefined> {
    const { signal } = this.#reading;
    try {
      return await this.#next(signal);
    } catch (error) {
      this.#disconnect();
      if (signal.aborted) return undefined;
      throw error;
    }
  }

  /** A later `next` attaches again. */
  hangUp(): void {
    this.#reading.abort();
    this.#reading = new AbortController();
    this.#disconnect();
  }

  /** After the exit. A response that is read to its end leaves its connection fit for the next request. */
  async finish(): Promise<void> {
    const body = this.#body;
    await body?.text().catch(() => {});
    this.#disconnect();
  }

  async #next(signal: AbortSignal): Promise<Frame> {
    const outage = new Outage();
    for (let hasBroken = false; ; hasBroken = true) {
      try {
        this.#body ??= await this.#attach(signal);
        const frame = await nextFrame(this.#body);
        if (!frame) throw new ServiceUnavailable("the server ended the stream early");
        if (frame.event.type === "error") throw errorFrom(frame.event);
        this.#lastId = frame.id ?? this.#lastId;
        return frame.event;
      } catch (error) {
        this.#disconnect();
        if (hasBroken && error instanceof Conflict && DORMANT.includes(error.details.state)) {
          await this.#waitAwake(signal).catch(ignoring(NotFound, ServiceUnavailable));
          outage.end();
        } else {
          await outage.endure(error, signal);
        }
      }
    }
  }

  async #attach(signal: AbortSignal): Promise<Reader> {
    const headers = { Accept: FRAMES, ...(this.#lastId && { "Last-Event-ID": this.#lastId }) };
    return (await this.#http.events(await newAttach(this.#http, this.#path, signal), { headers, signal })).body;
  }

  /** Waits for a wake, as an unbroken stream would. It polls, since each attach counts as activity. */
  async #waitAwake(signal: AbortSignal): Promise<void> {
    const call = { path: { sandbox_id: this.#path.sandbox_id }, signal };
    do await sleep(POLL_MS, signal);
    while (DORMANT.includes((await this.#http.call("GET /v1/sandboxes/{sandbox_id}", call)).state));
  }

  #disconnect(): void {
    this.#body?.close();
    this.#body = undefined;
  }
}
