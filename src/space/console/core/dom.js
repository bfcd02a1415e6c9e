// Builds elements. A string only ever becomes a text node or an attribute's value.

// Controls, marks that reorder or hide text, and the lone surrogates that stand for bytes in a file's name.
const UNSEEN = /[\0-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u202a-\u202e\u2066-\u2069\ud800-\udfff]/gu;

export function printable(text) {
  return String(text).replace(UNSEEN, (char) => {
    const code = char.charCodeAt(0);
    const isByte = code < 0x100 || (code >= 0xdc80 && code <= 0xdcff);
    return isByte
      ? `\\x${(code & 0xff).toString(16).padStart(2, "0")}`
      : `\\u${code.toString(16).padStart(4, "0")}`;
  });
}

/** `tag` may carry classes, as in `div.card`. A function among the attributes listens for that event. */
export function h(tag, attributes, ...children) {
  return build((name) => document.createElement(name), tag, attributes, children);
}

export function svg(tag, attributes, ...children) {
  return build(
    (name) => document.createElementNS("http://www.w3.org/2000/svg", name),
    tag,
    attributes,
    children,
  );
}

/** Replaces the children. The focus stays with the element that has the same `data-key`, or else `href`. */
export function fill(parent, ...children) {
  const key = parent.contains(document.activeElement) && keyOf(document.activeElement);
  parent.replaceChildren(...nodes(children));
  focusKey(parent, key);
  return parent;
}

const keyOf = (element) => element.dataset.key ?? element.getAttribute("href");

export function focusKey(parent, key) {
  if (!key) return;
  const value = CSS.escape(key);
  parent.querySelector(`[data-key="${value}"], [href="${value}"]:not([data-key])`)?.focus({ preventScroll: true });
}

function build(create, tag, attributes, children) {
  const [name, ...classes] = tag.split(".");
  const element = create(name);
  if (classes.length) element.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes ?? {})) {
    if (typeof value === "function") element.addEventListener(key, value);
    else if (key.startsWith("aria-") && value != null) element.setAttribute(key, printable(value));
    else if (value !== false && value != null)
      element.setAttribute(key, value === true ? "" : printable(value));
  }
  element.append(...nodes(children));
  return element;
}

function nodes(children) {
  return children
    .flat(Infinity)
    .filter((child) => child || child === 0)
    .map((child) => (child instanceof Node ? child : printable(child)));
}
