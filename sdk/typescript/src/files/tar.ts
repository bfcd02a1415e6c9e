/**
 * The tar format. Names are byte strings, with one character for each byte, so that those that are
 * not UTF-8 stay distinct. Libraries decode them, and would merge two such files.
 */

import { GuestError } from "../errors.js";
import { concat } from "../text.js";
import type { Reader } from "../transport/reader.js";

export const BLOCK = 512;
const MAX_HEADER_BYTES = 1 << 20;
const MAX_HEADERS_OF_A_MEMBER = 4;
const MAX_TRAILER_BYTES = 1 << 20;
const MAX_OCTAL = 8 ** 11 - 1;

const FLAGS = { file: "0", hardLink: "1", symlink: "2", directory: "5" } as const;
const TYPES: Partial<Record<string, Member["type"]>> = {
  "\0": "file",
  0: "file",
  1: "hardLink",
  2: "symlink",
  3: "special",
  4: "special",
  5: "directory",
  6: "special",
};

export interface Member {
  type: keyof typeof FLAGS | "special";
  name: string;
  /** Of a link. */
  target: string;
  mode: number;
  mtimeS: number;
  size: number;
}

export function bytesOfName(name: string): Buffer {
  return Buffer.from(name, "latin1");
}

export function textOfName(name: string): string {
  return bytesOfName(name).toString();
}

export function paddingAfter(size: number): number {
  return (BLOCK - (size % BLOCK)) % BLOCK;
}

/** Returns a member's header, after a PAX header for what does not fit in it. */
export function headerOf(member: Member & { type: keyof typeof FLAGS }): Uint8Array {
  const isPlain = (name: string) => /^[ -~]{0,100}$/.test(name);
  const fits = (number: number) => number >= 0 && number <= MAX_OCTAL;
  const records = [
    isPlain(member.name) ? "" : record("path", member.name),
    isPlain(member.target) ? "" : record("linkpath", member.target),
    fits(member.size) ? "" : record("size", member.size),
    fits(member.mtimeS) ? "" : record("mtime", member.mtimeS),
  ].join("");
  const header = block(FLAGS[member.type], member);
  if (!records) return header;
  const extension = block("x", { name: "pax", target: "", mode: 0, mtimeS: 0, size: records.length });
  return concat([extension, bytesOfName(records), new Uint8Array(paddingAfter(records.length)), header]);
}

/** "LENGTH KEY=VALUE" and a newline, where the length counts it all. */
function record(key: string, value: string | number): string {
  const rest = ` ${key}=${value}\n`;
  const guess = rest.length + String(rest.length).length;
  return `${rest.length + String(guess).length}${rest}`;
}

function block(flag: string, { name, target, mode, mtimeS, size }: Omit<Member, "type">): Buffer {
  const header = Buffer.alloc(BLOCK);
  const octal = (number: number, at: number, digits: number) =>
    header.write((number >= 0 && number <= MAX_OCTAL ? number : 0).toString(8).padStart(digits, "0"), at);
  header.write(name, 0, 100, "latin1");
  octal(mode, 100, 7);
  octal(0, 108, 7);
  octal(0, 116, 7);
  octal(size, 124, 11);
  octal(mtimeS, 136, 11);
  header.write(flag, 156);
  header.write(target, 157, 100, "latin1");
  header.write("ustar\x0000", 257);
  octal(checksumOf(header), 148, 7);
  return header;
}

function checksumOf(header: Uint8Array): number {
  return header.reduce((sum, byte, at) => sum + (at >= 148 && at < 156 ? 32 : byte), 0);
}

/** Reads a guest's archive, which may be hostile. */
export class TarReader {
  readonly #body: Reader;
  #contentLeft = 0;
  #padding = 0;

  constructor(body: Reader) {
    this.#body = body;
  }

