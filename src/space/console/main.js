// Signs in, and shows the page that the address names.

import { ApiError } from "./core/api.js";
import { fill } from "./core/dom.js";
import { nameOf, session, signIn } from "./core/session.js";
import { activityPage } from "./pages/activity.js";
import { buildPage } from "./pages/build.js";
import { capacityPage } from "./pages/capacity.js";
import { sandboxesPage } from "./pages/sandboxes.js";
import { secretsPage } from "./pages/secrets.js";
import { signInPage } from "./pages/sign-in.js";
import { templatesPage } from "./pages/templates.js";
import { sandboxPage } from "./sandbox/page.js";
import { confirm } from "./ui/dialog.js";
import { listenForShortcuts } from "./ui/shortcuts.js";
import { shell } from "./ui/shell.js";
import { empty } from "./ui/states.js";

// A pattern's first group names the thing shown. Its second is a tab, which the page changes by itself.
const ROUTES = [
  [/^(?:#\/?)?$/, "sandboxes", sandboxesPage],
  [/^#\/sandboxes\/(sbx_[\da-f-]{36})(?:\/([a-z]+))?$/, "sandboxes", sandboxPage],
  [/^#\/templates$/, "templates", templatesPage],
  [/^#\/builds\/(bld_[\da-f-]{36})$/, "templates", buildPage],
  [/^#\/secrets$/, "secrets", secretsPage],
  [/^#\/capacity$/, "capacity", capacityPage],
  [/^#\/activity$/, "activity", activityPage],
  [/^/, null, () => empty("search", "There is no such page", "Choose one from the menu.")],
];

let frame, shown;

function route() {
  if (location.hash.startsWith("#code=")) return location.reload();
  if (!frame) return;
  const [pattern, section, page] = ROUTES.find(([pattern]) => pattern.test(location.hash));
  const [, id, tab] = location.hash.match(pattern);
  if (shown?.page !== page || shown.id !== id) {
    shown?.life.abort();
    shown = { page, id, life: new AbortController() };
    shown.node = page({ id, signal: shown.life.signal });
    frame.show(section, shown.node);
  }
  shown.node.showTab?.(tab);
}

function showSignIn(problem) {
  shown?.life.abort();
  frame = shown = null;
  fill(document.body, signInPage(problem));
}

async function agreesToSwitch(before, after) {
  let agrees = false;
  const text = `You are signed in as ${nameOf(before)}. This link is for ${nameOf(after)}. Switch only if you asked for it.`;
  await confirm("Sign in as someone else?", text, "Switch", () => (agrees = true));
  return agrees;
}

addEventListener("hashchange", route);
session.addEventListener("ended", (event) => showSignIn(event.detail));
try {
  if (await signIn(agreesToSwitch)) {
    frame = shell();
    fill(document.body, frame.nodes);
    listenForShortcuts();
    route();
  } else showSignIn();
} catch (error) {
  if (!(error instanceof ApiError)) throw error;
  showSignIn(error.message);
}
