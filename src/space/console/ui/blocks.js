// The pieces that pages are laid out with.

import { fill, h, printable } from "../core/dom.js";

export function setTitle(title) {
  document.title = `${printable(title)} · Space`;
}

export function pageHead(title, text, ...actions) {
  setTitle(title);
  return h(
    "header.page-head",
    {},
    h("div", {}, h("h1", {}, title), h("p", {}, text)),
    h("div.actions", {}, actions),
  );
}

export const card = (...children) => h("section.card", {}, children);

export function cardHead(title, ...aside) {
  return h("header.card-head", {}, h("h2", {}, title), h("div.actions", {}, aside));
}

/** Pairs of a name and a value. Those without a value are left out. */
export function facts(pairs) {
  return h(
    "dl.facts",
    {},
    pairs.map(([name, value]) => value && h("div", {}, h("dt", {}, name), h("dd", {}, value))),
  );
}

export function tile(label, value, note, ...more) {
  return h(
    "div.card.tile",
    {},
    h("span.muted", {}, label),
    h("p", {}, h("b", {}, value), h("small", {}, note)),
    more,
  );
}

export function meter(label, used, most) {
  const bar = h("i");
  bar.style.width = `${Math.min(used / most || 0, 1) * 100}%`;
  return h(
    "span.meter",
    { role: "meter", "aria-label": label, "aria-valuenow": used, "aria-valuemax": most },
    bar,
  );
}

/** A bar that stays hidden until its `set(done, total, text)`. */
export function progress(label) {
  const [bar, note] = [h("i"), h("small")];
  const track = h("span.meter", { role: "progressbar", "aria-label": label }, bar);
  const element = h("div.progress", { hidden: true }, track, note);
  function set(done, total, text) {
    const share = total ? Math.min(done / total, 1) : 1;
    track.ariaValueNow = Math.floor(share * 100);
    bar.style.width = `${share * 100}%`;
    fill(note, text);
    element.hidden = false;
  }
  return Object.assign(element, { set });
}

export const chip = (...children) => h("span.chip", {}, children);

/** Nothing if there are no `texts`. `more` gives what follows each one in its chip. */
export const chips = (texts, more) =>
  texts.length > 0 &&
  h(
    "div.chips",
    {},
    texts.map((text) => chip(text, more?.(text))),
  );

export const footnote = (text) => h("p.footnote", {}, text);
