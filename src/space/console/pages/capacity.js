// An operator's view of warm pools and nodes.

import { call, get } from "../core/api.js";
import { h } from "../core/dom.js";
import { MIB, bytes, count, percent, when } from "../core/format.js";
import { can, session } from "../core/session.js";
import { sizeFields, templateOptions } from "../sandbox/create.js";
import { card, cardHead, meter, pageHead } from "../ui/blocks.js";
import { badge, button, menu } from "../ui/controls.js";
import { confirm, dialog, field, numbers } from "../ui/dialog.js";
import { live } from "../ui/live.js";
import { empty } from "../ui/states.js";
import { table } from "../ui/table.js";

const sizeField = (value) =>
  field("Sandboxes to keep ready", "size", {
    type: "number",
    min: 0,
    required: true,
    value,
    hint: "On each host; on Kubernetes, in all.",
  });
const gauge = (label, used, most, text) => h("span.gauge", {}, meter(label, used, most), text);

export function capacityPage({ signal }) {
  const head = (...actions) =>
    pageHead("Pools and nodes", "Sandboxes that are kept ready, and the hosts that run them.", actions);
  if (!session.identity.is_operator) {
    return h(
      "div.stack",
      {},
      head(),
      card(empty("lock", "For operators", "Sign in with an operator's key to see this.")),
    );
  }
  const places = [{ page: 0 }, { page: 0 }];
  const setPool = (body) => call("PUT", "pools", { body }).then(view.refresh);

  async function addPool() {
    const body = [
      field("Template", "template", { options: await templateOptions() }),
      sizeFields(),
      sizeField(2),
    ];
    const submit = (values) =>
      setPool({ template: values.template, ...numbers(values, "vcpu", "memory_mib", "size") });
    return dialog({ title: "New pool", body, verb: "Create", submit });
  }

  function poolActions({ template, runtime, vcpu, memory_mib, disk_mib, size, source }) {
    const which = { template, runtime, vcpu, memory_mib, disk_mib };
    const resize = () =>
      dialog({
        title: `Resize the pool of ${template}`,
        body: sizeField(size),
        verb: "Resize",
        submit: (values) => setPool({ ...which, size: Number(values.size) }),
      });
    const remove = () => call("DELETE", "pools", { query: which }).then(view.refresh);
    const items = [
      { label: "Resize", icon: "layers", run: resize },
      source === "api" && {
        label: "Delete",
        icon: "trash",
        isDanger: true,
        run: () =>
          confirm(
            `Delete the pool of ${template}?`,
            "If the settings have this pool too, it gets their size again.",
            "Delete",
            remove,
          ),
      },
    ];
    return (
      can("admin") &&
      menu(`Actions for the pool of ${template}`, items.filter(Boolean), { key: JSON.stringify(which) })
    );
  }

  function nodeActions({ name, state, address }) {
    const ask = (verb) => () => call("POST", `nodes/${encodeURIComponent(name)}:${verb}`).then(view.refresh);
    const items = [
      state === "ready" && { label: "Cordon", icon: "pause", run: ask("cordon") },
      state !== "ready" && { label: "Uncordon", icon: "play", run: ask("uncordon") },
      {
        label: "Drain",
        icon: "moon",
        isDanger: true,
        run: () =>
          confirm(
            `Drain ${name}?`,
            "It takes no new sandboxes, and those that it has are suspended.",
            "Drain",
            ask("drain"),
          ),
      },
    ];
    // The one host of a server that is no cluster has no address, and cannot be cordoned.
    return can("admin") && address && menu(`Actions for ${name}`, items.filter(Boolean));
  }

  const shape = (pool) =>
    [pool.runtime, pool.vcpu && `${pool.vcpu} vCPU`, pool.memory_mib && bytes(pool.memory_mib * MIB)]
      .filter(Boolean)
      .join(" · ");
  const named = (name, note) => [h("b", {}, name), note && h("small", { title: note }, note)];
  const poolColumns = [
    ["Template", (pool) => named(pool.template, pool.problem ?? shape(pool)), "grow lines"],
    ["Ready", (pool) => gauge("Ready", pool.ready, pool.size, `${pool.ready} of ${pool.size}`)],
    [
      "Hit rate, last hour",
      ({ hit_rate: rate, hits, misses }) =>
        rate === null
          ? "–"
          : [percent(rate), h("span.aside", {}, `${count(hits)} of ${count(hits + misses)}`)],
    ],
    ["Set by", (pool) => (pool.source === "api" ? "API" : "Settings"), "muted"],
    ["", poolActions, "end"],
  ];
  const nodeColumns = [
    ["Name", (node) => named(node.name, node.problem ?? node.address), "grow lines"],
    ["State", (node) => badge(node.state)],
    [
      "Memory",
      ({ used_mib: used, capacity_mib: most }) =>
        gauge("Memory", used ?? 0, most, `${bytes(used * MIB)} of ${bytes(most * MIB)}`),
    ],
    ["Promised", (node) => bytes(node.committed_mib * MIB), "end"],
    ["Sandboxes", (node) => count(node.sandboxes), "end"],
    ["Runtimes", (node) => node.runtimes.join(", "), "muted"],
    ["Heard", (node) => when(node.heard_at), "muted"],
    ["", nodeActions, "end"],
  ];
  const view = live({
    signal,
    everyMs: 3000,
    load: () => Promise.all([get("pools"), get("nodes")]),
    render: ([{ data: pools }, { data: nodes }]) => [
      card(
        cardHead("Warm pools"),
        pools.length
          ? table("Pools", poolColumns, pools, places[0])
          : empty(
              "layers",
              "No warm pools",
              "A pool keeps sandboxes of one template started, so that a create only has to claim one.",
            ),
      ),
      card(
        cardHead("Nodes"),
        nodes.length
          ? table("Nodes", nodeColumns, nodes, places[1])
          : empty("server", "No nodes", "No host has joined this cluster yet."),
      ),
    ],
  });
  return h(
    "div.stack",
    {},
    head(
      can("admin") &&
        button("New pool", addPool, { icon: "plus", look: "primary", "aria-keyshortcuts": "n" }),
    ),
    view,
  );
}
