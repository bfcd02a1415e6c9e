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

const TABS = {
  overview: ["Overview", overviewTab],
  terminal: ["Terminal", terminalTab],
  files: ["Files", filesTab],
  processes: ["Processes", processesTab],
  egress: ["Egress", egressTab],
  operations: ["Operations", operationsTab],
  tree: ["Forks and checkpoints", familyTab],
};

export function sandboxPage({ id, signal }) {
  // What the tabs share. It tells of a new `state`.
  const box = Object.assign(new EventTarget(), {
    id,
    path: `sandboxes/${id}`,
    sandbox: null,
    refresh: () => head.refresh(),
  });
  const [nav, panel, kept] = [h("nav.tabs", { "aria-label": "Sandbox" }), h("div"), h("div")];
  const lower = h("div.stack", { hidden: true }, nav, h("div", {}, panel, kept));
  let tab, tabLife;

  function render(sandbox) {
    const before = box.sandbox;
    lower.hidden = !sandbox;
    if (!sandbox) {
      tabLife?.abort();
      const back = h("a", { href: "#/" }, "Back to the list");
      return card(
        empty(
          "box",
          "There is no such sandbox",
          "It has been deleted, or it is another organization's.",
          back,
        ),
      );
    }
    box.sandbox = sandbox;
    if (!before) showTab(tab);
    else if (before.state !== sandbox.state) box.dispatchEvent(new Event("state"));
    setTitle(nameOf(sandbox));
    const action = ({ label, run, icon, isDanger }) =>
      button(label, run, { icon, look: isDanger ? "danger square" : "" });
    const title = h(
      "div.title",
      {},
      h("h1", { title: nameOf(sandbox) }, nameOf(sandbox)),
      badge(sandbox.state),
    );
    return [
      h(
        "header.page-head",
        {},
        h("div", {}, title, copyable(id)),
        h("div.actions", {}, actionsFor(sandbox, box.refresh).map(action)),
      ),
      ["failed", "stopped"].includes(sandbox.state) &&
        h("p.notice", {}, capital(sandbox.conditions[0].message)),
    ];
  }

  function showTab(wanted) {
    tab = Object.hasOwn(TABS, wanted) ? wanted : "overview";
    if (!box.sandbox) return;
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
    fill(nav, Object.entries(TABS).map(link));
    tabLife?.abort();
    tabLife = new AbortController();
    // The terminal lasts as long as the page.
    kept.hidden = tab !== "terminal";
    fill(panel, kept.hidden && TABS[tab][1](box, AbortSignal.any([signal, tabLife.signal])));
    if (!kept.hidden && !kept.firstChild) fill(kept, terminalTab(box, signal));
    if (!kept.hidden) kept.firstChild.enter?.();
  }

  const load = () => get(box.path).catch((error) => (error.status === 404 ? null : Promise.reject(error)));
  const head = live({ signal, everyMs: 1000, load, render });
  return Object.assign(h("div.stack", {}, h("a.back", { href: "#/" }, "← Sandboxes"), head, lower), {
    showTab,
  });
}
