/** The two formats of the server's event streams. Neither returns part of an event. */

import type { Schemas } from "../schemas.js";
import type { Reader } from "./reader.js";

export const FRAMES = "application/vnd.space.frames";
export const SERVER_SENT_EVENTS = "text/event-stream";

const HEADER_BYTES = 13;

export type Stream = "stdout" | "stderr";
export type Frame = Exclude<Schemas["CommandStreamFrame"], { type: Stream }> | { type: Stream; data: Uint8Array };

export interface Identified<T> {
  event: T;
  /** For `Last-Event-ID`. */
  id: string | undefined;
}

/** Returns a session's next event, or undefined at the end of the response. */
export async function nextFrame(body: Reader): Promise<Identified<Frame> | undefined> {
  for (;;) {
    const bytes = await body.exactly(HEADER_BYTES);
    if (!bytes) return undefined;
    const header = new DataView(bytes.buffer, bytes.byteOffset);
    const data = await body.exactly(header.getUint32(9));
    if (!data) return undefined;
    const kind = header.getUint8(0);
    const id = header.getBigUint64(1) ? String(header.getBigUint64(1)) : undefined;
    if (kind === 0) return { event: JSON.parse(new TextDecoder().decode(data)), id };
    if (kind <= 2) return { event: { type: kind === 1 ? "stdout" : "stderr", data }, id };
    // Any other is a keep-alive, or of a kind that a later server knows.
  }
}

/** Yields the server-sent events of one response, and closes it. */
export async function* serverSentEvents<T>(body: Reader): AsyncGenerator<Identified<T>, void> {
  try {
    let fields: Partial<Record<string, string>> = {};
    for (let line = await body.line(); line !== undefined; line = await body.line()) {
      const [, name, value] = /^(id|data): (.*)/s.exec(line) ?? [];
      if (name) fields[name] = value;
      if (line) continue;
      if (fields.data) yield { event: JSON.parse(fields.data), id: fields.id };
      fields = {};
    }
  } finally {
    body.close();
  }
}
