/** Packs a directory of the user's machine as a tar stream. */

import { type BigIntStats, constants } from "node:fs";
import { lstat, open, readdir, readlink, realpath, stat } from "node:fs/promises";
import { sep } from "node:path";
import { errnoOf, InvalidRequest } from "../errors.js";
import { printable } from "../text.js";
import { guestMode } from "./modes.js";
import { BLOCK, bytesOfName, headerOf, paddingAfter, textOfName } from "./tar.js";

const PIECE_BYTES = 1 << 20;

/** `search` keeps a directory only if something in it is kept. */
export type Choice = "keep" | "skip" | "search";
/** Gets a relative path, with `/` between its names. */
export type Chooser = (path: string, isDirectory: boolean) => Choice;

interface Entry {
  name: string;
  path: Buffer;
  status: BigIntStats;
}

/** Packs a directory as "." and its contents. Links are not followed, and pipes, sockets and devices are left out. */
export async function* pack(directory: string, choose: Chooser = () => "keep"): AsyncGenerator<Uint8Array, void> {
  const firstNames = new Map<string, string>();
  try {
    const path = await realpath(directory, "buffer");
    yield* blocksOf({ name: ".", path, status: await stat(path, { bigint: true }) }, firstNames);
    for await (const entry of walk(path, "", choose)) yield* blocksOf(entry, firstNames);
  } catch (error) {
    throw unreadable(directory, error);
  }
  yield new Uint8Array(2 * BLOCK);
}

/** Yields a local file's bytes. It may be a pipe. */
export async function* partsOfFile(path: string): AsyncGenerator<Uint8Array, void> {
  try {
    yield* (await open(path)).createReadStream({ highWaterMark: PIECE_BYTES });
  } catch (error) {
    throw unreadable(path, error);
  }
}

/** Turns a system call's error into the caller's, and leaves any other as it is. */
export function unreadable(path: string, error: unknown): unknown {
  const reason = errnoOf(error);
  if (!reason) return error;
  return new InvalidRequest(`cannot read ${printable(String(Object(error).path ?? path))}: ${reason}`, { reason });
}

async function* walk(directory: Buffer, prefix: string, choose: Chooser): AsyncGenerator<Entry, void> {
  for (const last of (await readdir(directory, "latin1")).sort()) {
    const path = Buffer.concat([directory, bytesOfName(sep + last)]);
    const entry = { name: prefix + last, path, status: await lstat(path, { bigint: true }) };
    const isDirectory = entry.status.isDirectory();
    if (!isDirectory && !entry.status.isFile() && !entry.status.isSymbolicLink()) continue;
    const choice = choose(textOfName(entry.name), isDirectory);
    let isKept = choice === "keep";
    if (isKept) yield entry;
    if (!isDirectory || choice === "skip") continue;
    for await (const inner of walk(path, `${entry.name}/`, choose)) {
      if (!isKept) yield entry;
      isKept = true;
      yield inner;
    }
  }
}

async function* blocksOf(
  { name, path, status }: Entry,
  firstNames: Map<string, string>,
): AsyncGenerator<Uint8Array, void> {
  const common = {
    name,
    target: "",
    mode: guestMode(Number(status.mode) & 0o7777),
    mtimeS: Number(status.mtimeMs / 1000n),
    size: 0,
  };
  const identity = `${status.dev}:${status.ino}`;
  const firstName = firstNames.get(identity);
  if (status.isDirectory()) {
    yield headerOf({ ...common, type: "directory" });
  } else if (status.isSymbolicLink()) {
    yield headerOf({ ...common, type: "symlink", target: (await readlink(path, "latin1")).replaceAll(sep, "/") });
  } else if (firstName) {
    yield headerOf({ ...common, type: "hardLink", target: firstName });
  } else {
    if (status.nlink > 1 && status.ino) firstNames.set(identity, name);
    const size = Number(status.size);
    yield headerOf({ ...common, type: "file", size });
    yield* contentOf(path, size);
    yield new Uint8Array(paddingAfter(size));
  }
}

async function* contentOf(path: Buffer, size: number): AsyncGenerator<Uint8Array, void> {
  // It may have become a link or a pipe since it was listed.
  const file = await open(path, constants.O_RDONLY | constants.O_NOFOLLOW | constants.O_NONBLOCK);
  try {
    for (let left = size; left > 0; ) {
      const { buffer, bytesRead } = await file.read({ buffer: new Uint8Array(Math.min(left, PIECE_BYTES)) });
      if (!bytesRead) throw new InvalidRequest(`${printable(path.toString())} shrank while it was read`);
      left -= bytesRead;
      yield buffer.subarray(0, bytesRead);
    }
  } finally {
    await file.close();
  }
}
