// The frame around every page.

import { fill, h } from "../core/dom.js";
import { session, signOut } from "../core/session.js";
import { button } from "./controls.js";
import { icon } from "./icons.js";
import { sections } from "./sections.js";
import { showShortcuts } from "./shortcuts.js";
import { switchTheme } from "./theme.js";
import { toasts } from "./toast.js";

export const brand = () => h("span.brand", {}, h("img", { src: "logo.svg", alt: "" }), "Space");

export function shell() {
  const { organization, project, key_name: key, role, is_operator: isOperator } = session.identity;
  const [nav, main] = [h("nav", { "aria-label": "Main" }), h("main", { tabindex: -1 })];
  const tool = (label, name, run) => button(label, run, { icon: name, look: "quiet square" });
  const side = h(
    "aside.side",
    {},
    brand(),
    nav,
    h(
      "footer",
      {},
      h(
        "p",
        {},
        h("b", {}, `${organization} / ${project}`),
        h("small", {}, `${key} · ${role}`, isOperator && " · operator"),
      ),
      h(
        "div",
        {},
        tool("Switch theme", "theme", switchTheme),
        tool("Shortcuts", "keyboard", showShortcuts),
        tool("Sign out", "leave", signOut),
      ),
    ),
  );

  function show(current, page) {
    const link = ({ id, href, label, icon: name }) =>
      h("a", { href, "aria-current": id === current ? "page" : null }, icon(name), label);
    fill(nav, sections().map(link));
    fill(main, page).focus({ preventScroll: true });
    scrollTo(0, 0);
  }
  return { nodes: [side, main, toasts], show };
}
