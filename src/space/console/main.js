// Signs in, and shows the page that the address names.

import { address, currentPath } from "./core/address.js";
import { ApiError } from "./core/api.js";
import { fill } from "./core/dom.js";
import { nameOf, session, signIn } from "./core/session.js";
import { signInPage } from "./pages/sign-in.js";
import { ROUTES } from "./routes.js";
import { ask, dismissDialogs } from "./ui/dialog.js";
import { shell } from "./ui/shell.js";
import { listenForShortcuts } from "./ui/shortcuts.js";
import { noSuchPage } from "./ui/states.js";
import { toast } from "./ui/toast.js";

let frame, shown;

function find(wanted) {
  for (const { path, page, under = path, hasTabs } of ROUTES) {
    const pattern = path.replace(/:(\w+)/, "(?<id>$1_[\\da-f-]{36})");
    const match = wanted.match(`^${pattern}${hasTabs ? "(?:/(?<tab>[a-z]+))?" : ""}$`);
    if (match) return { page, section: under, ...match.groups };
  }
  return { page: noSuchPage };
}

function route() {
  if (location.hash.startsWith("#code=")) return location.reload();
  if (!frame) return;
  const { page, section, id, tab } = find(currentPath());
  const isSamePage = shown?.page === page && shown.id === id;
  if (isSamePage && shown.tab === tab) return address.dispatchEvent(new Event("params"));
  dismissDialogs();
  if (!isSamePage) {
    shown?.life.abort();
    shown = { page, id, life: new AbortController() };
    shown.node = page({ id, signal: shown.life.signal });
    frame.show(section, shown.node);
  }
  shown.tab = tab;
  shown.node.showTab?.(tab);
}

function showSignIn(problem) {
  shown?.life.abort();
  frame = shown = null;
  fill(document.body, signInPage(problem));
}

function showConsole() {
  const sections = ROUTES.flatMap(({ path, menu }) =>
    menu && (menu.group !== "Operator" || session.identity.is_operator) ? { path, ...menu } : [],
  );
  frame = shell(sections);
  fill(document.body, frame.nodes);
  listenForShortcuts(sections);
  route();
}

function agreesToSwitch(before, after) {
  const text = `You are signed in as ${nameOf(before)}. This link is for ${nameOf(after)}. Switch only if you asked for it.`;
  return ask("Sign in as someone else?", text, "Switch");
}

addEventListener("hashchange", route);
session.addEventListener("ended", (event) => showSignIn(event.detail));
try {
  const { identity, linkProblem } = await signIn(agreesToSwitch);
  if (!identity) showSignIn(linkProblem);
  else {
    showConsole();
    if (linkProblem) toast(`That link no longer works. You are still signed in as ${nameOf(identity)}.`);
  }
} catch (error) {
  if (!(error instanceof ApiError)) throw error;
  showSignIn(error.message);
}
