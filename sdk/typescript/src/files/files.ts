/** A sandbox's files. */

import { InvalidRequest, NotFound } from "../errors.js";
import { type Abortable, checkOptions, listOf } from "../options.js";
import { type Decoded, decode, type Schemas } from "../schemas.js";
import type { Subscription } from "../subscription.js";
import { concat } from "../text.js";
import type { Http } from "../transport/http.js";
import { contentOf, type Data, type Place, type ReadOptions, readParts } from "./content.js";
import { type DownloadOptions, download, type UploadOptions, upload } from "./copies.js";
import { octal } from "./modes.js";
import { type FileEvent, watch } from "./watch.js";

// A guest chooses how large a file or a directory is, and must not be able to fill the caller's memory.
const MAX_READ_MIB = 1024;
const MAX_TEXT_MIB = 500; // A little less than the longest string.
const MAX_LISTING_MIB = 512;
const ENTRY_BYTES = 500; // About what a FileInfo takes, besides its names.

export type FileInfo = Decoded<Schemas["Entry"]>;
export type EditResult = Decoded<Schemas["Edited"]>;
export type FileLines = Decoded<Schemas["Lines"]>;
export type GlobResult = Decoded<Schemas["Globbed"]>;
export type GrepResult = Decoded<Schemas["Grepped"]>;

export interface MoveOptions extends Abortable {
  /** If false, a path that exists is a `Conflict`. */
  replace?: boolean;
}

export interface WriteOptions extends MoveOptions {
  /** Such as `0o755`. By default a file keeps its mode. */
  mode?: number;
  append?: boolean;
}

export interface ListFilesOptions extends Abortable {
  /** By default 1, which is the directory's own entries. */
  depth?: number;
}

export interface EditOptions extends Abortable {
  replaceAll?: boolean;
  /** A codec of Python's, such as `latin-1`, for a file that has no byte order mark and is not UTF-8. */
  encoding?: string;
}

export interface LinesOptions extends Abortable, Pick<EditOptions, "encoding"> {
  /** The first line is 1. */
  startLine?: number;
  /** By default 2,000. */
  limit?: number;
  maxBytes?: number;
}

export interface SearchOptions extends Abortable {
  /** By default the working directory. */
  path?: string;
  /** Patterns as in `.gitignore`, relative to `path`. */
  exclude?: string | readonly string[];
  /** Leaves out `.git`, and what git's ignore files name. */
  gitignore?: boolean;
  /** By default 1,000. */
  limit?: number;
  /** When it is up, the search returns what it has found. By default 30 seconds. */
  timeoutMs?: number;
}

export interface GlobOptions extends SearchOptions {
  /** Lets wildcards match names that start with a dot. */
  hidden?: boolean;
  filesOnly?: boolean;
}

export interface GrepOptions extends SearchOptions {
  /** Takes the pattern as plain text. */
  literal?: boolean;
  ignoreCase?: boolean;
  /** Searches only such files. Without a slash, one matches at any depth. */
  glob?: string | readonly string[];
  /** Lines around each match. */
  context?: number;
  maxPerFile?: number;
}

const SEARCH_OPTIONS = ["path", "exclude", "gitignore", "limit", "timeoutMs"] as const;

/** A relative path starts where the sandbox's commands do, and missing parents are made. */
export class Files {
  readonly #http: Http;
  readonly #path: { sandbox_id: string };
  readonly #user: string | undefined;

  /** @internal */
  constructor(http: Http, sandboxId: string, user?: string) {
    this.#http = http;
    this.#path = { sandbox_id: sandboxId };
    this.#user = user;
  }

