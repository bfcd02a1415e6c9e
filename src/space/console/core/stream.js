// Follows server-sent events. EventSource cannot send a token.

import { ApiError, reaching, request } from "./api.js";

const RETRY_MS = 2000;

/** Until `signal`, or until `onEvent` returns true. It resumes after a break, and while the tab is hidden it
 * lets go of the connection, of which a browser has six for a server. */
export async function follow(path, { query, signal, onEvent, onOpen, onProblem }) {
  let lastId;
  let failures = 0;
  while (!signal.aborted) {
    const attempt = new AbortController();
    const watching = { signal: attempt.signal };
    signal.addEventListener("abort", () => attempt.abort(), watching);
    document.addEventListener("visibilitychange", () => attempt.abort(), watching);
    try {
      if (document.hidden) await until(attempt.signal);
      const headers = { Accept: "text/event-stream", ...(lastId && { "Last-Event-ID": lastId }) };
      const response = await request("GET", path, { query, headers, signal: attempt.signal });
      failures = 0;
      onOpen?.();
      for await (const event of eventsOf(response)) {
        lastId = event.id ?? lastId;
        if (onEvent(JSON.parse(event.data))) return attempt.abort();
      }
    } catch (error) {
      if (!(error instanceof ApiError)) throw error;
      if (!attempt.signal.aborted && !failures++) onProblem?.(error);
    }
    await until(AbortSignal.any([attempt.signal, AbortSignal.timeout(RETRY_MS * Math.min(failures || 1, 10))]));
    attempt.abort();
  }
}

async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reaching(reader.read())).done;) {
    const blocks = (rest + part.value).split("\n\n");
    rest = blocks.pop();
    for (const block of blocks) {
      const event = Object.fromEntries(block.split("\n").map((line) => line.split(/: (.*)/s, 2)));
      if (event.data) yield event;
    }
  }
}

function until(signal) {
  return new Promise((resolve) => (signal.aborted ? resolve() : signal.addEventListener("abort", resolve)));
}
