/** Errors. Each class is one `code` of the API, and has the name that it has in the Python SDK. */

export type Details = Readonly<Partial<Record<string, string>>>;

/** Anything that Space reports on purpose. It never holds a key or a token. */
export class SpaceError extends Error {
  override readonly name: string = "SpaceError";
  readonly code: string = "internal";
  /** Whether the same call may succeed later. */
  readonly retryable: boolean = false;
  /** Such as `field`, which names an invalid input, and `reason`. */
  readonly details: Details;

  constructor(message: string, details: Details = {}) {
    super(message);
    this.details = details;
  }
}

export class InvalidRequest extends SpaceError {
  override readonly name = "InvalidRequest";
  override readonly code = "invalid_request";
}

export class Unauthorized extends SpaceError {
  override readonly name = "Unauthorized";
  override readonly code = "unauthorized";
}

export class Forbidden extends SpaceError {
  override readonly name = "Forbidden";
  override readonly code = "forbidden";
}

export class NotFound extends SpaceError {
  override readonly name = "NotFound";
  override readonly code = "not_found";
}

export class Conflict extends SpaceError {
  override readonly name = "Conflict";
  override readonly code = "conflict";
}

export class IdempotencyConflict extends SpaceError {
  override readonly name = "IdempotencyConflict";
  override readonly code = "idempotency_conflict";
}

export class FailedPrecondition extends SpaceError {
  override readonly name = "FailedPrecondition";
  override readonly code = "failed_precondition";
}

export class RateLimited extends SpaceError {
  override readonly name = "RateLimited";
  override readonly code = "rate_limited";
  override readonly retryable = true;
}

export class QuotaExceeded extends SpaceError {
  override readonly name = "QuotaExceeded";
  override readonly code = "quota_exceeded";
}

export class CapacityUnavailable extends SpaceError {
  override readonly name = "CapacityUnavailable";
  override readonly code = "capacity_unavailable";
  override readonly retryable = true;
}

/** The server or the guest cannot be reached, or the connection broke. */
export class ServiceUnavailable extends SpaceError {
  override readonly name = "ServiceUnavailable";
  override readonly code = "service_unavailable";
  override readonly retryable = true;
}

/** A download holds what no honest guest sends, or exceeds a limit. */
export class GuestError extends SpaceError {
  override readonly name = "GuestError";
  override readonly code = "upstream_error";
}

/** The server accepted an operation or a build, which then failed. */
export class OperationFailed extends SpaceError {
  override readonly name = "OperationFailed";
  override readonly code = "operation_failed";
}

/** A machine, the server's or this one, lacks something or failed. */
export class HostError extends SpaceError {
  override readonly name = "HostError";
  override readonly code = "host_error";
}

const KINDS = new Map<string, new (message: string, details: Details) => SpaceError>([
  ["invalid_request", InvalidRequest],
  ["unauthorized", Unauthorized],
  ["forbidden", Forbidden],
  ["not_found", NotFound],
  ["conflict", Conflict],
  ["idempotency_conflict", IdempotencyConflict],
  ["failed_precondition", FailedPrecondition],
  ["rate_limited", RateLimited],
  ["quota_exceeded", QuotaExceeded],
  ["capacity_unavailable", CapacityUnavailable],
  ["operation_failed", OperationFailed],
  ["host_error", HostError],
  // One class for these three, so that callers have one to catch.
  ["service_unavailable", ServiceUnavailable],
  ["not_ready", ServiceUnavailable],
  ["upstream_error", ServiceUnavailable],
]);

interface Envelope {
  code: string;
  cause?: string;
  message: string;
  retryable?: boolean;
  details?: { key: string; value: string }[];
}

export function isEnvelope(body: unknown): body is Envelope {
  const { code, message, details = [] } = Object(body);
  return typeof code === "string" && typeof message === "string" && Array.isArray(details);
}

/** Builds the error of a response, an error frame, an operation or a build. */
export function errorFrom(body: unknown): SpaceError {
  if (!isEnvelope(body)) return new SpaceError("the server reported an error in an unknown form");
  const code = body.cause ?? body.code;
  const details = Object.fromEntries((body.details ?? []).map(({ key, value }) => [key, value]));
  const Kind = KINDS.get(code);
  if (Kind) return new Kind(body.message, details);
  return Object.assign(new SpaceError(body.message, details), { code, retryable: body.retryable ?? false });
}

/** For `catch`: drops errors of these classes, and throws any other. */
export function ignoring(...kinds: (new (message: string) => SpaceError)[]): (error: unknown) => undefined {
  return (error) => {
    if (!kinds.some((kind) => error instanceof kind)) throw error;
  };
}

/** Returns the name of a system call's error, such as `ENOENT`. */
export function errnoOf(error: unknown): string | undefined {
  return error instanceof Error && "syscall" in error && "code" in error ? String(error.code) : undefined;
}
