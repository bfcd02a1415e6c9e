// A command's output: the end of what it has printed, and what is on its way to a terminal.

import { get } from "../core/api.js";

const MAX_WAITING_BYTES = 2 ** 20;
const MOST_PAGES = 128;
// CAN first, which ends any escape sequence that the gap has cut.
export const GAP = "\x18\r\n\x1b[0;2m[some output was skipped]\x1b[0m\r\n";

export function bytesOf(text) {
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return bytes;
}

/** Up to the last `most` bytes, as `chunks` with a `stream` and `bytes`, and the offset of their `end`. */
export async function readTail(box, processId, most) {
  const read = (offset) => get(`${box.path}/commands/${processId}/output`, { offset, passive: true });
  const pages = [await read(-most)];
  const size = pages[0].command.output_bytes;
  while (pages.at(-1).next_offset < size && pages.at(-1).chunks.length && pages.length < MOST_PAGES)
    pages.push(await read(pages.at(-1).next_offset));
  const chunks = pages
    .flatMap((page) => page.chunks)
    .map(({ stream, data_base64: data }) => ({ stream, bytes: bytesOf(atob(data)) }));
  return { chunks, end: pages.at(-1).next_offset };
}

/** A browser cannot slow a WebSocket down, so in a flood the oldest is dropped. */
export class Output {
  #terminal;
  #waiting = [];
  #waitingBytes = 0;
  #hasGap = false;
  #isDrawing = false;

  constructor(terminal) {
    this.#terminal = terminal;
  }

  add(bytes) {
    this.#waiting.push(bytes);
    this.#waitingBytes += bytes.length;
    while (this.#waitingBytes > MAX_WAITING_BYTES) {
      this.#waitingBytes -= this.#waiting.shift().length;
      this.noteGap();
    }
    if (!this.#isDrawing) this.#draw();
  }

  noteGap() {
    this.#hasGap = true;
  }

  #draw() {
    const parts = this.#hasGap ? [GAP, ...this.#waiting] : this.#waiting;
    [this.#waiting, this.#waitingBytes, this.#hasGap] = [[], 0, false];
    this.#isDrawing = parts.length > 0;
    const next = () => this.#draw();
    parts.forEach((part, index) => this.#terminal.write(part, index === parts.length - 1 ? next : undefined));
  }
}
