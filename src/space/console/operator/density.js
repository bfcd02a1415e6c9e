// How many sandboxes the hosts run, and in how much memory.

import { get } from "../core/api.js";
import { h } from "../core/dom.js";
import { MIB, bytes, count, plural } from "../core/format.js";
import { meter, tile } from "../ui/blocks.js";
import { live } from "../ui/live.js";

const sum = (rows, key) => rows.reduce((total, row) => total + row[key], 0);
const inMib = (mib) => bytes(mib * MIB);

async function load() {
  const [{ data: all }, { data: pools }] = await Promise.all([get("nodes"), get("pools")]);
  const nodes = all.filter(({ state }) => state !== "lost" && state !== "invited");
  return {
    nodes: nodes.length,
    sandboxes: sum(nodes, "sandboxes"),
    warm: sum(pools, "ready"),
    capacity: sum(nodes, "capacity_mib"),
    promised: sum(nodes, "committed_mib"),
    held: nodes.some(({ used_mib: used }) => used === null) ? null : sum(nodes, "used_mib"),
  };
}

function render({ nodes, sandboxes, warm, capacity, promised, held }) {
  const machines = sandboxes + warm;
  return h(
    "div.tiles",
    {},
    tile("Running or paused", count(sandboxes), `and ${count(warm)} warm, on ${plural(nodes, "node")}`),
    held === null
      ? tile("Memory held", "–", "not measured")
      : tile("Memory held", inMib(held), `of ${inMib(capacity)}`, meter("Memory held", held, capacity)),
    tile("Held by each", held && machines ? inMib(held / machines) : "–", "on average"),
    tile("Memory promised", inMib(promised), held > 0 && `${(promised / held).toFixed(1)}× what is held`),
  );
}

export const density = (signal) =>
  h(
    "section.stack",
    { "aria-label": "Density" },
    h("h2", {}, "Density, across all organizations"),
    live({ signal, everyMs: 10_000, load, render }),
  );
