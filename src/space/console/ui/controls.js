// Buttons, menus and the other things that are pressed.

import { onParams, param, setParams } from "../core/address.js";
import { h } from "../core/dom.js";
import { capital } from "../core/format.js";
import { icon } from "./icons.js";
import { attempt, toast } from "./toast.js";

/** `look` is classes: primary, quiet, danger, small, or square for the icon alone. It is busy while `run` runs.
 * `off` is why it cannot be used. It keeps its place in the tab order then, and says so when it is pressed. */
export function button(label, run, { icon: name, look = "", key = label, off, ...attributes } = {}) {
  const isBare = look.includes("square");
  async function click() {
    if (off) return toast(off);
    if (element.ariaBusy) return;
    element.ariaBusy = "true";
    await attempt(() => run(element)).finally(() => (element.ariaBusy = null));
  }
  const named = isBare && { "aria-label": label, title: label };
  const reason = off && { "aria-disabled": true, "aria-description": off, title: off };
  const element = h(
    ["button", ...look.split(" ").filter(Boolean)].join("."),
    { type: "button", "data-key": key, click, ...named, ...reason, ...attributes },
    name && icon(name),
    !isBare && label,
  );
  return element;
}

/** Each item has a `label`, an `icon`, what to `run`, and perhaps why it is `off`. The list is the body's, so a
 * redraw leaves it open. */
export function menu(label, items, { key = label } = {}) {
  function open(opener) {
    const choose = (item) => () => {
      list.hidePopover();
      return item.run();
    };
    const entries = items.map((item) =>
      button(item.label, choose(item), {
        icon: item.icon,
        off: item.off,
        look: item.isDanger ? "quiet danger" : "quiet",
        role: "menuitem",
      }),
    );
    function keydown(event) {
      const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
      if (event.key === "Tab") list.hidePopover();
      if (!step) return;
      event.preventDefault();
      entries.at((entries.indexOf(document.activeElement) + step) % entries.length).focus();
    }
    const toggle = (event) => event.newState === "closed" && list.remove();
    const list = h(
      "div.menu",
      { popover: true, role: "menu", "aria-label": label, keydown, toggle },
      entries,
      [...new Set(items.map((item) => item.off))].map((why) => why && h("small", {}, why)),
    );
    entries[0].autofocus = true;
    document.body.append(list);
    list.showPopover();
    const { right, top, bottom } = opener.getBoundingClientRect();
    const fitsBelow = bottom + list.offsetHeight + 8 < innerHeight;
    list.style.top = `${scrollY + (fitsBelow ? bottom + 4 : Math.max(top - list.offsetHeight - 4, 8))}px`;
    list.style.left = `${Math.max(right - list.offsetWidth, 8)}px`;
  }
  const options = { icon: "more", look: "quiet square", key, "aria-haspopup": "menu" };
  return items.length > 0 && button(label, open, options);
}

/** One of a few: `options` are pairs of a value and what to show. */
export function choice(label, options, chosen, choose) {
  const option = ([value, shown]) =>
    button(shown, () => choose(value), { key: `${label} ${value}`, "aria-pressed": value === chosen });
  return h("div.choice", { role: "group", "aria-label": label }, options.map(option));
}

/** A search box whose text is the address's parameter `name`. */
export function search(label, signal, name = "q") {
  // Back undoes a whole search, not one letter.
  let isTyping = false;
  function input() {
    setParams({ [name]: box.value }, { replace: isTyping });
    isTyping = true;
  }
  const box = h("input", {
    type: "search",
    placeholder: label,
    "aria-label": label,
    "aria-keyshortcuts": "/",
    autocapitalize: "off",
    spellcheck: "false",
    input,
    blur: () => (isTyping = false),
  });
  box.value = param(name);
  onParams(signal, () => {
    if (box.value !== param(name)) [box.value, isTyping] = [param(name), false];
  });
  return h("label.search", {}, icon("search"), box, h("kbd", {}, "/"));
}

/** A page without TLS has no clipboard, except on loopback. */
export function copyable(text) {
  const copy = () =>
    navigator.clipboard.writeText(text).then(
      () => toast("Copied"),
      () => toast("The browser refused to copy.", true),
    );
  const action = navigator.clipboard && button("Copy", copy, { icon: "copy", look: "quiet square small" });
  return h("span.copyable", {}, h("code", {}, text), action);
}

const TONES = {
  good: ["running", "ready", "succeeded", "allowed"],
  bad: ["failed", "denied", "lost", "unreachable", "unfit", "frozen"],
  warn: ["paused", "cordoned", "draining", "drained"],
  calm: ["suspended"],
  plain: ["stopped", "deleted", "canceled", "invited"],
};

export function badge(
  state,
  tone = Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "busy",
) {
  return h("span.badge", { "data-tone": tone }, capital(state));
}
