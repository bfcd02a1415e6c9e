/** Copies files and directories between this machine and a sandbox. */

import { mkdir, stat, writeFile } from "node:fs/promises";
import { dirname, resolve } from "node:path";
import { errnoOf, HostError, InvalidRequest } from "../errors.js";
import { type Abortable, checkOptions } from "../options.js";
import { printable } from "../text.js";
import type { Http } from "../transport/http.js";
import { type Place, readParts } from "./content.js";
import { guestMode, localMode, octal } from "./modes.js";
import { type Chooser, pack, partsOfFile, unreadable } from "./pack.js";
import { TarReader } from "./tar.js";
import { type Filter, replace, statusOf, tooLarge, unpack } from "./unpack.js";

const DEFAULT_MAX_BYTES = 128 * 2 ** 30;

export interface UploadOptions extends Abortable {
  /** For a directory: gets each relative path, and returns whether to copy it and what is in it. */
  filter?: Filter;
}

export interface DownloadOptions extends UploadOptions {
  /** Asks the guest to leave out what git's ignore files name. */
  gitignore?: boolean;
  /** The most content to take, by default 128 GiB. */
  maxBytes?: number;
  /** False leaves out the symbolic links that could lead out of the destination. */
  outsideLinks?: boolean;
}

export async function upload(http: Http, source: string, place: Place, options: UploadOptions): Promise<void> {
  checkOptions(options, "filter");
  const { signal } = options;
  const filter = strict(options.filter);
  const status = await stat(source).catch((error) => Promise.reject(unreadable(source, error)));
  if (status.isDirectory()) {
    const choose: Chooser = (path) => (!filter || filter(path) ? "keep" : "skip");
    await http.call("PUT /v1/sandboxes/{sandbox_id}/files/archive", {
      ...place,
      content: () => pack(source, choose),
      signal,
    });
    return;
  }
  const query = { ...place.query, mode: status.isFile() ? octal(guestMode(status.mode & 0o777)) : undefined };
  const content = () => partsOfFile(source);
  await http.call("PUT /v1/sandboxes/{sandbox_id}/files", {
    ...place,
    query,
    content,
    isSingleUse: !status.isFile(),
    signal,
  });
}

export async function download(http: Http, place: Place, destination: string, options: DownloadOptions): Promise<void> {
  checkOptions(options, "filter", "gitignore", "maxBytes", "outsideLinks");
  const { gitignore, maxBytes = DEFAULT_MAX_BYTES, outsideLinks = true, signal } = options;
  const filter = strict(options.filter);
  if (!(maxBytes >= 0)) throw new InvalidRequest("maxBytes must not be negative");
  const call = { path: place.path, body: place.query, signal };
  const { entry } = await http.call("POST /v1/sandboxes/{sandbox_id}/files:stat", call);
  try {
    const existing = await statusOf(destination, stat);
    if (existing && existing.isDirectory() !== entry.leads_to_directory) {
      throw new InvalidRequest(`${printable(destination)} is ${existing.isDirectory() ? "" : "not "}a directory`);
    }
    if (entry.leads_to_directory) {
      const query = { ...place.query, gitignore };
      const route = "GET /v1/sandboxes/{sandbox_id}/files/archive";
      const body = await http.open(route, { ...place, query, signal }, (reply) => reply.body);
      await unpack(new TarReader(body), destination, { maxBytes, outsideLinks, filter }).finally(() => body.close());
      return;
    }
    // The guest chose both the type and the size that it reported, so the bytes are counted too.
    if (entry.file_type === "file" && entry.size_bytes > maxBytes) throw tooLarge(maxBytes);
    const content = atMost(maxBytes, readParts(http, place, { signal }));
    if (existing?.isCharacterDevice() || existing?.isFIFO()) return await writeFile(destination, content);
    const mode = entry.file_type === "file" ? localMode(entry.mode & 0o777) : 0o666;
    await mkdir(dirname(destination), { recursive: true });
    await replace(Buffer.from(resolve(destination)), (temporary) =>
      writeFile(temporary, content, { flag: "wx", mode }),
    );
  } catch (error) {
    const reason = errnoOf(error);
    if (!reason) throw error;
    throw new HostError(`cannot write ${printable(String(Object(error).path ?? destination))}: ${reason}`, { reason });
  }
}

/** A promise is truthy, so an async filter would copy everything. */
function strict(filter: Filter | undefined): Filter | undefined {
  if (!filter) return undefined;
  return (path) => {
    const answer: unknown = filter(path);
    if (answer instanceof Promise) throw new TypeError("filter must not be async");
    return Boolean(answer);
  };
}

async function* atMost(maxBytes: number, parts: AsyncIterable<Uint8Array>): AsyncGenerator<Uint8Array, void> {
  let size = 0;
  for await (const part of parts) {
    size += part.length;
    if (size > maxBytes) throw tooLarge(maxBytes);
    yield part;
  }
}
