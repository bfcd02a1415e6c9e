// Tables, which show a long list a page at a time.

import { fill, h } from "../core/dom.js";
import { count } from "../core/format.js";
import { button } from "./controls.js";

const PAGE = 50;

/** A column is a heading, a function from a row to its cell, and classes. A phone leaves out those of the class
 * `optional`. A heading may be a function of the page's rows. `place` keeps the page over redraws. */
export function table(label, columns, rows, place = { page: 0 }) {
  const element = h("div");
  const line = (row) =>
    h(
      "tr",
      {},
      columns.map(([, cell, look]) => h("td", { class: look }, cell(row))),
    );
  function heading([title, , look], shown) {
    const content = typeof title === "function" ? title(shown) : title;
    return h("th", { scope: "col", class: look }, content || h("span.unseen", {}, "Actions"));
  }

  function turn(step) {
    const last = Math.max(Math.ceil(rows.length / PAGE) - 1, 0);
    place.page = Math.max(Math.min(place.page + step, last), 0);
    const [from, to] = [place.page * PAGE, Math.min((place.page + 1) * PAGE, rows.length)];
    const turner = (text, by, isAtEnd) =>
      button(text, () => turn(by), { look: "small", key: `${label} ${text}`, "aria-disabled": isAtEnd });
    const shown = rows.slice(from, to);
    const headings = columns.map((column) => heading(column, shown));
    const head = h("thead", {}, h("tr", {}, headings));
    return fill(
      element,
      h(
        "div.scroller",
        {},
        h("table", { "aria-label": label }, head, h("tbody", {}, shown.map(line))),
      ),
      last > 0 &&
        h(
          "div.pager",
          {},
          h("span", {}, `${count(from + 1)}–${count(to)} of ${count(rows.length)}`),
          turner("Previous", -1, place.page === 0),
          turner("Next", 1, place.page === last),
        ),
    );
  }
  return turn(0);
}

/** The link that j and k stop at. */
export const rowLink = (href, ...children) => h("a.row-link", { href, "data-key": href }, children);
