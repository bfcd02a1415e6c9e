// Keys that work on every page. A control claims one with `aria-keyshortcuts`.

import { h } from "../core/dom.js";
import { dialog } from "./dialog.js";

export function showShortcuts(sections) {
  const keys = [
    ["Search", "/"],
    ["New, on a page that lists things", "n"],
    ["Next and previous row", "j", "k"],
    ["Select the row", "x"],
    ["Actions on the selected rows", "b"],
    ["A sandbox's tabs", "1", "9"],
    ["Leave the terminal", "Ctrl", "F6"],
    ...sections.filter(({ key }) => key).map(({ label, key }) => [`Go to ${label.toLowerCase()}`, "g", key]),
  ];
  const line = ([what, ...pressed]) =>
    h(
      "div",
      {},
      h("dt", {}, what),
      h(
        "dd",
        {},
        pressed.map((key) => [key === "9" && " to ", h("kbd", {}, key)]),
      ),
    );
  dialog({ title: "Keyboard shortcuts", body: h("dl.shortcuts", {}, keys.map(line)) });
}

export function listenForShortcuts(sections) {
  let last;
  addEventListener("keydown", (event) => {
    const isTyping = event.target.closest?.("input:not([type=checkbox]), textarea, select, dialog, .menu");
    if (isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
    const { key } = event;
    const section = last === "g" && sections.find((each) => each.key === key);
    const claimant = document.querySelector(`main [aria-keyshortcuts="${CSS.escape(key)}"]`);
    last = key;
    if (section) location.hash = `#/${section.path}`;
    else if (claimant) claimant[claimant.matches("a, button") ? "click" : "focus"]();
    else if (key === "j" || key === "k") step(key === "j" ? 1 : -1);
    else if (key === "x") event.target.closest?.("tr")?.querySelector(".check input")?.click();
    else if (key === "?") showShortcuts(sections);
    else return;
    event.preventDefault();
  });
}

function step(by) {
  const links = [...document.querySelectorAll("main .row-link")];
  const at = links.findIndex((link) => link.closest("tr, li").contains(document.activeElement));
  links[at < 0 ? 0 : at + by]?.focus();
}
