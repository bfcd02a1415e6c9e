// What someone who is not signed in sees.

import { h } from "../core/dom.js";
import { setTitle } from "../ui/blocks.js";
import { copyable } from "../ui/controls.js";
import { brand } from "../ui/shell.js";

export function signInPage(problem) {
  setTitle("Sign in");
  return h(
    "main.sign-in",
    {},
    brand(),
    h(
      "section.card",
      {},
      h("h1", {}, "Sign in"),
      problem && h("p.notice", { role: "alert" }, problem),
      h("p.muted", {}, "Run this where Space's command line has a key, and open the link that it prints."),
      copyable("space console"),
      h(
        "p.muted",
        {},
        "The link works once, within 5 minutes, and gives this browser that key's rights for 12 hours.",
      ),
    ),
  );
}