  /** Returns the same files, with that user's rights and home. */
  asUser(user: string): Files {
    return new Files(this.#http, this.#path.sandbox_id, user);
  }

  /** Describes a file. A link is described, not followed. */
  async stat(path: string, { signal }: Abortable = {}): Promise<FileInfo> {
    const call = this.#with({ path }, signal);
    return decode((await this.#http.call("POST /v1/sandboxes/{sandbox_id}/files:stat", call)).entry);
  }

  async exists(path: string, options: Abortable = {}): Promise<boolean> {
    try {
      await this.stat(path, options);
      return true;
    } catch (error) {
      const isOfPath = error instanceof NotFound || error instanceof InvalidRequest;
      if (isOfPath && (error.details.reason === "ENOENT" || error.details.reason === "ENOTDIR")) return false;
      throw error;
    }
  }

  /** Lists a directory by name. */
  async list(path = ".", options: ListFilesOptions = {}): Promise<FileInfo[]> {
    const entries = [];
    let size = 0;
    for await (const entry of this.entries(path, options)) {
      size += ENTRY_BYTES + entry.path.length + (entry.symlinkTarget?.length ?? 0);
      if (size > MAX_LISTING_MIB << 20)
        throw new InvalidRequest(`the listing exceeds ${MAX_LISTING_MIB} MiB; use entries`);
      entries.push(entry);
    }
    return entries;
  }

  /** Yields the same, for a directory that is too large to hold. */
  async *entries(path = ".", options: ListFilesOptions = {}): AsyncGenerator<FileInfo, void> {
    checkOptions(options, "depth");
    let cursor: string | null = null;
    do {
      const call = this.#with({ path, depth: options.depth, cursor }, options.signal);
      const page: Schemas["Listed"] = await this.#http.call("POST /v1/sandboxes/{sandbox_id}/files:list", call);
      yield* decode(page.entries);
      cursor = page.next_cursor;
    } while (cursor);
  }

  read(path: string, options: ReadOptions = {}): Promise<Uint8Array<ArrayBuffer>> {
    return whole(this.readStream(path, options), MAX_READ_MIB);
  }

  /** As UTF-8, with U+FFFD for what is not. A byte order mark is kept. */
  async readText(path: string, options: ReadOptions = {}): Promise<string> {
    const bytes = await whole(this.readStream(path, options), MAX_TEXT_MIB);
    return new TextDecoder("utf-8", { ignoreBOM: true }).decode(bytes);
  }

  /** Yields a file of any size, piece by piece. It goes on after a broken connection. */
  async *readStream(path: string, options: ReadOptions = {}): AsyncGenerator<Uint8Array, void> {
    checkOptions(options, "offset", "length");
    yield* readParts(this.#http, this.#place(path), options);
  }

  /** Replaces the file whole, or not at all. The data can be of any length. */
  async write(path: string, data: Data, options: WriteOptions = {}): Promise<FileInfo> {
    checkOptions(options, "mode", "append", "replace");
    const { mode, append, replace, signal } = options;
    const place = this.#place(path);
    const query = { ...place.query, mode: mode === undefined ? undefined : octal(mode), append, replace };
    const call = { ...place, query, ...contentOf(data), retry: !append && replace !== false, signal };
    return decode((await this.#http.call("PUT /v1/sandboxes/{sandbox_id}/files", call)).entry);
  }

  /** With `parents`, which is the default, a directory that exists is no error. */
  async mkdir(path: string, options: Abortable & { parents?: boolean } = {}): Promise<void> {
    checkOptions(options, "parents");
    const call = this.#with({ path, parents: options.parents }, options.signal);
    await this.#http.call("POST /v1/sandboxes/{sandbox_id}/files:mkdir", { ...call, once: true });
  }

  async move(path: string, newPath: string, options: MoveOptions = {}): Promise<void> {
    checkOptions(options, "replace");
    const call = this.#with({ old_path: path, new_path: newPath, replace: options.replace }, options.signal);
    await this.#http.call("POST /v1/sandboxes/{sandbox_id}/files:rename", { ...call, once: true });
  }

  async remove(path: string, options: Abortable & { recursive?: boolean } = {}): Promise<void> {
    checkOptions(options, "recursive");
    const call = this.#with({ path, recursive: options.recursive }, options.signal);
    await this.#http.call("POST /v1/sandboxes/{sandbox_id}/files:remove", { ...call, once: true });
  }

  /** Reads a range of a text file's lines. */
  async readLines(path: string, options: LinesOptions = {}): Promise<FileLines> {
    checkOptions(options, "startLine", "limit", "maxBytes", "encoding");
    const { startLine, limit, maxBytes, encoding, signal } = options;
    const call = this.#with({ path, start_line: startLine, limit, max_bytes: maxBytes, encoding }, signal);
    return decode(await this.#http.call("POST /v1/sandboxes/{sandbox_id}/files:read_lines", call));
  }

  /** Replaces exact text, atomically. No match is a `Conflict`, as are several without `replaceAll`. */
  async edit(path: string, oldText: string, newText: string, options: EditOptions = {}): Promise<EditResult> {
    checkOptions(options, "replaceAll", "encoding");
    const { replaceAll, encoding, signal } = options;
    const call = this.#with({ path, old_text: oldText, new_text: newText, replace_all: replaceAll, encoding }, signal);
    return decode(await this.#http.call("POST /v1/sandboxes/{sandbox_id}/files:edit", { ...call, once: true }));
  }

  /** Finds paths as a shell does, where `**` is any number of directories. */
  async glob(pattern: string, options: GlobOptions = {}): Promise<GlobResult> {
    checkOptions(options, ...SEARCH_OPTIONS, "hidden", "filesOnly");
    const body = { ...searchOf(options), pattern, hidden: options.hidden, files_only: options.filesOnly };
    return decode(
      await this.#http.call("POST /v1/sandboxes/{sandbox_id}/files:glob", this.#with(body, options.signal)),
    );
  }

  /** Finds the lines that match a regular expression of Python's, in a file or below a directory. */
  async grep(pattern: string, options: GrepOptions = {}): Promise<GrepResult> {
    checkOptions(options, ...SEARCH_OPTIONS, "literal", "ignoreCase", "glob", "context", "maxPerFile");
    const { literal, ignoreCase, glob, context, maxPerFile, signal } = options;
    const matching = {
      pattern,
      literal,
      ignore_case: ignoreCase,
      glob: listOf(glob),
      context,
      max_per_file: maxPerFile,
    };
    const call = this.#with({ ...searchOf(options), ...matching }, signal);
    return decode(await this.#http.call("POST /v1/sandboxes/{sandbox_id}/files:grep", call));
  }

  /** Copies a local file or directory to that very path, with its modes and links. */
  upload(source: string, destination: string, options: UploadOptions = {}): Promise<void> {
    return upload(this.#http, source, this.#place(destination), options);
  }

  /** Copies a file or directory out. Whatever the guest sends, nothing lands outside `destination`. */
  download(source: string, destination: string, options: DownloadOptions = {}): Promise<void> {
    return download(this.#http, this.#place(source), destination, options);
  }

  /** Reports every change from now on, until it is closed or its path is removed. */
  async watch(path: string, options: Abortable & { recursive?: boolean } = {}): Promise<Subscription<FileEvent>> {
    checkOptions(options, "recursive");
    const request = { path, recursive: options.recursive, user: this.#user };
    return watch(this.#http, this.#path.sandbox_id, request, options.signal);
  }

  #with<Body>(body: Body, signal: AbortSignal | undefined) {
    return { path: this.#path, body: { ...body, user: this.#user }, signal };
  }

  #place(path: string): Place {
    return { path: this.#path, query: { path, user: this.#user } };
  }
}

function searchOf({ path, exclude, gitignore, limit, timeoutMs }: SearchOptions) {
  return {
    path,
    exclude: listOf(exclude),
    gitignore,
    limit,
    timeout_s: timeoutMs === undefined ? undefined : timeoutMs / 1000,
  };
}

async function whole(source: AsyncIterable<Uint8Array>, maxMib: number): Promise<Uint8Array<ArrayBuffer>> {
  const parts = [];
  let size = 0;
  for await (const part of source) {
    size += part.length;
    if (size > maxMib << 20) throw new InvalidRequest(`the file exceeds ${maxMib} MiB; use download or readStream`);
    parts.push(part);
  }
  return concat(parts);
}
