/** The records of snapshots. */

import { type Decoded, decode, type Schemas } from "./schemas.js";
import type { Http } from "./transport/http.js";

export interface SnapshotInfo extends Omit<Decoded<Schemas["Snapshot"]>, "label"> {
  /** Null for the snapshot that its sandbox was last suspended in. */
  name: string | null;
}

export function snapshotOf(record: Schemas["Snapshot"]): SnapshotInfo {
  const { label, ...rest } = decode(record);
  return { name: label, ...rest };
}

export async function listSnapshots(
  http: Http,
  sandboxId: string | undefined,
  signal?: AbortSignal,
): Promise<SnapshotInfo[]> {
  return (await http.list("GET /v1/snapshots", { query: { sandbox_id: sandboxId }, signal })).map(snapshotOf);
}
