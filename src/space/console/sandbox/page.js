// One sandbox: its head, and its tabs.

import { get } from "../core/api.js";
import { fill, h } from "../core/dom.js";
import { capital, nameOf } from "../core/format.js";
import { card, setTitle } from "../ui/blocks.js";
import { badge, button, copyable } from "../ui/controls.js";
import { live } from "../ui/live.js";
import { empty } from "../ui/states.js";
import { actionsFor } from "./actions.js";
import { egressTab } from "./egress.js";
import { familyTab } from "./family.js";
import { filesTab } from "./files.js";
import { operationsTab } from "./operations.js";
import { overviewTab } from "./overview.js";
import { processesTab } from "./processes.js";
import { terminalTab } from "./terminal.js";
import { timelineTab } from "./timeline/tab.js";

const TABS = {
  overview: ["Overview", overviewTab],
  timeline: ["Timeline", timelineTab],
  terminal: ["Terminal", terminalTab],
  files: ["Files", filesTab],
  processes: ["Processes", processesTab],
  egress: ["Egress", egressTab],
  operations: ["Operations", operationsTab],
  tree: ["Forks and checkpoints", familyTab],
};
const TABS_ONCE_DELETED = { timeline: TABS.timeline, operations: TABS.operations };

const unlessMissing = (request) =>
  request.catch((error) => (error.status === 404 ? null : Promise.reject(error)));

export function sandboxPage({ id, signal }) {
  // What the tabs share. It tells of a new `state`.
  const box = Object.assign(new EventTarget(), {
    id,
    path: `sandboxes/${id}`,
    sandbox: null,
    refresh: () => head.refresh(),
  });
  const [nav, panel] = [h("nav.tabs", { "aria-label": "Sandbox" }), h("div")];
  const lower = h("div.stack", { hidden: true }, nav, panel);
  let wantedTab, tabLife;

  /** A deleted sandbox is shown for as long as one of its logs is kept. */
  async function load() {
    if (box.sandbox?.state === "deleted") return box.sandbox;
    const sandbox = await unlessMissing(get(box.path));
    if (sandbox) return sandbox;
    const remains =
      (await unlessMissing(get(`${box.path}/lifecycle-events`, { limit: 1 }))) ??
      (await get("egress-events", { sandbox_id: id, limit: 1 })).data[0];
    return remains ? { id, name: box.sandbox?.name, state: "deleted" } : null;
  }

  function render(sandbox) {
    const before = box.sandbox;
    lower.hidden = !sandbox;
    if (!sandbox) {
      tabLife?.abort();
      setTitle("No such sandbox");
      const text = "It was deleted long ago, or it is another project's.";
      return card(empty("box", "There is no such sandbox", text, h("a", { href: "#/" }, "Back to the list")));
    }
    box.sandbox = sandbox;
    const isDeleted = sandbox.state === "deleted";
    if (!before || isDeleted) showTab(wantedTab);
    else if (before.state !== sandbox.state) box.dispatchEvent(new Event("state"));
    setTitle(nameOf(sandbox));
    const action = ({ label, run, icon, isDanger, off }) =>
      button(label, run, { icon, off, look: isDanger ? "danger square" : "" });
    const title = h(
      "div.title",
      {},
      h("h1", { title: nameOf(sandbox) }, nameOf(sandbox)),
      badge(sandbox.state),
    );
    const isOnRequest = sandbox.conditions?.some(({ reason }) => reason === "stopped_on_request");
    return [
      h(
        "header.page-head",
        {},
        h("div", {}, title, copyable(id)),
        !isDeleted && h("div.actions", {}, actionsFor(sandbox, box.refresh).map(action)),
      ),
      ["failed", "stopped"].includes(sandbox.state) &&
        !isOnRequest &&
        h("p.notice", {}, capital(sandbox.conditions[0].message)),
    ];
  }

  function showTab(wanted) {
    wantedTab = wanted;
    if (!box.sandbox) return;
    const tabs = box.sandbox.state === "deleted" ? TABS_ONCE_DELETED : TABS;
    const tab = Object.hasOwn(tabs, wanted) ? wanted : Object.keys(tabs)[0];
    const link = ([name, [label]], index) =>
      h(
        "a",
        {
          href: `#/sandboxes/${id}/${name}`,
          "data-key": name,
          "aria-current": name === tab ? "page" : null,
          "aria-keyshortcuts": index + 1,
        },
        label,
      );
    fill(nav, Object.entries(tabs).map(link));
    // On a phone, not all the tabs fit.
    const current = nav.querySelector("[aria-current]");
    nav.scrollLeft = current.offsetLeft - nav.offsetLeft - (nav.clientWidth - current.offsetWidth) / 2;
    tabLife?.abort();
    tabLife = new AbortController();
    fill(panel, tabs[tab][1](box, AbortSignal.any([signal, tabLife.signal])));
  }

  const head = live({ signal, everyMs: 1000, load, render });
  return Object.assign(h("div.stack", {}, h("a.back", { href: "#/" }, "← Sandboxes"), head, lower), {
    showTab,
  });
}