  /** Skips what is left of the last member, and returns the next, or undefined at the archive's proper end. */
  async next(): Promise<Member | undefined> {
    for await (const _ of this.content());
    await this.#take(this.#padding);
    const overrides = new Map<string, string>();
    for (let count = 0; count < MAX_HEADERS_OF_A_MEMBER; count++) {
      const header = await this.#take(BLOCK);
      if (!header.some(Boolean)) return this.#readTrailer();
      if (numberIn(header, 148, 8) !== checksumOf(header)) throw damaged();
      const flag = header.toString("latin1", 156, 157);
      if (flag !== "x") return this.#begin(header, flag, overrides);
      const size = numberIn(header, 124, 12);
      if (size > MAX_HEADER_BYTES)
        throw new GuestError(`the archive has a header of more than ${MAX_HEADER_BYTES} bytes`);
      readRecords((await this.#take(size + paddingAfter(size))).toString("latin1", 0, size), overrides);
    }
    throw damaged();
  }

  /** Yields the bytes of the member that `next` has returned. */
  async *content(): AsyncGenerator<Uint8Array, void> {
    while (this.#contentLeft) {
      const part = await this.#body.some(this.#contentLeft);
      if (!part) throw cutShort();
      this.#contentLeft -= part.length;
      yield part;
    }
  }

  #begin(header: Buffer, flag: string, overrides: Map<string, string>): Member {
    const type = TYPES[flag];
    if (!type) throw new GuestError("the archive has a member of an unknown type");
    const [prefix, name] = [textIn(header, 345, 155), textIn(header, 0, 100)];
    const size = type === "file" ? Number(overrides.get("size") ?? numberIn(header, 124, 12)) : 0;
    const mtimeS = Number(overrides.get("mtime") ?? numberIn(header, 136, 12));
    if (!Number.isSafeInteger(size) || size < 0 || !Number.isFinite(mtimeS)) throw damaged();
    this.#contentLeft = size;
    this.#padding = paddingAfter(size);
    return {
      type,
      name: overrides.get("path") ?? (prefix ? `${prefix}/${name}` : name),
      target: overrides.get("linkpath") ?? textIn(header, 157, 100),
      mode: numberIn(header, 100, 8) & 0o777,
      mtimeS: Math.max(-(2 ** 33), Math.min(2 ** 33, mtimeS)),
      size,
    };
  }

  async #readTrailer(): Promise<undefined> {
    let size = 0;
    for (let part = await this.#body.some(); part; part = await this.#body.some()) {
      size += part.length;
      if (size > MAX_TRAILER_BYTES || part.some(Boolean)) throw new GuestError("the archive goes on after its end");
    }
    if (size < BLOCK) throw cutShort();
  }

  async #take(size: number): Promise<Buffer> {
    const bytes = await this.#body.exactly(size);
    if (!bytes) throw cutShort();
    return Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length);
  }
}

function readRecords(text: string, into: Map<string, string>): void {
  const start = /(\d{1,8}) ([^=\n]+)=/y;
  for (let at = 0; at < text.length; start.lastIndex = at) {
    const [found, length, key = ""] = start.exec(text) ?? [];
    at += Number(length);
    if (!found || at <= start.lastIndex || text[at - 1] !== "\n") throw damaged();
    if (key.startsWith("GNU.sparse.")) throw new GuestError("the archive holds a sparse member");
    into.set(key, text.slice(start.lastIndex, at - 1));
  }
}

function textIn(header: Buffer, at: number, size: number): string {
  return header.toString("latin1", at, at + size).replace(/\0.*/s, "");
}

function numberIn(header: Buffer, at: number, size: number): number {
  const digits = textIn(header, at, size).trim();
  if (/[^0-7]/.test(digits)) throw damaged();
  return Number.parseInt(digits || "0", 8);
}

function damaged(): GuestError {
  return new GuestError("the archive has a damaged header");
}

function cutShort(): GuestError {
  return new GuestError("the archive was cut short");
}
