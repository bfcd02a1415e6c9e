// The list of sandboxes. It reads them all once, and then only those that lifecycle events name.

import { onParams, param, setParams } from "../core/address.js";
import { get, list } from "../core/api.js";
import { fill, h } from "../core/dom.js";
import { MIB, bytes, count, nameOf, shortId, when } from "../core/format.js";
import { matcher } from "../core/search.js";
import { can, needs } from "../core/session.js";
import { follow } from "../core/stream.js";
import { actionsFor } from "../sandbox/actions.js";
import { bulkActionsFor } from "../sandbox/bulk.js";
import { newSandbox } from "../sandbox/create.js";
import { card, footnote, pageHead } from "../ui/blocks.js";
import { badge, button, choice, copyable, menu, search } from "../ui/controls.js";
import { live } from "../ui/live.js";
import { selectable } from "../ui/selection.js";
import { empty } from "../ui/states.js";
import { rowLink } from "../ui/table.js";

const MOST = 10_000;
// Past this many changes at once, reading the list again costs less.
const FEW = 8;
// That is work for the server, so the longer the list, the rarer it is.
const REST_MS_PER_ROW = 3;
const GROUPS = {
  All: () => true,
  Running: (state) => state === "running",
  Paused: (state) => state === "paused",
  Suspended: (state) => state === "suspended",
  Ended: (state) => state === "stopped" || state === "failed",
};

const COLUMNS = [
  [
    "Name",
    (sandbox) => [
      rowLink(`#/sandboxes/${sandbox.id}`, nameOf(sandbox)),
      sandbox.name && h("code.aside.optional", {}, shortId(sandbox.id)),
    ],
    "grow",
  ],
  ["State", (sandbox) => badge(sandbox.state)],
  ["Template", (sandbox) => h("span", { title: sandbox.template }, sandbox.template), "clip optional"],
  [
    "Size",
    ({ effective_resources: size }) => `${size.vcpu} vCPU · ${bytes(size.memory_mib * MIB)}`,
    "muted optional",
  ],
  [
    "Runtime",
    (sandbox) => h("span", { title: sandbox.isolation_description }, sandbox.runtime),
    "muted optional",
  ],
  ["Created", (sandbox) => when(sandbox.created_at), "muted optional"],
];

export function sandboxesPage({ signal }) {
  const [changed, place, groups] = [new Set(), { page: 0 }, h("div")];
  let restsUntil = 0;
  let known, timer;

  async function load() {
    const ids = [...changed];
    const before = known;
    changed.clear();
    known = null; // So that a failure is followed by a whole read.
    if (!before || !ids.length || ids.length > FEW) {
      known = await list("sandboxes", {}, MOST);
      restsUntil = Date.now() + known.data.length * REST_MS_PER_ROW;
      return known;
    }
    const gone = (error) => (error.status === 404 ? [] : Promise.reject(error));
    const fresh = (await Promise.all(ids.map((id) => get(`sandboxes/${id}`).catch(gone)))).flat();
    const data = [...before.data.filter(({ id }) => !ids.includes(id)), ...fresh];
    return (known = { ...before, data: data.sort((a, b) => (a.id < b.id ? 1 : -1)) });
  }

  function refreshSoon(id) {
    if (id) changed.add(id);
    timer ??= setTimeout(() => {
      timer = null;
      if (changed.size > FEW && Date.now() < restsUntil) refreshSoon();
      else if (changed.size) view.refresh();
    }, 250);
  }

  onParams(signal, () => {
    place.page = 0;
    view.redraw();
  });

  // A rename makes no lifecycle event, so a row is also read again after each of its actions.
  function actions(sandbox) {
    const items = actionsFor(sandbox, () => refreshSoon(sandbox.id));
    return menu(`Actions for ${nameOf(sandbox)}`, items, { key: sandbox.id });
  }

  const columns = [...COLUMNS, ["", actions, "end"]];
  const table = selectable({ nameOf, actions: bulkActionsFor });

  function render({ data, hasMore }) {
    const group = Object.keys(GROUPS).find((name) => name.toLowerCase() === param("state")) ?? "All";
    const matches = matcher(param("q"));
    const found = data.filter((sandbox) => matches(textsOf(sandbox), sandbox.metadata));
    const inGroup = (name) => found.filter(({ state }) => GROUPS[name](state));
    const options = Object.keys(GROUPS).map((name) => [
      name,
      [name, h("small", {}, count(inGroup(name).length))],
    ]);
    fill(
      groups,
      choice("State", options, group, (name) => setParams({ state: name === "All" ? "" : name.toLowerCase() })),
    );
    // Even with no rows, so that they leave the selection.
    const rows = table("Sandboxes", columns, inGroup(group), place);
    if (!data.length) {
      const text = "A sandbox is a machine of its own for an agent's code. Make one here, or from a shell:";
      return card(empty("box", "No sandboxes yet", text, copyable("space create --name first")));
    }
    if (!inGroup(group).length)
      return card(empty("search", "Nothing matches", "Try another search or state. KEY=VALUE must match metadata exactly."));
    const more = `These are the newest ${count(MOST)}. The command line and the API list them all.`;
    return card(rows, hasMore && footnote(more));
  }

  const view = live({ signal, everyMs: 60_000, load, render });
  follow("lifecycle-events", {
    query: { after: "now" },
    signal,
    onOpen: view.refresh,
    onProblem: view.refresh,
    onEvent: (event) => refreshSoon(event.sandbox_id),
  });

  const create = button("New sandbox", () => newSandbox(), {
    icon: "plus",
    look: "primary",
    off: needs("member"),
    "aria-keyshortcuts": "n",
  });
  const finder = search("Search by name, id or KEY=VALUE", signal);
  return h(
    "div.stack",
    {},
    pageHead("Sandboxes", `Every sandbox of the ${can("admin") ? "organization" : "project"}, as it changes.`, create),
    h("div.toolbar", {}, finder, groups),
    view,
  );
}

const textsOf = ({ id, name, template, state, node }) => [id, shortId(id), name, template, state, node];
