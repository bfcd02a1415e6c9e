// The frame around every page. On a narrow screen, its menu folds behind a button.

import { fill, h } from "../core/dom.js";
import { session, signOut } from "../core/session.js";
import { button } from "./controls.js";
import { icon } from "./icons.js";
import { showShortcuts } from "./shortcuts.js";
import { switchTheme } from "./theme.js";
import { toasts } from "./toast.js";

export const brand = () => h("span.brand", {}, h("img", { src: "logo.svg", alt: "" }), "Space");

export function shell(sections) {
  const { organization, project, key_name: key, role, is_operator: isOperator } = session.identity;
  const unfold = (isOpen) => (opener.ariaExpanded = String(isOpen));
  const opener = button("Menu", () => unfold(opener.ariaExpanded !== "true"), {
    icon: "menu",
    look: "quiet opener",
    "aria-expanded": false,
  });
  const nav = h("nav", { "aria-label": "Main", click: (event) => event.target.closest("a") && unfold(false) });
  const main = h("main", { tabindex: -1 });
  const tool = (label, name, run) => button(label, run, { icon: name, look: "quiet square" });
  function keydown(event) {
    if (event.key !== "Escape") return;
    unfold(false);
    opener.focus();
  }
  const side = h(
    "aside.side",
    { keydown },
    brand(),
    opener,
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
        tool("Shortcuts", "keyboard", () => showShortcuts(sections)),
        tool("Sign out", "leave", signOut),
      ),
    ),
  );

  function show(current, page) {
    const link = ({ path, label, icon: name }) =>
      h("a", { href: `#/${path}`, "aria-current": path === current ? "page" : null }, icon(name), label);
    const groups = [...Map.groupBy(sections, ({ group }) => group)];
    fill(
      nav,
      groups.map(([name, own]) =>
        h("div", { role: "group", "aria-label": name }, name && h("small", {}, name), own.map(link)),
      ),
    );
    unfold(false);
    fill(main, page).focus({ preventScroll: true });
    scrollTo(0, 0);
  }
  return { nodes: [side, main, toasts], show };
}
