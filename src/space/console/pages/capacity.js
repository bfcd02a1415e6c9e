// An operator's view of warm pools and nodes.

import { onParams, param } from "../core/address.js";
import { get } from "../core/api.js";
import { h } from "../core/dom.js";
import { matcher } from "../core/search.js";
import { needs } from "../core/session.js";
import { nodeColumns } from "../operator/nodes.js";
import { newPool, poolColumns } from "../operator/pools.js";
import { operatorsOnly } from "../ui/administration.js";
import { card, cardHead, pageHead } from "../ui/blocks.js";
import { button, search } from "../ui/controls.js";
import { live } from "../ui/live.js";
import { empty } from "../ui/states.js";
import { table } from "../ui/table.js";

export function capacityPage({ signal }) {
  const head = (action) =>
    pageHead("Pools and nodes", "Sandboxes that are kept ready, and the hosts that run them.", action);
  if (needs("operator")) return operatorsOnly(head());
  const places = [{ page: 0 }, { page: 0 }];

  function render([{ data: allPools }, { data: allNodes }]) {
    const matches = matcher(param("q"));
    const pools = allPools.filter((pool) => matches([pool.organization, pool.template, pool.runtime]));
    const nodes = allNodes.filter((node) => matches([node.name, node.state, node.address, ...node.runtimes]));
    const noNodes = allNodes.length
      ? empty("search", "No node matches", "Try another search.")
      : empty("server", "No nodes", "No host has joined this cluster yet.");
    const noPools = allPools.length
      ? empty("search", "No pool matches", "Try another search.")
      : empty(
          "layers",
          "No warm pools",
          "A pool keeps sandboxes started, so that a create only has to claim one.",
        );
    return [
      card(
        cardHead("Warm pools"),
        pools.length
          ? table("Pools", poolColumns(allNodes.length > 1, view.refresh), pools, places[0])
          : noPools,
      ),
      card(
        cardHead("Nodes"),
        nodes.length ? table("Nodes", nodeColumns(allNodes, view.refresh), nodes, places[1]) : noNodes,
      ),
    ];
  }

  const view = live({ signal, everyMs: 3000, load: () => Promise.all([get("pools"), get("nodes")]), render });
  onParams(signal, () => {
    for (const place of places) place.page = 0;
    view.redraw();
  });
  const add = button("New pool", () => newPool().then(view.refresh), {
    icon: "plus",
    look: "primary",
    off: needs("admin"),
    "aria-keyshortcuts": "n",
  });
  return h("div.stack", {}, head(add), h("div.toolbar", {}, search("Search pools and nodes", signal)), view);
}
