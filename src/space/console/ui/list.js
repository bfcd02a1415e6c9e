// A page's live list of records, with its search and its group in the address.

import { onParams, param, setParams } from "../core/address.js";
import { fill, h } from "../core/dom.js";
import { count } from "../core/format.js";
import { matcher } from "../core/search.js";
import { card, chip, facts, footnote } from "./blocks.js";
import { button, choice, search } from "./controls.js";
import { dialog } from "./dialog.js";
import { live } from "./live.js";
import { empty } from "./states.js";

/** `load` gives what the API's `list` does, and is called again when the parameter `loadsBy` changes. `groups` are a
 * value for the address, a label and a test; the first is the default. `draw(rows, place)` makes the table, and
 * `none()` stands in for it if there are no records at all. The parameter `project` keeps that project's.
 * The element has the method `refresh`. */
export function filteredList({ signal, load, loadsBy, searchLabel, textsOf, groups, tools, draw, none }) {
  const [place, chooser, project] = [{ page: 0 }, h("div", { hidden: !groups }), h("div")];
  let loadedBy = param(loadsBy);

  function inChosenGroup(rows) {
    const [chosen, , isIn] = groups.find(([value]) => value === param("show")) ?? groups[0];
    const option = ([value, label, test]) => [
      value,
      [label, h("small", {}, count(rows.filter(test).length))],
    ];
    fill(
      chooser,
      choice("Show", groups.map(option), chosen, (show) => setParams({ show })),
    );
    return rows.filter(isIn);
  }

  function render({ data, hasMore, refusal }) {
    const clear = () => setParams({ project: "" });
    fill(project, param("project") && filterChip(`Project ${param("project")}`, "Show every project", clear));
    if (refusal) return refused(refusal);
    const matches = matcher(param("q"));
    const found = data.filter((row) => matches(textsOf(row)) && [row.project, ""].includes(param("project")));
    const shown = groups ? inChosenGroup(found) : found;
    // Drawn even without rows, so that it forgets what was selected.
    const drawn = draw(shown, place);
    if (!data.length) return card(none());
    return card(
      shown.length ? drawn : empty("search", "Nothing matches", "Try another search or filter."),
      hasMore &&
        footnote(`These are the first ${count(data.length)}. The command line and the API list them all.`),
    );
  }

  const view = live({ signal, everyMs: 10_000, load: () => load().catch(asRefusal), render });
  onParams(signal, () => {
    place.page = 0;
    if (loadedBy !== (loadedBy = param(loadsBy))) view.refresh();
    view.redraw();
  });
  const toolbar = h(
    "div.toolbar",
    {},
    h("div.filters", {}, search(searchLabel, signal), tools, project),
    chooser,
  );
  return Object.assign(h("div.stack", {}, toolbar, view), { refresh: view.refresh });
}

/** For an address that asks for something wrong. `live` would keep the rows of the address before it. */
export function asRefusal(error) {
  if (![400, 404].includes(error.status)) throw error;
  return { refusal: error.message };
}

export const filterChip = (text, clearing, clear) =>
  chip(text, button(clearing, clear, { icon: "close", look: "quiet square" }));

export const refused = (why) => card(empty("warning", "This cannot be shown", why));

/** A row's name, which opens all its `facts`, as a phone has room for only a few columns. */
export function detailsButton(name, key, pairs) {
  const open = () =>
    dialog({ title: name, body: h("div.details", { tabindex: -1, autofocus: true }, facts(pairs())) });
  return button(name, open, { look: "row-link", key: `details ${key}` });
}

export const exactly = (moment) =>
  moment && new Date(moment).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "long" });
