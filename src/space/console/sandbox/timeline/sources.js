// Keeps the timeline's sources current. None of these reads wakes the sandbox or counts as activity.

import { ApiError, list } from "../../core/api.js";
import { listBackground } from "../processes.js";

const MOST = 1000;
// A list is not of one moment: a command may end after its entry was made, and before a later entry's.
const OVERLAP_MS = 5000;
// `since` goes by the guest's clock, which a command can set back.
const READ_ALL_EVERY_MS = 30_000;

/** A log that only grows: its newest `items`, newest first, and whether it `hasMore`. */
class Log {
  items = [];
  hasMore = false;

  constructor(path, query, key) {
    Object.assign(this, { path, query, key });
  }

  /** Returns the new items. */
  async update() {
    const query = { ...this.query, order: "newest", after: this.items[0]?.[this.key] };
    const { data, hasMore } = await list(this.path, query, MOST).catch((error) =>
      error.status === 404 ? { data: [] } : Promise.reject(error),
    );
    this.hasMore ||= hasMore || data.length + this.items.length > MOST;
    this.items = [...data, ...this.items].slice(0, MOST);
    return data;
  }
}

/** What the database has, which outlasts the sandbox. Denials are apart, so that a flood cannot push them out. */
export class Records {
  operations = new Map();
  #unmatched = 0;

  constructor(box) {
    const egress = (decision) => new Log("egress-events", { sandbox_id: box.id, decision }, "id");
    [this.box, this.allowed, this.denied] = [box, egress("allow"), egress("deny")];
    this.lifecycle = new Log(`${box.path}/lifecycle-events`, {}, "sequence");
  }

  /** Lets every read end before it fails, since the next update must not overlap one. */
  async update() {
    const results = await Promise.allSettled([
      this.#updateLifecycle(),
      this.allowed.update(),
      this.denied.update(),
    ]);
    for (const { reason } of results) if (reason) throw reason;
  }

  async #updateLifecycle() {
    this.#unmatched += (await this.lifecycle.update()).filter((event) => event.operation_id).length;
    if (!this.#unmatched) return;
    const spare = 20; // For those that are still queued.
    const { data } = await list(
      "operations",
      { sandbox_id: this.box.id },
      Math.min(this.#unmatched + spare, MOST),
    );
    const wanted = new Set(this.lifecycle.items.map((event) => event.operation_id));
    const known = [...this.operations.values(), ...data].filter(({ id }) => wanted.has(id));
    [this.operations, this.#unmatched] = [new Map(known.map((each) => [each.id, each])), 0];
  }
}

/** What the guest has, or has saved. If it cannot be read, the rest of the timeline still shows, with the `problem`. */
export class Commands {
  items = [];
  background = [];
  hasMore = false;
  isLoaded = false;
  problem = null;
  #readAll = {};

  constructor(box) {
    this.box = box;
  }

  async update() {
    const { state } = this.box.sandbox;
    try {
      await this.#updateHistory(state);
      this.background = state === "running" ? (await listBackground(this.box)).data : [];
      this.problem = null;
    } catch (error) {
      if (!(error instanceof ApiError)) throw error;
      // The sandbox has just stopped running, or gone, and the page is about to learn that.
      const isPassing = error.status === 404 || (error.status === 409 && state === "running");
      [this.problem, this.background, this.#readAll] = [isPassing ? null : error.message, [], {}];
    }
    this.isLoaded = true;
  }

  async #updateHistory(state) {
    const times = this.items.flatMap((each) => [each.started_at, each.ended_at ?? each.started_at]);
    const isCurrent = this.#readAll.state === state && performance.now() < this.#readAll.until;
    const latest = Math.max(OVERLAP_MS, ...times.map(Date.parse));
    const since = isCurrent ? new Date(latest - OVERLAP_MS).toISOString() : null;
    const { data, hasMore } = await list(`${this.box.path}/commands`, { since, passive: true }, MOST);
    if (!isCurrent) this.#readAll = { state, until: performance.now() + READ_ALL_EVERY_MS };
    // One that still runs is wanted, however old.
    const running = hasMore
      ? (await list(`${this.box.path}/commands`, { state: "running", passive: true })).data
      : [];
    const all = [...(isCurrent ? this.items : []), ...running, ...data];
    const newest = [...new Map(all.map((each) => [each.process_id, each])).values()].sort((a, b) =>
      a.process_id < b.process_id ? 1 : -1,
    );
    this.hasMore = (isCurrent && this.hasMore) || hasMore || newest.length > MOST;
    this.items = newest.filter((each, index) => index < MOST || each.state === "running");
  }
}
