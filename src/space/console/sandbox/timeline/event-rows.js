// The timeline's egress decisions and lifecycle events.

import { h } from "../../core/dom.js";
import { capital, count, shortId } from "../../core/format.js";
import { badge } from "../../ui/controls.js";
import { hostOf } from "../destinations.js";
import { outcomeOf } from "../operations.js";
import { remedy } from "../rules.js";

const MOST_COPIES = 10;
// By an operation's verb, or by the type of an event that has no operation.
const CHANGES = {
  create: ["Created", "plus"],
  update: ["Settings changed", "pencil"],
  pause: ["Paused", "pause"],
  suspend: ["Suspended", "moon"],
  wake: ["Woken", "play"],
  stop: ["Stopped", "stop"],
  start: ["Started", "play"],
  checkpoint: ["Checkpoint stored", "flag"],
  fork: ["Forked", "fork"],
  rollback: ["Rolled back", "undo"],
  delete: ["Deleted", "trash"],
  "sandbox.stopped": ["Stopped unexpectedly", "warning"],
  "sandbox.failed": ["Failed", "warning"],
  "sandbox.slowed": ["Slowed", "warning"],
};
const CAUSES = {
  idle: "It was idle",
  timeout: "Its timeout had passed",
  max_lifetime: "Its lifetime had ended",
  drain: "Its node was drained",
  eviction: "Its pod was evicted",
  shutdown: "Its host was shut down",
  memory_pressure: "Its host was short of memory",
  access: "A request needed it",
  command: "A command needed it",
};

export function describeEgress({ events }) {
  const last = events.at(-1);
  const kinds = [...new Set(events.map(({ kind, method }) => method ?? kind.toUpperCase()))].join(", ");
  const times = events.reduce((sum, event) => sum + event.count, 0);
  const notes = [
    kinds,
    times > 1 && `${count(times)} decisions`,
    last.reason,
    last.secrets.length > 0 && `with the secret ${last.secrets.join(", ")}`,
  ];
  return {
    title: `${hostOf(last) ?? "–"}${last.path ?? ""}`,
    outcome: last.decision === "allow" ? "allowed" : "denied",
    note: notes.filter(Boolean).join(" · "),
    icon: "globe",
  };
}

export function egressRow(box, entry, after) {
  const { title, outcome, note } = describeEgress(entry);
  const action = box.sandbox.state !== "deleted" && remedy(box, entry.events.at(-1), after);
  const line = h("div.line", {}, h("code", {}, title), h("div.actions", {}, badge(outcome), action));
  return [line, h("small", {}, note)];
}

export function describeLifecycle({ event: { event_type: type, event }, operation }) {
  const verb = event.kind?.replace("_sandbox", "");
  const [title, icon] = CHANGES[verb ?? type] ?? [capital(verb ?? event.state), "box"];
  const reason = Object.hasOwn(CAUSES, event.reason) ? CAUSES[event.reason] : capital(event.reason ?? "");
  if (verb && event.state === "failed")
    return { title: `${capital(verb)} failed`, note: reason, icon: "warning" };
  // A fork's copies are links in its row.
  const result = operation?.result && { ...operation.result, sandbox_ids: null };
  return { title, note: [reason, outcomeOf({ result })].filter(Boolean).join(". "), icon };
}

export function lifecycleRow(entry) {
  const { title, note } = describeLifecycle(entry);
  const copies = entry.operation?.result?.sandbox_ids ?? [];
  const link = (id) => [h("a", { href: `#/sandboxes/${id}/timeline`, "data-key": id }, shortId(id)), " "];
  const more = copies.length > MOST_COPIES && `and ${count(copies.length - MOST_COPIES)} more `;
  return h(
    "p",
    {},
    h("b", {}, title),
    " ",
    h("small", {}, copies.slice(0, MOST_COPIES).map(link), more, note),
  );
}
