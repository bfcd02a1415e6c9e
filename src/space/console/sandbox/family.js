// The tree of a sandbox's forks and checkpoints, from its first ancestor.

import { call, list, operate } from "../core/api.js";
import { h } from "../core/dom.js";
import { bytes, count, nameOf, plural, when } from "../core/format.js";
import { needs } from "../core/session.js";
import { card, chip, footnote } from "../ui/blocks.js";
import { badge, menu } from "../ui/controls.js";
import { confirm } from "../ui/dialog.js";
import { icon } from "../ui/icons.js";
import { live } from "../ui/live.js";
import { rowLink } from "../ui/table.js";
import { toast } from "../ui/toast.js";
import { create } from "./create.js";

const MOST = 5000;
const MOST_CHILDREN = 100;
const MOST_INDENTS = 16;

export function familyTab(box, signal) {
  function checkpointActions({ id, name, parent }) {
    async function rollBack() {
      await operate("POST", `${box.path}:rollback`, { snapshot_name: id });
      toast(`Rolled back to ${name}`);
    }
    const remove = () => call("DELETE", `snapshots/${id}`).then(view.refresh);
    return [
      { label: "New sandbox from it", icon: "plus", run: () => create({ snapshot: id }) },
      parent.id === box.id && {
        label: "Roll back to it",
        icon: "undo",
        run: () =>
          confirm(
            `Roll back to ${name}?`,
            "All that the sandbox has done since is lost.",
            "Roll back",
            rollBack,
          ),
      },
      {
        label: "Delete",
        icon: "trash",
        isDanger: true,
        run: () =>
          confirm(`Delete ${name}?`, "Sandboxes that were made from it are not affected.", "Delete", remove),
      },
    ]
      .filter(Boolean)
      .map((item) => ({ ...item, off: needs("member") }));
  }

  function content(node) {
    if (node.omitted) return h("span.muted", {}, `and ${count(node.omitted)} more`);
    const made = h("span.muted.last.optional", {}, when(node.created_at));
    if (!node.state) {
      const actions = menu(`Actions for ${node.name}`, checkpointActions(node), { key: node.id });
      return [
        icon("flag"),
        h("b", {}, node.name),
        h("span.muted.optional", {}, `checkpoint, ${bytes(node.size_bytes ?? 0)}`),
        made,
        h("span.slot", {}, actions),
      ];
    }
    const isDeleted = node.state === "deleted";
    const name =
      isDeleted && !node.created_at
        ? h("span.muted", {}, nameOf(node))
        : rowLink(`#/sandboxes/${node.id}/${isDeleted ? "timeline" : "tree"}`, nameOf(node));
    const isFork = node.parent_id && !node.checkpoint_id;
    return [
      icon(isFork ? "fork" : "box"),
      name,
      badge(node.state),
      node.id === box.id && chip("This one"),
      made,
      h("span.slot"),
    ];
  }

  function row({ node, guides }) {
    const lines = guides.slice(-MOST_INDENTS).map((guide) => h(`i.guide.${guide}`));
    return h(
      "li",
      { "aria-level": guides.length + 1, "aria-current": node.id === box.id },
      lines,
      content(node),
    );
  }

  function render({ data, hasMore }) {
    const { root, hidden } = treeOf(data, box.id);
    return card(
      h("ul.tree", { "aria-label": "Forks and checkpoints" }, flattened(root).map(row)),
      !root.children.length &&
        footnote(
          "It has no forks or checkpoints yet. A fork is a running copy, and a checkpoint a state to come back to.",
        ),
      hidden > 0 &&
        footnote(
          `Not shown: ${plural(hidden, "deleted sandbox", "deleted sandboxes")} that left nothing behind.`,
        ),
      hasMore && footnote(`These are the family's oldest ${count(MOST)}.`),
    );
  }

  const view = live({ signal, everyMs: 3000, load: () => list(`${box.path}/family`, {}, MOST), render });
  return view;
}

/** Relatives come oldest first, so a parent is met before its children. */
function treeOf(relatives, currentId) {
  const nodes = new Map();
  function add(fields, parent) {
    const node = { ...fields, parent, children: [] };
    nodes.set(node.id, node);
    parent?.children.push(node);
    return node;
  }
  for (const relative of relatives) {
    const node = add(
      { ...relative, id: relative.sandbox_id },
      nodes.get(relative.checkpoint_id) ?? nodes.get(relative.parent_id),
    );
    for (const checkpoint of relative.checkpoints) add(checkpoint, node);
  }
  for (let node = nodes.get(currentId); node; node = node.parent) node.leadsHere = true;
  let hidden = 0;
  for (const node of [...nodes.values()].reverse()) {
    const kept = node.children.filter((child) => child.state !== "deleted" || child.children.length);
    kept.sort((a, b) => (a.id.slice(-36) < b.id.slice(-36) ? -1 : 1));
    hidden += node.children.length - kept.length;
    node.children = kept.filter((child, index) => index < MOST_CHILDREN || child.leadsHere);
    if (kept.length > node.children.length)
      node.children.push({ omitted: kept.length - node.children.length, children: [] });
  }
  return { root: nodes.get(relatives[0].sandbox_id), hidden };
}

/** Without recursion, since a chain of forks can be thousands long. Each row has the lines to draw before it. */
function flattened(root) {
  const [rows, waiting] = [[], [{ node: root, guides: [] }]];
  while (waiting.length) {
    const { node, guides } = rows[rows.push(waiting.pop()) - 1];
    const above = guides
      .slice(-MOST_INDENTS)
      .map((guide) => (guide === "tee" || guide === "pipe" ? "pipe" : "gap"));
    node.children
      .toReversed()
      .forEach((child, index) => waiting.push({ node: child, guides: [...above, index ? "tee" : "corner"] }));
  }
  return rows;
}
