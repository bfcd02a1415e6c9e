// An operator's view of what takes each node's disk.

import { call, get } from "../core/api.js";
import { h } from "../core/dom.js";
import { bytes, capital, count } from "../core/format.js";
import { needs } from "../core/session.js";
import { operatorsOnly } from "../ui/administration.js";
import { card, cardHead, facts, pageHead } from "../ui/blocks.js";
import { button } from "../ui/controls.js";
import { dialog, field } from "../ui/dialog.js";
import { live } from "../ui/live.js";
import { empty } from "../ui/states.js";
import { table } from "../ui/table.js";

const COLUMNS = [
  ["Kind", ([kind]) => capital(kind.replaceAll("_", " ")), "grow"],
  ["Count", ([, files]) => count(files.count), "muted end optional"],
  ["Size", ([, files]) => bytes(files.size_bytes), "end"],
  ["Unused", ([, files]) => bytes(files.unused_bytes), "muted end"],
];

function nodeCard({ node, free_bytes: free, cached_bytes: cached, budget_bytes: budget, kinds }) {
  const summary = `${bytes(free)} free · cache ${bytes(cached)} of ${bytes(budget)}`;
  return card(
    cardHead(node, h("span.muted", {}, summary)),
    table(`Disk of ${node}`, COLUMNS, Object.entries(kinds)),
  );
}

async function collect() {
  const options = [
    ["", "Shrink each to its budget"],
    ["true", "Remove all that is not in use"],
  ];
  const body = [
    h("p.muted", {}, "This removes only what nothing needs. The server also does it by itself."),
    field("Disk caches", "empty_caches", {
      options,
      hint: "What is removed is made or fetched again, which slows the next start.",
    }),
  ];
  let removed;
  async function submit({ empty_caches: isAll }) {
    removed = await call("POST", "garbage:collect", { query: { empty_caches: isAll || undefined } });
  }
  if (!(await dialog({ title: "Collect garbage", body, verb: "Collect", submit }))) return;
  const totals = facts([
    ["From the disk caches", bytes(removed.cache_bytes)],
    ["Chunks in the object store", count(removed.chunks)],
    ...["snapshots", "volumes", "templates"].map((kind) => [capital(kind), count(removed[kind])]),
    ["Expired records", count(removed.records)],
  ]);
  dialog({ title: "Removed", body: h("div.details", {}, totals) });
}

export function disksPage({ signal }) {
  const head = (...actions) =>
    pageHead("Disks", "What takes each node's disk. Kinds can share blocks.", actions);
  if (needs("operator")) return operatorsOnly(head());
  const view = live({
    signal,
    everyMs: 30_000,
    load: () => get("disks"),
    render: ({ data }) =>
      data.length
        ? data.map(nodeCard)
        : card(empty("server", "No node answers", "Pools and nodes shows why.")),
  });
  const action = button("Collect garbage", () => collect().then(view.refresh), {
    icon: "trash",
    off: needs("admin"),
  });
  return h("div.stack", {}, head(action), view);
}
