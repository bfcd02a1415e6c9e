// What can be done to a sandbox in each state.

import { currentPath } from "../core/address.js";
import { call, operate } from "../core/api.js";
import { nameOf, plural } from "../core/format.js";
import { needs } from "../core/session.js";
import { confirm, dialog, field } from "../ui/dialog.js";
import { toast } from "../ui/toast.js";

const INTACT = ["running", "paused", "suspended"];

const plainly = (verb) => (sandbox) => operate("POST", `sandboxes/${sandbox.id}:${verb}`);

export const ACTIONS = [
  { label: "Wake", icon: "play", states: ["paused", "suspended"], run: plainly("wake") },
  { label: "Start", icon: "play", states: ["stopped", "failed"], run: plainly("start") },
  { label: "Pause", icon: "pause", states: ["running"], run: plainly("pause") },
  { label: "Suspend", icon: "moon", states: ["running", "paused"], run: plainly("suspend") },
  { label: "Stop", icon: "stop", states: INTACT, run: stop },
  { label: "Checkpoint", icon: "flag", states: INTACT, run: checkpoint },
  { label: "Fork", icon: "fork", states: INTACT, run: fork },
  { label: "Rename", icon: "pencil", run: rename },
  { label: "Delete", icon: "trash", run: remove, isDanger: true },
];

export const suits = ({ states }, { state }) => states?.includes(state) ?? state !== "deleting";

/** Those that suit its state, as a menu's items. */
export function actionsFor(sandbox, after = () => {}) {
  return ACTIONS.filter((action) => suits(action, sandbox)).map((action) => ({
    ...action,
    off: needs("member"),
    run: () => action.run(sandbox).finally(after),
  }));
}

function stop(sandbox) {
  const consequence = "Its processes end. Its files are kept, and Start boots it from them.";
  return confirm(`Stop ${nameOf(sandbox)}?`, consequence, "Stop", () => plainly("stop")(sandbox));
}

function checkpoint(sandbox) {
  const hint = "It holds the memory and the disk, and stays until it is deleted. The sandbox goes on.";
  async function submit({ name }) {
    await operate("POST", `sandboxes/${sandbox.id}:checkpoint`, { name: name.trim() || undefined });
    toast("Checkpoint stored");
  }
  const body = field("Name", "name", { placeholder: "Optional", hint });
  return dialog({ title: `Checkpoint ${nameOf(sandbox)}`, body, verb: "Checkpoint", submit });
}

function fork(sandbox) {
  const hint = "Each has the files, the memory and the running processes.";
  async function submit({ count }) {
    const made = await operate("POST", `sandboxes/${sandbox.id}:fork`, { count: Number(count) });
    toast(`Made ${plural(made.sandbox_ids.length, "copy", "copies")}`);
  }
  const body = field("Copies", "count", {
    type: "number",
    min: 1,
    max: 1000,
    value: 1,
    required: true,
    hint,
  });
  return dialog({ title: `Fork ${nameOf(sandbox)}`, body, verb: "Fork", submit });
}

function rename(sandbox) {
  const hint = "No other sandbox of its project can have it. Leave it empty for no name.";
  const submit = ({ name }) => call("PATCH", `sandboxes/${sandbox.id}`, { body: { name: name.trim() } });
  const body = field("Name", "name", { value: sandbox.name, hint });
  return dialog({ title: `Rename ${nameOf(sandbox)}`, body, verb: "Rename", submit });
}

function remove(sandbox) {
  const consequence = "Its processes end and its disk is removed, for good. Its checkpoints stay.";
  return confirm(`Delete ${nameOf(sandbox)}?`, consequence, "Delete", async () => {
    await operate("DELETE", `sandboxes/${sandbox.id}`);
    toast(`Deleted ${nameOf(sandbox)}`);
    if (currentPath().includes(sandbox.id)) location.hash = "#/";
  });
}
