// Lists of operations.

import { list } from "../core/api.js";
import { h } from "../core/dom.js";
import { capital, duration, shortId, tookMs, when } from "../core/format.js";
import { card, footnote } from "../ui/blocks.js";
import { badge } from "../ui/controls.js";
import { live } from "../ui/live.js";
import { empty } from "../ui/states.js";
import { rowLink, table } from "../ui/table.js";

const MOST = 200;
const STARTS = { pool: "From a warm pool", restore: "Restored from a snapshot", boot: "Booted" };

export function outcomeOf({ terminal_error: error, result }) {
  const { start, snapshot_id: snapshot, warning } = result?.controller_response ?? {};
  const text =
    error?.message ??
    STARTS[start] ??
    result?.sandbox_ids?.map(shortId).join(", ") ??
    (snapshot && shortId(snapshot));
  return [text, warning && `Warning: ${warning}`].filter(Boolean).join(". ");
}

/** The latest of one sandbox, or of all. `head` goes above them. */
export function operationList(sandboxId, signal, head) {
  const place = { page: 0 };
  const columns = [
    [
      "Operation",
      (operation) => h("b", { title: operation.id }, capital(operation.kind.replace("_sandbox", ""))),
    ],
    !sandboxId && [
      "Sandbox",
      ({ target_id: id }) => rowLink(`#/sandboxes/${id}`, h("code", {}, shortId(id))),
    ],
    ["State", ({ state }) => badge(state, state === "running" ? "busy" : undefined)],
    ["Outcome", (each) => h("span", { title: outcomeOf(each) }, outcomeOf(each)), "grow muted optional"],
    ["Took", (operation) => (operation.completed_at ? duration(tookMs(operation)) : "–"), "end optional"],
    ["Asked", (operation) => when(operation.created_at), "muted end"],
  ].filter(Boolean);
  const none = () =>
    empty("activity", "No operations", "Each create, suspend, fork and the like is listed here for a week.");
  return live({
    signal,
    everyMs: 2000,
    load: () => list("operations", { sandbox_id: sandboxId }, MOST),
    render: ({ data, hasMore }) =>
      card(
        head,
        data.length ? table("Operations", columns, data, place) : none(),
        hasMore && footnote(`These are the newest ${MOST}.`),
      ),
  });
}

export const operationsTab = (box, signal) => operationList(box.id, signal);
