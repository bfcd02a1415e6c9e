/** Pauses, outages and aborts. */

import { setTimeout as delay } from "node:timers/promises";
import { ServiceUnavailable } from "./errors.js";

const MAX_OUTAGE_MS = 60_000;
const RECONNECT_AFTER_MS = 200;
const UNDO_WAIT_MS = 10_000;

export async function sleep(ms: number, signal?: AbortSignal): Promise<void> {
  await delay(ms, undefined, { signal }).catch(() => signal?.throwIfAborted());
}

/** Stops waiting at an abort. The work goes on. */
export function abortable<T>(work: Promise<T>, signal?: AbortSignal): Promise<T> {
  if (!signal) return work;
  return new Promise((resolve, reject) => {
    const forget = onAbort(signal, () => reject(signal.reason));
    work.then(resolve, reject).finally(forget);
  });
}

const reactions = new WeakMap<AbortSignal, Set<() => void>>();

/**
 * Calls `react` at an abort, even a past one, and returns a function that cancels this.
 * A signal gets one listener however many calls share it, since Node.js warns of more than ten.
 */
export function onAbort(signal: AbortSignal | undefined, react: () => void): () => void {
  if (signal?.aborted) react();
  if (!signal || signal.aborted) return () => {};
  const waiting = reactions.get(signal) ?? new Set();
  if (!reactions.has(signal)) {
    reactions.set(signal, waiting);
    signal.addEventListener("abort", () => {
      for (const each of waiting) each();
    });
  }
  waiting.add(react);
  return () => waiting.delete(react);
}

/**
 * Continues what a request has started, and undoes it if that fails or is aborted.
 * Only the response says what to undo, so an abort must not cut the request: see `settles` in `Http`.
 */
export async function orUndo<Started, T>(
  request: Promise<Started>,
  signal: AbortSignal | undefined,
  steps: { finish(started: Started): T | Promise<T>; undo(started: Started): Promise<unknown> },
): Promise<T> {
  try {
    return await steps.finish(await abortable(request, signal));
  } catch (error) {
    // The caller may exit next, so it waits. With a slow server, the undoing goes on behind it.
    await abortable(request.then(steps.undo), AbortSignal.timeout(UNDO_WAIT_MS)).catch(() => {});
    throw error;
  }
}

/** Lets a loop try again for as long as a restart of the server may take. */
export class Outage {
  #endsAt: number | undefined;

  /** Pauses before the next attempt, or throws the error if there is to be none. */
  async endure(error: unknown, signal?: AbortSignal): Promise<void> {
    this.#endsAt ??= performance.now() + MAX_OUTAGE_MS;
    if (!(error instanceof ServiceUnavailable) || performance.now() > this.#endsAt) throw error;
    await sleep(RECONNECT_AFTER_MS, signal);
  }

  end(): void {
    this.#endsAt = undefined;
  }
}

export async function throughOutage<T>(attempt: () => Promise<T>, signal?: AbortSignal): Promise<T> {
  const outage = new Outage();
  for (;;) {
    try {
      return await attempt();
    } catch (error) {
      await outage.endure(error, signal);
    }
  }
}
