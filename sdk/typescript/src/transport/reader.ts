/** Reads a response's body in the pieces that a format needs, however the network has cut it. */

import { concat } from "../text.js";

export interface Source {
  /** Returns the next part, or undefined at the end. */
  read(): Promise<Uint8Array | undefined>;
  close(): void;
}

export class Reader {
  readonly #source: Source;
  #rest: Uint8Array = new Uint8Array();

  constructor(source: Source) {
    this.#source = source;
  }

  /** Returns what has arrived, up to `limit` bytes, or undefined at the end. */
  async some(limit = Number.POSITIVE_INFINITY): Promise<Uint8Array | undefined> {
    return (await this.#fill()) ? this.#cut(limit) : undefined;
  }

  /** Returns undefined if the body ends first. */
  async exactly(size: number): Promise<Uint8Array | undefined> {
    const parts = [];
    for (let missing = size; missing > 0; ) {
      const part = await this.some(missing);
      if (!part) return undefined;
      parts.push(part);
      missing -= part.length;
    }
    return concat(parts);
  }

  /** Returns a line without its ending, or undefined if the body ends first. */
  async line(): Promise<string | undefined> {
    const parts = [];
    while (await this.#fill()) {
      const end = this.#rest.indexOf(10) + 1;
      parts.push(this.#cut(end || this.#rest.length));
      if (end) return new TextDecoder().decode(concat(parts)).replace(/\r?\n$/, "");
    }
    return undefined;
  }

  async text(limit = Number.POSITIVE_INFINITY): Promise<string> {
    const parts = [];
    for (let room = limit; room > 0 && (await this.#fill()); ) {
      const part = this.#cut(room);
      parts.push(part);
      room -= part.length;
    }
    return new TextDecoder().decode(concat(parts));
  }

  close(): void {
    this.#source.close();
  }

  async #fill(): Promise<boolean> {
    while (!this.#rest.length) {
      const part = await this.#source.read();
      if (!part) return false;
      this.#rest = part;
    }
    return true;
  }

  #cut(size: number): Uint8Array {
    const part = this.#rest.subarray(0, size);
    this.#rest = this.#rest.subarray(part.length);
    return part;
  }
}
