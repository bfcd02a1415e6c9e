// What stands in for content that is missing.

import { h } from "../core/dom.js";
import { session } from "../core/session.js";
import { setTitle } from "./blocks.js";
import { icon } from "./icons.js";

export function empty(name, title, text, ...more) {
  return h("div.empty", {}, h("span.emblem", {}, icon(name)), h("h3", {}, title), h("p", {}, text), more);
}

export const loading = () =>
  h("div.loading", { role: "status", "aria-label": "Loading" }, h("i"), h("i"), h("i"));

export function membersOnly(what) {
  return empty(
    "lock",
    "For members and admins",
    `${what} needs the role member. Your key's is ${session.identity.role}.`,
  );
}

export function noSuchPage() {
  setTitle("No such page");
  return empty("search", "There is no such page", "Choose one from the menu.");
}
