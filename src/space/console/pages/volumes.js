// Volumes: files that outlive sandboxes.

import { call, list } from "../core/api.js";
import { h } from "../core/dom.js";
import { bytes, mebibytes, nameOf, plural, shortId, when } from "../core/format.js";
import { needs } from "../core/session.js";
import { newSandboxWith } from "../sandbox/create.js";
import { NAME_RULE } from "../ui/administration.js";
import { forEachRow } from "../ui/batch.js";
import { pageHead } from "../ui/blocks.js";
import { button, copyable, menu } from "../ui/controls.js";
import { confirm, dialog, field, fieldRow } from "../ui/dialog.js";
import { detailsButton, exactly, filteredList } from "../ui/list.js";
import { selectable } from "../ui/selection.js";
import { empty } from "../ui/states.js";
import { toast } from "../ui/toast.js";

const DEFAULT_MIB = 10_240;
const GROUPS = [
  ["", "All", () => true],
  ["written", "With a writer", (volume) => volume.writer_id],
  ["free", "Without", (volume) => !volume.writer_id],
  ["unsaved", "Save failed", (volume) => volume.failure],
];

// By id, since a name is looked up in the key's own project, and an admin sees the others' volumes too.
const pathOf = ({ id }) => `volumes/${id}`;
const writerOf = ({ writer_id: id, writer_name: name }) => nameOf({ id, name });
const writerLink = (volume) =>
  volume.writer_id && h("a", { href: `#/sandboxes/${volume.writer_id}` }, writerOf(volume));

const factsOf = (volume) => [
  ["Id", copyable(volume.id)],
  ["Project", volume.project],
  ["Size", mebibytes(volume.size_mib)],
  ["Writer", writerLink(volume) || "None"],
  [
    "Last saved",
    volume.saved_at ? `${exactly(volume.saved_at)}, with ${bytes(volume.stored_bytes)}` : "Never",
  ],
  ["Why the latest save failed", volume.failure],
  ["Created", exactly(volume.created_at)],
];

const textsOf = ({ id, name, project, writer_id: writerId, writer_name: writer }) => [
  id,
  name,
  project,
  writer,
  writerId,
  writerId && shortId(writerId),
];

/** In a unit that shows the size exactly, so that a form which is saved as it opened changes nothing. */
function sizeFields(mib) {
  const [unit, value] = mib % 1024 ? ["size_mib", mib] : ["size_gib", mib / 1024];
  const units = [
    ["size_gib", "GiB"],
    ["size_mib", "MiB"],
  ];
  return fieldRow(
    field("Size", "size_gib", { api: "size_mib", type: "number", min: 1, required: true, value }),
    field("Unit", "unit", { options: units, value: unit }),
  );
}

const sizeIn = ({ unit, size_gib: amount }) => ({ [unit]: Number(amount) });

function newVolume() {
  const body = [field("Name", "name", { ...NAME_RULE, maxlength: 128 }), sizeFields(DEFAULT_MIB)];
  async function submit(values) {
    await call("POST", "volumes", { body: { name: values.name, ...sizeIn(values) } });
    toast(`Created ${values.name}`);
  }
  return dialog({ title: "New volume", body, verb: "Create", submit });
}

function enlarge(volume) {
  const body = [h("p.muted", {}, "A volume cannot be made smaller again."), sizeFields(volume.size_mib)];
  const submit = (values) => call("PATCH", pathOf(volume), { body: sizeIn(values) });
  return dialog({ title: `Enlarge ${volume.name}`, body, verb: "Enlarge", submit });
}

function release(volume) {
  const kept = volume.saved_at
    ? `keeps only its last save, of ${exactly(volume.saved_at)}`
    : "has never been saved";
  const consequence = `The volume ${kept}. What ${writerOf(volume)} has not saved, and all that it writes from now on, never reaches the volume. To keep those changes, delete that sandbox instead.`;
  const submit = () => call("POST", `${pathOf(volume)}:release`, { query: { writer_id: volume.writer_id } });
  return confirm(`Release ${volume.name} without saving?`, consequence, "Release", submit);
}

const remove = (volume) => call("DELETE", pathOf(volume));
const fullNameOf = ({ name, project }) => `${project}/${name}`;

function askToRemove(volume) {
  const consequence = "Its files are removed for good. Sandboxes that read it keep their copies.";
  return confirm(`Delete ${fullNameOf(volume)}?`, consequence, "Delete", () => remove(volume));
}

function removeSeveral(rows) {
  return forEachRow({
    title: `Delete ${plural(rows.length, "volume")}?`,
    consequence: "Their files are removed for good. One that has a writer cannot be deleted.",
    verb: "Delete",
    done: `Deleted ${plural(rows.length, "volume")}`,
    rows,
    nameOf: fullNameOf,
    run: remove,
    isDanger: true,
  });
}

export function volumesPage({ signal }) {
  const refreshing = (action, about) => () => action(about).then(view.refresh);

  function actions(volume) {
    const off = needs("member");
    const inUse =
      off ??
      (volume.writer_id && `${writerOf(volume)} writes to it. Deleting that sandbox saves and frees it.`);
    const items = [
      { label: "New sandbox with it", icon: "plus", off, run: () => newSandboxWith(volume) },
      { label: "Enlarge", icon: "disk", off: inUse, run: refreshing(enlarge, volume) },
      volume.writer_id && {
        label: "Release",
        icon: "leave",
        isDanger: true,
        off,
        run: refreshing(release, volume),
      },
      { label: "Delete", icon: "trash", isDanger: true, off: inUse, run: refreshing(askToRemove, volume) },
    ];
    return menu(`Actions for ${fullNameOf(volume)}`, items.filter(Boolean), { key: volume.id });
  }

  const columns = [
    [
      "Name",
      (volume) => [
        detailsButton(volume.name, volume.id, () => factsOf(volume)),
        volume.failure && h("small.failure", { title: volume.failure }, `Save failed: ${volume.failure}`),
      ],
      "grow lines",
    ],
    ["Project", ({ project }) => project ?? "–", "clip muted optional"],
    ["Writer", (volume) => writerLink(volume) || "–", "clip muted optional"],
    ["Stored", ({ stored_bytes: size }) => (size === null ? "–" : bytes(size)), "muted end optional"],
    ["Size", (volume) => mebibytes(volume.size_mib), "end"],
    ["Saved", (volume) => (volume.saved_at ? when(volume.saved_at) : "Never"), "muted optional"],
    ["", actions, "end"],
  ];
  const table = selectable({
    nameOf: fullNameOf,
    actions: (rows) => [
      {
        label: "Delete",
        icon: "trash",
        isDanger: true,
        off: needs("member"),
        run: refreshing(removeSeveral, rows),
      },
    ],
  });
  const view = filteredList({
    signal,
    load: () => list("volumes"),
    searchLabel: "Search by name, writer or id",
    textsOf,
    groups: GROUPS,
    draw: (rows, place) => table("Volumes", columns, rows, place),
    none: () =>
      empty(
        "disk",
        "No volumes yet",
        "One sandbox at a time writes to a volume, and any number can read it. Make one here, or from a shell:",
        copyable("space volume create data"),
      ),
  });
  const create = button("New volume", refreshing(newVolume), {
    icon: "plus",
    look: "primary",
    off: needs("member"),
    "aria-keyshortcuts": "n",
  });
  return h(
    "div.stack",
    {},
    pageHead("Volumes", "Files that outlive the sandboxes that mount them.", create),
    view,
  );
}
