/** Moves one file's bytes. */

import { Conflict, InvalidRequest, ServiceUnavailable } from "../errors.js";
import type { Abortable } from "../options.js";
import { bytesOf } from "../text.js";
import type { Http, Sending } from "../transport/http.js";

// In a row: any progress starts the count again.
const MAX_RESUMES = 5;

/** A `ReadableStream`, a Node.js stream and an async generator are all async iterables. */
export type Data = string | Uint8Array | ArrayBuffer | Blob | AsyncIterable<Uint8Array | string>;

export interface ReadOptions extends Abortable {
  offset?: number;
  length?: number;
}

/** A file, and the user who acts on it. */
export interface Place {
  path: { sandbox_id: string };
  query: { path: string; user: string | undefined };
}

/** Yields a file of any size. It goes on after a broken connection, unless the file has changed. */
export async function* readParts(http: Http, place: Place, options: ReadOptions): AsyncGenerator<Uint8Array, void> {
  let { offset = 0 } = options;
  const { length, signal } = options;
  if (![offset, length ?? 0].every((number) => Number.isSafeInteger(number) && number >= 0)) {
    throw new InvalidRequest("offset and length must be whole numbers, and not negative");
  }
  const end = length === undefined ? Number.POSITIVE_INFINITY : offset + length;
  let version: string | null | undefined;
  for (let resumes = 0; offset < end; ) {
    const headers: Record<string, string> =
      offset || length ? { Range: `bytes=${offset}-${length ? end - 1 : ""}` } : {};
    const reply = await http
      .open("GET /v1/sandboxes/{sandbox_id}/files", { ...place, headers, signal }, (reply) => reply)
      .catch((error) => {
        if (!(error instanceof InvalidRequest && error.details.size)) throw error;
        // It begins past the end, which after a break is right only if all of it had come.
        if (version !== undefined && Number(error.details.size) !== offset) throw changed();
      });
    if (!reply) return;
    try {
      version ??= reply.headers.get("etag");
      if (version !== reply.headers.get("etag")) throw changed();
      for (let part = await reply.body.some(); part; part = await reply.body.some()) {
        offset += part.length;
        resumes = 0;
        yield part;
      }
      return;
    } catch (error) {
      if (!(error instanceof ServiceUnavailable) || ++resumes > MAX_RESUMES) throw error;
    } finally {
      reply.body.close();
    }
  }
}

function changed(): Conflict {
  return new Conflict("the file changed while it was being read");
}

export function contentOf(data: Data): Pick<Sending, "content" | "isSingleUse"> {
  if (data instanceof Blob) return { content: () => partsOf(data.stream()) };
  if (typeof data === "object" && data !== null && Symbol.asyncIterator in data) {
    return { content: () => partsOf(data), isSingleUse: true };
  }
  const bytes = data instanceof ArrayBuffer ? new Uint8Array(data) : bytesOf(data);
  return { content: () => bytes };
}

/** Copies each part, since a source may fill the same buffer again while the last is being sent. */
async function* partsOf(source: AsyncIterable<Uint8Array | string>): AsyncGenerator<Uint8Array, void> {
  let held = ""; // The first half of a surrogate pair.
  for await (const part of source) {
    if (typeof part === "string") {
      const text = held + part;
      held = /[\ud800-\udbff]/.test(text.slice(-1)) ? text.slice(-1) : "";
      yield bytesOf(text.slice(0, text.length - held.length));
    } else {
      yield new Uint8Array(bytesOf(part));
    }
  }
  yield bytesOf(held);
}
