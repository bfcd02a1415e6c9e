// Calls the public API with the console's token.

export class ApiError extends Error {
  constructor(message, status = 0) {
    // The forms have no field of that name, and a capital would misspell a name.
    const plain = message.replace(/^network_policy[\w.]*(, entry \d+)?: /, "");
    super(plain.replace(/^[a-z](?=[a-z]* )/, (first) => first.toUpperCase()));
    this.status = status;
  }
}

export const credentials = { token: null, onRefused() {} };

const UNREACHABLE = "The server cannot be reached.";

/** `query` is an object, or text that is encoded already. `body` is JSON, unless it is a Blob. */
export async function request(method, path, { query, body, headers, ...options } = {}) {
  const given =
    typeof query === "string" ? query : Object.entries(query ?? {}).filter(([, value]) => value != null);
  const search = typeof given === "string" ? given : new URLSearchParams(given).toString();
  const isJson = body !== undefined && !(body instanceof Blob);
  const response = await reaching(
    fetch(`/v1/${path}${search && `?${search}`}`, {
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
  if (response.ok) return response;
  if (response.status === 401 && credentials.token) credentials.onRefused();
  const problem = await response.json().catch(() => ({}));
  throw new ApiError(problem.message ?? `The server answered ${response.status}.`, response.status);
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
  if (operation.terminal_error) throw new ApiError(operation.terminal_error.message);
  const detail = operation.result?.controller_response?.warning;
  if (detail) operations.dispatchEvent(new CustomEvent("warning", { detail }));
  return accepted;
}

/** A network's failure becomes an ApiError. */
export async function reaching(promise) {
  try {
    return await promise;
  } catch {
    throw new ApiError(UNREACHABLE);
  }
}
