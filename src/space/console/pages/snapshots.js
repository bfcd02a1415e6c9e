// Every snapshot, including those that have outlived their sandboxes.

import { call, list, operate } from "../core/api.js";
import { h } from "../core/dom.js";
import { bytes, nameOf as nameOfSandbox, plural, shortId, when } from "../core/format.js";
import { needs } from "../core/session.js";
import { newSandboxFrom } from "../sandbox/create.js";
import { forEachRow } from "../ui/batch.js";
import { footnote, pageHead } from "../ui/blocks.js";
import { badge, copyable, menu } from "../ui/controls.js";
import { confirm } from "../ui/dialog.js";
import { detailsButton, exactly, filteredList } from "../ui/list.js";
import { selectable } from "../ui/selection.js";
import { empty } from "../ui/states.js";
import { toast } from "../ui/toast.js";

const IS_A_SUSPEND =
  "A suspend's snapshot serves only to wake its sandbox, and goes when that no longer needs it.";

const isCheckpoint = (snapshot) => snapshot.label !== null && !snapshot.is_build_cache;
const GROUPS = [
  ["", "All", () => true],
  ["checkpoints", "Checkpoints", isCheckpoint],
  ["deleted", "Sandbox deleted", (snapshot) => isCheckpoint(snapshot) && snapshot.is_sandbox_deleted],
  ["suspends", "Suspends", (snapshot) => snapshot.label === null],
  ["cache", "Build cache", (snapshot) => snapshot.is_build_cache],
];

const nameOf = ({ alias, label }) => alias ?? label ?? "Last suspend";
const sourceOf = ({ sandbox_id: id, sandbox_name: name }) => nameOfSandbox({ id, name });
// Many sandboxes can each have a checkpoint of one name.
const fullNameOf = (snapshot) => `${nameOf(snapshot)} of ${sourceOf(snapshot)}`;
const sizeOf = (...snapshots) => bytes(snapshots.reduce((sum, { size_bytes: size }) => sum + size, 0));

function source(snapshot) {
  if (snapshot.is_build_cache) return "A template's build";
  if (snapshot.is_sandbox_deleted) return [sourceOf(snapshot), " ", badge("deleted")];
  return h("a", { href: `#/sandboxes/${snapshot.sandbox_id}` }, sourceOf(snapshot));
}

const factsOf = (snapshot) => [
  ["Id", copyable(snapshot.id)],
  ["Taken from", source(snapshot)],
  ["Project", snapshot.project],
  ["Template", snapshot.template],
  ["Runtime", snapshot.runtime],
  ["Size, before compression and sharing", sizeOf(snapshot)],
  ["Taken", exactly(snapshot.created_at)],
];

const textsOf = (snapshot) => [
  ...[snapshot.id, snapshot.sandbox_id].flatMap((id) => [id, shortId(id)]),
  ...[nameOf(snapshot), snapshot.label, snapshot.sandbox_name, snapshot.template, snapshot.project],
];

function rollBack(snapshot) {
  const title = `Roll ${sourceOf(snapshot)} back to ${nameOf(snapshot)}?`;
  return confirm(title, "All that the sandbox has done since is lost.", "Roll back", async () => {
    await operate("POST", `sandboxes/${snapshot.sandbox_id}:rollback`, { snapshot_name: snapshot.id });
    toast(`Rolled back to ${nameOf(snapshot)}`);
  });
}

export function snapshotsPage({ signal }) {
  const remove = ({ id }) => call("DELETE", `snapshots/${id}`);

  function actions(snapshot) {
    const off = needs("member") ?? (snapshot.label === null ? IS_A_SUSPEND : undefined);
    const consequence = snapshot.is_build_cache
      ? "The next build runs that step again."
      : "It is removed for good. Sandboxes that were made from it are not affected.";
    const askToRemove = () =>
      confirm(`Delete ${fullNameOf(snapshot)}?`, consequence, "Delete", () => remove(snapshot)).then(
        view.refresh,
      );
    const items = [
      {
        label: "New sandbox from it",
        icon: "plus",
        off,
        run: () => newSandboxFrom(snapshot.id, nameOf(snapshot)),
      },
      {
        label: "Roll back to it",
        icon: "undo",
        off: off ?? (snapshot.is_sandbox_deleted && "Its sandbox is deleted, so it cannot roll back."),
        run: () => rollBack(snapshot),
      },
      { label: "Delete", icon: "trash", isDanger: true, off, run: askToRemove },
    ];
    return menu(`Actions for ${fullNameOf(snapshot)}`, items, { key: snapshot.id });
  }

  function actionsForSeveral(selected) {
    const rows = selected.filter(({ label }) => label !== null);
    const left = selected.length - rows.length;
    const run = () =>
      forEachRow({
        title: `Delete ${plural(rows.length, "snapshot")}?`,
        consequence: [
          "They are removed for good. Sandboxes that were made from them are not affected.",
          left > 0 && ` This leaves out ${plural(left, "suspend")}, which a sandbox needs to wake.`,
        ],
        verb: "Delete",
        done: `Deleted ${plural(rows.length, "snapshot")}`,
        rows,
        nameOf: fullNameOf,
        run: remove,
        isDanger: true,
      }).then(view.refresh);
    const off = needs("member") ?? (!rows.length && IS_A_SUSPEND);
    return [{ label: "Delete", icon: "trash", isDanger: true, off, run }];
  }

  const columns = [
    [
      "Name",
      (snapshot) => [
        detailsButton(nameOf(snapshot), snapshot.id, () => factsOf(snapshot)),
        h("small", {}, source(snapshot)),
      ],
      "grow lines",
    ],
    ["Template", ({ template }) => h("span", { title: template }, template), "clip optional"],
    ["Project", ({ project }) => project ?? "–", "clip muted optional"],
    ["Size", (snapshot) => sizeOf(snapshot), "muted end"],
    ["Taken", (snapshot) => when(snapshot.created_at), "muted optional"],
    ["", actions, "end"],
  ];
  const table = selectable({ nameOf: fullNameOf, actions: actionsForSeveral });
  const total = (rows) =>
    `${plural(rows.length, "snapshot")}, ${sizeOf(...rows)} before compression and sharing.`;
  const view = filteredList({
    signal,
    load: () => list("snapshots"),
    searchLabel: "Search by name, sandbox or id",
    textsOf,
    groups: GROUPS,
    draw: (rows, place) => [table("Snapshots", columns, rows, place), footnote(total(rows))],
    none: () =>
      empty(
        "camera",
        "No snapshots yet",
        "A checkpoint saves a sandbox's memory and disk, and outlives it. Take one on a sandbox's page, or from a shell:",
        copyable("space checkpoint SANDBOX"),
      ),
  });
  return h(
    "div.stack",
    {},
    pageHead("Snapshots", "Saved states of sandboxes, including deleted ones."),
    view,
  );
}
