// Calls the public API with the console's token.

import { reworded } from "./wording.js";

/** `details` are the API's, by key. With a `field` among them, a form shows the error beside that field. */
export class ApiError extends Error {
  constructor(message, status = 0, details = {}, code = null) {
    const { alone, beside } = reworded(message, details.field);
    super(alone);
    Object.assign(this, { status, code, details, field: details.field, besideField: beside });
  }

  /** From an error's body, or an operation's `terminal_error`. */
  static from({ message, code, details }, status = 0) {
    const byKey = Array.isArray(details)
      ? Object.fromEntries(details.map(({ key, value }) => [key, value]))
      : details;
    return new ApiError(message ?? `The server answered ${status}.`, status, byKey ?? {}, code);
  }
}

/** The user has stopped it, so there is no failure to show. */
export class Cancelled extends ApiError {
  constructor() {
    super("Cancelled");
  }
}

export const credentials = { token: null, onRefused() {} };

export const UNREACHABLE = "The server cannot be reached.";

/** `query` is an object, or text that is encoded already. */
export function urlOf(path, query) {
  const given =
    typeof query === "string" ? query : Object.entries(query ?? {}).filter(([, value]) => value != null);
  const search = typeof given === "string" ? given : new URLSearchParams(given).toString();
  return `/v1/${path}${search && `?${search}`}`;
}

/** `body` is JSON, unless it is a Blob. */
export async function request(method, path, { query, body, headers, ...options } = {}) {
  const isJson = body !== undefined && !(body instanceof Blob);
  const response = await reaching(
    fetch(urlOf(path, query), {
      method,
      cache: "no-store",
      body: isJson ? JSON.stringify(body) : body,
      headers: {
        ...(credentials.token && { Authorization: `Bearer ${credentials.token}` }),
        ...(isJson && { "Content-Type": "application/json" }),
        ...headers,
      },
      ...options,
    }),
  );
  return checked(response, !headers?.Authorization);
}

/** The refusal of any other credential than the sign-in's does not end the sign-in. */
export async function checked(response, usedSignIn = true) {
  if (response.ok) return response;
  if (response.status === 401 && usedSignIn && credentials.token) credentials.onRefused();
  throw ApiError.from(await response.json().catch(() => ({})), response.status);
}

export async function call(method, path, options) {
  return reaching((await request(method, path, options)).json());
}

export const get = (path, query) => call("GET", path, { query });

/** Up to `most` entries of a list, and whether it has more. */
export async function list(path, query = {}, most = 10_000) {
  const data = [];
  let cursor;
  do {
    const page = await get(path, { ...query, cursor, limit: Math.min(most - data.length, 1000) });
    data.push(...page.data);
    cursor = page.next_cursor;
  } while (cursor && data.length < most);
  return { data, hasMore: Boolean(cursor) };
}

/** Has a "warning" event, with the text as its `detail`, for each operation that succeeds with one. */
export const operations = new EventTarget();

/** Asks for an operation, and waits until it has succeeded. */
export async function operate(method, path, body) {
  const headers = { Prefer: "wait=20" };
  const accepted = await call(method, path, { body, headers });
  let operation = accepted.operation;
  while (!operation?.completed_at)
    operation = await call("GET", `operations/${accepted.operation_id}`, { headers });
  if (operation.terminal_error) throw ApiError.from(operation.terminal_error);
  const detail = operation.result?.controller_response?.warning;
  if (detail) operations.dispatchEvent(new CustomEvent("warning", { detail }));
  return accepted;
}

/** A network's failure becomes an ApiError, and an abort Cancelled. */
export async function reaching(promise) {
  try {
    return await promise;
  } catch (error) {
    throw error.name === "AbortError" ? new Cancelled() : new ApiError(UNREACHABLE);
  }
}
