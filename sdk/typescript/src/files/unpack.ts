/**
 * Writes an archive from a guest that may be hostile to the user's machine.
 *
 * It stays within the destination because, for every member, the filesystem is asked afresh whether each
 * directory above it is a real one, and nothing that exists is ever opened: it is renamed over. No decision
 * rests on two names being different, so that holds where case is ignored too. It does assume that no other
 * process rearranges the destination meanwhile.
 */

import { randomUUID } from "node:crypto";
import type { Stats } from "node:fs";
import * as fs from "node:fs/promises";
import { sep } from "node:path";
import { errnoOf, GuestError, HostError } from "../errors.js";
import { printable } from "../text.js";
import { localMode, ON_WINDOWS } from "./modes.js";
import { bytesOfName, type Member, type TarReader, textOfName } from "./tar.js";

const MAX_PATH_BYTES = 4096;
const MAX_DEPTH = 256;
const MAX_ENTRIES = 1_000_000;
const MAX_NAMES_BYTES = 256 << 20; // Names are remembered until the end.

// Separators, drives and streams; endings that Windows drops; devices.
const INVALID_ON_WINDOWS = /[\p{Cc}\\:<>"|?*]|[. ]$|^(con|conin\$|conout\$|prn|aux|nul|(com|lpt)[0-9¹²³]) *(\.|$)/iu;

/** Gets a relative path, with `/` between its names. Refusing a directory refuses all that is in it. */
export type Filter = (path: string) => boolean;

interface Rules {
  maxBytes: number;
  outsideLinks: boolean;
  filter: Filter | undefined;
}

/** After a failure, the members that were complete stay, and no temporary file does. */
export async function unpack(
  archive: TarReader,
  destination: string,
  { maxBytes, outsideLinks, filter }: Rules,
): Promise<void> {
  const isNew = (await fs.mkdir(destination, { recursive: true })) !== undefined;
  const tree = new Tree(await fs.realpath(destination, "latin1"), isNew);
  let totalBytes = 0;
  for (let member = await archive.next(); member; member = await archive.next()) {
    const parts = partsOf(member.name);
    tree.count(member.name);
    totalBytes += member.size;
    if (totalBytes > maxBytes) throw tooLarge(maxBytes);
    if (!outsideLinks && member.type === "symlink" && !staysInside(member.target, parts.length - 1)) continue;
    const isWanted = !filter || parts.every((_, at) => filter(textOfName(parts.slice(0, at + 1).join("/"))));
    if (isWanted) await tree.add(parts, member, archive.content());
  }
  await tree.finish();
}

export function tooLarge(maxBytes: number): GuestError {
  return new GuestError(`the download has more than ${maxBytes} bytes; if that is expected, raise maxBytes`);
}

/** Has `make` create something beside `path`, and renames it there. A link at `path` is replaced, not followed. */
export async function replace(path: Buffer, make: (temporary: Buffer) => Promise<void>): Promise<void> {
  const directory = path.subarray(0, path.lastIndexOf(sep) + 1);
  const temporary = Buffer.concat([directory, Buffer.from(`.space-${randomUUID()}`)]);
  try {
    await make(temporary);
    await fs.rename(temporary, path);
  } finally {
    await fs.rm(temporary, { force: true }); // Renaming does nothing if both are links to one file.
  }
}

/** Returns the names on a path that stays within the destination. The destination itself has none. */
function partsOf(name: string): string[] {
  const parts = checked(name)
    .split("/")
    .filter((part) => part && part !== ".");
  if (name.startsWith("/") || parts.includes("..")) throw refused(name, "is outside the destination");
  if (parts.length > MAX_DEPTH) throw new GuestError(`the archive is more than ${MAX_DEPTH} directories deep`);
  if (parts.some(isInvalidHere)) throw refused(name, "cannot be a name on Windows");
  return parts;
}

/** A `..` counts only at the start. A later one could follow another link, and so lead anywhere. */
function staysInside(target: string, depth: number): boolean {
  const parts = target.split("/").filter((part) => part && part !== ".");
  const up = parts.lastIndexOf("..") + 1;
  if (target.startsWith("/") || up > depth || parts.slice(0, up).some((part) => part !== "..")) return false;
  return !parts.slice(up).some(isInvalidHere);
}

function isInvalidHere(name: string): boolean {
  return ON_WINDOWS && INVALID_ON_WINDOWS.test(textOfName(name));
}

function checked(name: string): string {
  if (!name || name.includes("\0")) throw new GuestError("the archive has a name that is empty or holds a NUL");
  if (name.length > MAX_PATH_BYTES) throw new GuestError(`the archive has a name of more than ${MAX_PATH_BYTES} bytes`);
  return name;
}

function refused(name: string, why: string): GuestError {
  return new GuestError(`${printable(textOfName(name))} ${why}`);
}

export function statusOf(path: string | Buffer, how = fs.lstat): Promise<Stats | undefined> {
  return how(path).catch(undefinedIfMissing);
}

function undefinedIfMissing(error: unknown): undefined {
  if (errnoOf(error) !== "ENOENT") throw error;
}

/** Everything that is done to the destination. */
class Tree {
  readonly #top: string;
  readonly #isNew: boolean;
  readonly #files = new Set<string>();
  readonly #installedNames = new Set<string>();
  readonly #installedInodes = new Set<string>();
  readonly #directories = new Map<string, { mode: number; mtime: Date }>();
  #entries = 0;
  #namesBytes = 0;

  constructor(top: string, isNew: boolean) {
    this.#top = top;
    this.#isNew = isNew;
  }

  count(name: string): void {
    this.#namesBytes += name.length;
    if (++this.#entries > MAX_ENTRIES) throw new GuestError(`the archive has more than ${MAX_ENTRIES} entries`);
    if (this.#namesBytes > MAX_NAMES_BYTES) {
      throw new GuestError(`the archive's names have more than ${MAX_NAMES_BYTES} bytes in all`);
    }
  }

  async add(parts: string[], member: Member, content: AsyncIterable<Uint8Array>): Promise<void> {
    const { type, name } = member;
    const mode = localMode(member.mode);
    const mtime = new Date(member.mtimeS * 1000);
    if (type === "special") return;
    if (type === "directory") {
      if (parts.length) await makeDirectory(await this.#placeOfNew(parts));
      if (parts.length || this.#isNew) this.#directories.set(parts.join("/"), { mode, mtime });
      return;
    }
    if (!parts.length) throw new GuestError("the archive would replace the destination with what is not a directory");
    const path = await this.#placeOfNew(parts);
    await replace(path, async (temporary) => {
      if (type === "file") {
        await fs.writeFile(temporary, content, { flag: "wx", mode: 0o600 }); // Private until it is whole.
        await fs.utimes(temporary, mtime, mtime);
        await fs.chmod(temporary, mode);
      } else if (type === "hardLink") {
        await fs.link(await this.#originalOf(member), temporary);
      } else {
        // Merely making such a link has Windows log in to that host.
        if (ON_WINDOWS && /^[\\/][\\/?]/.test(member.target))
          throw refused(name, "is a link to another machine or a device");
        await fs.symlink(bytesOfName(checked(member.target)), temporary, "file");
        await fs.lutimes(temporary, mtime, mtime);
      }
      if (!(await statusOf(path))?.isDirectory()) return;
      if ((await fs.readdir(path)).length) throw refused(name, "would replace a directory that is not empty");
      await fs.rmdir(path);
    });
    if (type !== "symlink") this.#files.add(parts.join("/"));
    this.#installedNames.add(parts.join("/"));
    const inode = await inodeOf(path);
    if (inode) this.#installedInodes.add(inode);
  }

  async finish(): Promise<void> {
    // The longest names first, since a directory's mode may shut us out of what is below it.
    for (const [name, { mode, mtime }] of [...this.#directories].sort(([a], [b]) => b.length - a.length)) {
      const path = await this.#place(name ? name.split("/") : []);
      if (!(await statusOf(path))?.isDirectory()) continue;
      await fs.utimes(path, mtime, mtime);
      await fs.chmod(path, mode);
    }
  }

  async #originalOf({ name, target }: Member): Promise<Buffer> {
    const parts = partsOf(target);
    // Whatever has that name now is this archive's work, but it may no longer be a file.
    const original = this.#files.has(parts.join("/")) && (await this.#place(parts));
    if (original && (await fs.lstat(original)).isFile()) return original;
    throw refused(name, "is a hard link to what is not a file of this download");
  }

  /** As `#place`. Where case is ignored, as on macOS, `A` must not replace the `a` of the same download. */
  async #placeOfNew(parts: string[]): Promise<Buffer> {
    const [path, name] = [await this.#place(parts), parts.join("/")];
    const inode = await inodeOf(path);
    if (!inode || !this.#installedInodes.has(inode) || this.#installedNames.has(name)) return path;
    throw new HostError(
      `${printable(textOfName(name))} would replace another file of this download, ` +
        "since this filesystem takes their names for the same; leave one of them out with filter",
    );
  }

  /** Returns the path for a name, after ensuring that all its parents are real directories. */
  async #place(parts: string[]): Promise<Buffer> {
    let path = this.#top;
    for (const parent of parts.slice(0, -1)) {
      path += sep + parent;
      const status = await statusOf(bytesOfName(path));
      if (status && !status.isDirectory()) throw refused(parts.join("/"), "would be written through a link or a file");
      if (status) continue;
      this.count(parent);
      await fs.mkdir(bytesOfName(path));
    }
    return bytesOfName([path, ...parts.slice(-1)].join(sep));
  }
}

/** Identifies a file or a link, unless its filesystem has no such numbers. Windows's do not fit in a `number`. */
async function inodeOf(path: Buffer): Promise<string | undefined> {
  const status = await fs.lstat(path, { bigint: true }).catch(undefinedIfMissing);
  return status?.ino && !status.isDirectory() ? `${status.dev}:${status.ino}` : undefined;
}

async function makeDirectory(path: Buffer): Promise<void> {
  const status = await statusOf(path);
  if (status?.isDirectory()) return fs.chmod(path, (status.mode & 0o7777) | 0o700); // An earlier copy may be read-only.
  if (status) await fs.unlink(path);
  await fs.mkdir(path, 0o700);
}
