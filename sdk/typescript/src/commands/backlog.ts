/** The output that has arrived, and that no loop has taken yet. */

import { concat } from "../text.js";
import type { Stream } from "../transport/events.js";
import type { Captured, Output } from "./result.js";

/** For each stream. A guest must not be able to fill the caller's memory with output. */
const MAX_RESULT_BYTES = 256 << 20;
// Small pieces are joined where they can be. Each other one is charged for its objects too.
const JOINED_BYTES = 4096;
const PIECE_BYTES = 256;
const FREE_PIECES = 100_000;
const DROPPED_AT_ONCE = 256;

interface Piece {
  stream: Stream;
  data: Uint8Array;
}

export class Backlog {
  /** Whether any output is missing. */
  isTruncated = false;
  #pieces: Piece[] = [];
  #taken = 0;
  #bytes = { stdout: 0, stderr: 0 };
  readonly #decoders = { stdout: new Decoder(), stderr: new Decoder() };

  add(stream: Stream, whole: Uint8Array): void {
    const overhead = Math.max(this.#pieces.length - this.#taken - FREE_PIECES, 0) * PIECE_BYTES;
    const data = whole.subarray(0, Math.max(MAX_RESULT_BYTES - this.#bytes[stream] - overhead, 0));
    this.isTruncated ||= data.length < whole.length;
    this.#bytes[stream] += data.length;
    if (!data.length) return;
    const last = this.#pieces.at(-1);
    if (last?.stream === stream && last.data.length + data.length <= JOINED_BYTES)
      last.data = concat([last.data, data]);
    else this.#pieces.push({ stream, data });
  }

  take(): Output | undefined {
    const piece = this.#pieces[this.#taken];
    if (!piece) return undefined;
    this.#bytes[piece.stream] -= piece.data.length;
    // Now and then, since `shift` copies a long array each time.
    if (++this.#taken >= Math.min(this.#pieces.length, DROPPED_AT_ONCE)) {
      this.#pieces.splice(0, this.#taken);
      this.#taken = 0;
    }
    return { ...piece, text: this.#decoders[piece.stream].write(piece.data) };
  }

  /** After the last piece: U+FFFD for each stream that ended within a character. */
  *unfinished(): Generator<Output> {
    for (const stream of ["stdout", "stderr"] as const) {
      const text = this.#decoders[stream].end();
      if (text) yield { stream, data: new Uint8Array(), text };
    }
  }

  /** Returns all that it holds of a stream, and keeps it. */
  capture(stream: Stream): Captured {
    const pieces = this.#pieces.slice(this.#taken).filter((piece) => piece.stream === stream);
    const bytes = concat(pieces.map((piece) => piece.data));
    return { bytes, text: this.#decoders[stream].peek(bytes) };
  }

  clear(): void {
    for (const decoder of Object.values(this.#decoders)) decoder.end();
    this.#pieces = [];
    this.#taken = 0;
    this.#bytes = { stdout: 0, stderr: 0 };
  }
}

/** Decodes UTF-8 in pieces. Unlike a streaming `TextDecoder`, it can look ahead and keep its state. */
class Decoder {
  #held: Uint8Array = new Uint8Array();

  write(data: Uint8Array): string {
    const bytes = this.#after(data);
    const end = wholeCharacters(bytes);
    this.#held = bytes.slice(end);
    return textOf(bytes.subarray(0, end));
  }

  /** Returns the text that `write` and then `end` would. */
  peek(data: Uint8Array): string {
    return textOf(this.#after(data));
  }

  end(): string {
    const text = textOf(this.#held);
    this.#held = new Uint8Array();
    return text;
  }

  #after(data: Uint8Array): Uint8Array {
    return this.#held.length ? concat([this.#held, data]) : data;
  }
}

const UTF8 = new TextDecoder("utf-8", { ignoreBOM: true });

function textOf(bytes: Uint8Array): string {
  return UTF8.decode(bytes);
}

/** Returns the length without a last character that lacks some of its bytes. */
function wholeCharacters(bytes: Uint8Array): number {
  for (let count = 1; count <= 3; count++) {
    const byte = bytes.at(-count) ?? 0;
    if (byte < 0x80) break;
    // The leading ones of a character's first byte count its bytes.
    if (byte >= 0xc0) return Math.clz32(~byte << 24) > count ? bytes.length - count : bytes.length;
  }
  return bytes.length;
}
