/** A Dockerfile, and the files that it may copy. */

import { stat } from "node:fs/promises";
import { join } from "node:path";
import { InvalidRequest } from "../errors.js";
import { pack, partsOfFile } from "../files/pack.js";
import { concat, decodeSaved, printable } from "../text.js";
import { Ignore } from "./ignore.js";

const MAX_FILE_BYTES = 1 << 20;

export interface Dockerfile {
  path: string;
  text: string;
}

export async function readDockerfile(context: string, given: string | undefined): Promise<Dockerfile> {
  if (!(await stat(context).catch(() => undefined))?.isDirectory()) {
    throw new InvalidRequest(`the context ${printable(context)} is not a directory`);
  }
  const usual = ["Dockerfile", "dockerfile", "Containerfile"].map((name) => join(context, name));
  const found = await readFirst(given === undefined ? usual : [given]);
  if (found) return found;
  throw new InvalidRequest(
    given === undefined ? `${printable(context)} has no Dockerfile` : `${printable(given)} does not exist`,
  );
}

/** Returns a function that packs what is not ignored. A bad ignore file is refused at once. */
export async function packerOf(context: string, dockerfile: Dockerfile): Promise<() => AsyncIterable<Uint8Array>> {
  const file = await readFirst([`${dockerfile.path}.dockerignore`, join(context, ".dockerignore")]);
  const ignore = new Ignore(file?.text ?? "", file?.path ?? "");
  return () => pack(context, (path, isDirectory) => ignore.choose(path, isDirectory));
}

async function readFirst(paths: string[]): Promise<{ path: string; text: string } | undefined> {
  for (const path of paths) {
    try {
      return { path, text: await readText(path) };
    } catch (error) {
      if (!(error instanceof InvalidRequest && error.details.reason === "ENOENT")) throw error;
    }
  }
  return undefined;
}

async function readText(path: string): Promise<string> {
  let raw: Uint8Array = new Uint8Array();
  for await (const part of partsOfFile(path)) {
    raw = concat([raw, part]);
    if (raw.length > MAX_FILE_BYTES) throw new InvalidRequest(`${printable(path)} exceeds 1 MiB`);
  }
  const text = decodeSaved(raw);
  if (text === undefined) throw new InvalidRequest(`${printable(path)} is not UTF-8 text`);
  return text;
}
