/** A sandbox's history of commands, and their output so far. */

import { type Abortable, checkOptions } from "../options.js";
import { type Decoded, decode, type Schemas } from "../schemas.js";
import type { Http } from "../transport/http.js";
import type { ProcessPath } from "./attachment.js";
import { Backlog } from "./backlog.js";

// Well above what an honest guest has. A hostile one could send pages without end.
export const MAX_COMMANDS = 5000;
export const MAX_BACKGROUND = 50_000;

export type CommandInfo = Decoded<Schemas["CommandInfo"]>;
export type ProcessInfo = Decoded<Schemas["Process"]>;
export type BackgroundProcess = Decoded<Schemas["BackgroundProcess"]>;

export interface HistoryOptions extends Abortable {
  /** Only those that are running. */
  running?: boolean;
  /** Only those that can have changed since then. */
  since?: Date;
  limit?: number;
}

export interface OutputSoFar {
  /** As UTF-8. A character that `offset` or the end cuts is U+FFFD here, and exact in the bytes. */
  stdout: string;
  stderr: string;
  stdoutBytes: Uint8Array;
  stderrBytes: Uint8Array;
  /** Pass it as `offset` to get only what comes after this. */
  nextOffset: number;
  /** Whether any output is missing. */
  truncated: boolean;
}

export async function listCommands(http: Http, sandboxId: string, options: HistoryOptions): Promise<CommandInfo[]> {
  checkOptions(options, "running", "since", "limit");
  const { running, since, limit = MAX_COMMANDS, signal } = options;
  const query = { state: running ? ("running" as const) : undefined, since: since?.toISOString() };
  const path = { sandbox_id: sandboxId };
  return decode(await http.list("GET /v1/sandboxes/{sandbox_id}/commands", { path, query, signal }, limit));
}

export async function outputSoFar(
  http: Http,
  path: ProcessPath,
  from: number,
  signal?: AbortSignal,
): Promise<OutputSoFar> {
  const kept = new Backlog();
  let [offset, end, hasGap] = [from, Number.POSITIVE_INFINITY, false];
  for (let isMoving = true; isMoving && offset < end && !kept.isTruncated; ) {
    const call = { path, query: { offset }, signal };
    const page = await http.call("GET /v1/sandboxes/{sandbox_id}/commands/{process_id}/output", call);
    for (const chunk of page.chunks) kept.add(chunk.stream, Buffer.from(chunk.data_base64, "base64"));
    // Only as far as there was at first, or a busy command would keep this from returning.
    end = Math.min(end, page.command.output_bytes);
    isMoving = page.next_offset > offset;
    offset = page.next_offset;
    hasGap ||= page.truncated;
  }
  const [stdout, stderr] = [kept.capture("stdout"), kept.capture("stderr")];
  return {
    stdout: stdout.text,
    stderr: stderr.text,
    stdoutBytes: stdout.bytes,
    stderrBytes: stderr.bytes,
    nextOffset: offset,
    truncated: hasGap || kept.isTruncated || offset < end,
  };
}
