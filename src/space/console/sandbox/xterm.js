// Loads xterm.js, which set-up has put beside the console.
//
// It makes <style> elements and sets style attributes, and the page's policy forbids both. Instead of loosening
// the policy, this turns them into their equivalents in the CSS object model, which only a script can reach.

import { h } from "../core/dom.js";

class Sheet extends HTMLElement {
  #sheet = new CSSStyleSheet();

  set textContent(rules) {
    this.#sheet.replaceSync(rules);
  }

  connectedCallback() {
    document.adoptedStyleSheets.push(this.#sheet);
  }

  disconnectedCallback() {
    document.adoptedStyleSheets = document.adoptedStyleSheets.filter((sheet) => sheet !== this.#sheet);
  }
}

let loaded;

/** Its classes, or null if the server has none. */
export function loadXterm() {
  return (loaded ??= load().catch(() => (loaded = null)));
}

async function load() {
  await Promise.all([import("../xterm/xterm.js"), import("../xterm/fit.js")]);
  await new Promise((load, error) =>
    document.head.append(h("link", { rel: "stylesheet", href: "xterm/xterm.css", load, error })),
  );
  customElements.define("xterm-sheet", Sheet);
  document.createElement = (name, options) =>
    Document.prototype.createElement.call(document, name === "style" ? "xterm-sheet" : name, options);
  HTMLSpanElement.prototype.setAttribute = function (name, value) {
    if (name === "style") this.style.cssText = value;
    else Element.prototype.setAttribute.call(this, name, value);
  };
  return { Terminal: self.Terminal, FitAddon: self.FitAddon.FitAddon };
}
