// What can be done to several sandboxes at once.

import { operate } from "../core/api.js";
import { nameOf, plural } from "../core/format.js";
import { needs } from "../core/session.js";
import { forEachRow } from "../ui/batch.js";
import { ACTIONS, suits } from "./actions.js";

const DONE = {
  Wake: ["Woke"],
  Start: ["Started"],
  Pause: ["Paused"],
  Suspend: ["Suspended"],
  Stop: ["Stopped", "Their processes end. Their files are kept, and Start boots them from those."],
  Delete: ["Deleted", "Their processes end and their disks are removed, for good. Their checkpoints stay."],
};

const counted = (sandboxes) => plural(sandboxes.length, "sandbox", "sandboxes");

const perform = (verb, { id }) =>
  verb === "Delete" ? operate("DELETE", `sandboxes/${id}`) : operate("POST", `sandboxes/${id}:${verb.toLowerCase()}`);

/** Those that suit any of the sandboxes. Each leaves out the ones whose state it does not suit, and says so. */
export function bulkActionsFor(sandboxes) {
  return ACTIONS.filter(({ label }) => label in DONE).flatMap((action) => {
    const { label: verb, icon, isDanger } = action;
    const rows = sandboxes.filter((sandbox) => suits(action, sandbox));
    const others = sandboxes.filter((sandbox) => !suits(action, sandbox));
    const states = [...new Set(others.map(({ state }) => state))].join(" or ");
    const [done, effect] = DONE[verb];
    const skipped =
      others.length > 0 && `This leaves out ${counted(others)} that ${others.length > 1 ? "are" : "is"} ${states}.`;
    const run = () =>
      forEachRow({
        title: `${verb} ${counted(rows)}?`,
        consequence: [effect, skipped].filter(Boolean).join(" "),
        done: `${done} ${counted(rows)}`,
        run: (sandbox) => perform(verb, sandbox),
        isDanger: Boolean(effect),
        verb,
        rows,
        nameOf,
      });
    return rows.length ? { label: verb, icon, isDanger, run, off: needs("member") } : [];
  });
}
