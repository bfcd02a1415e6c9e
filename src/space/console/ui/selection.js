// A table whose rows can be selected, to act on several at once.

import { fill, h } from "../core/dom.js";
import { count } from "../core/format.js";
import { button } from "./controls.js";
import { table } from "./table.js";

/** Returns a function like `table`, which keeps the selection over redraws. `actions(rows)` gives items like a
 * menu's. A row that leaves the table, as by a search, leaves the selection, so nothing hidden is acted on. */
export function selectable({ nameOf, actions, idOf = (row) => row.id }) {
  let chosen = new Set();

  return function selectableTable(label, columns, rows, place = { page: 0 }) {
    chosen = new Set(rows.map(idOf).filter((id) => chosen.has(id)));
    const element = h("div");

    function set(some, isOn) {
      for (const row of some) chosen[isOn ? "add" : "delete"](idOf(row));
      draw();
    }

    function checkbox(name, key, some) {
      const on = some.filter((row) => chosen.has(idOf(row))).length;
      const change = (event) => set(some, event.target.checked);
      const input = h("input", { type: "checkbox", "aria-label": name, "data-key": `select ${key}`, change });
      Object.assign(input, { checked: on > 0 && on === some.length, indeterminate: on > 0 && on < some.length });
      return h("label", {}, input);
    }

    function bar() {
      const selected = rows.filter((row) => chosen.has(idOf(row)));
      const action = ({ label, run, icon, off, isDanger }) =>
        button(label, run, { icon, off, look: isDanger ? "small danger" : "small", key: `selected ${label}` });
      const change = (text, isOn) => button(text, () => set(rows, isOn), { look: "small quiet", key: "select all" });
      return h(
        "div.selection",
        { role: "group", "aria-label": "Selected", "aria-keyshortcuts": "b", tabindex: -1, "data-key": "selected" },
        h(
          "div.actions",
          {},
          h("b", {}, `${count(selected.length)} selected`),
          selected.length < rows.length && change(`Select all ${count(rows.length)}`, true),
          change("Clear", false),
        ),
        h("div.actions", {}, actions(selected).map(action)),
      );
    }

    function draw() {
      const boxes = [
        (shown) => checkbox("Select this page", "all", shown),
        (row) => checkbox(`Select ${nameOf(row)}`, idOf(row), [row]),
        "check",
      ];
      return fill(element, table(label, [boxes, ...columns], rows, place), chosen.size > 0 && bar());
    }
    return draw();
  };
}
