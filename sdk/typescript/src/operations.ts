/** Waits for the operation that a lifecycle request has recorded. */

import { CapacityUnavailable, Conflict, errorFrom, FailedPrecondition, OperationFailed } from "./errors.js";
import type { Schemas } from "./schemas.js";
import type { Http } from "./transport/http.js";
import { throughOutage } from "./waiting.js";

export type Accepted = Schemas["Accepted"];

export const RESPOND_ASYNC = { Prefer: "respond-async" };

/** Returns what the operation reports. Like the operation, it goes on through a restart of the server. */
export async function waitFor(
  http: Http,
  accepted: Accepted,
  signal?: AbortSignal,
): Promise<Partial<Record<string, string>>> {
  const call = { path: { operation_id: accepted.operation_id }, headers: { Prefer: "wait=30" }, signal };
  let operation = accepted.operation;
  while (!operation?.completed_at) {
    operation = await throughOutage(() => http.call("GET /v1/operations/{operation_id}", call), signal);
  }
  if (operation.terminal_error) {
    const error = errorFrom(operation.terminal_error);
    const isTheCallers = [CapacityUnavailable, Conflict, FailedPrecondition].some((kind) => error instanceof kind);
    throw isTheCallers ? error : new OperationFailed(error.message, error.details);
  }
  const report = operation.result?.controller_response ?? {};
  if (report.warning) process.emitWarning(report.warning, "SpaceWarning");
  return report;
}
