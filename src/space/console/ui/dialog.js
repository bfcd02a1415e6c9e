// Modal forms and questions.

import { currentPath } from "../core/address.js";
import { ApiError, Cancelled } from "../core/api.js";
import { fill, focusKey, h } from "../core/dom.js";
import { button } from "./controls.js";
import { clearProblems, showBesideField, showInvalidFields } from "./fields.js";
import { toast } from "./toast.js";

export { field, fieldRow, numbers } from "./fields.js";

// Work can wait in a queue for minutes, and must not lock the console for so long.
const OFFER_BACKGROUND_MS = 3000;

/** `submit` gets the fields by name, and a signal. If it fails, the form stays and says why.
 *
 * While it works, the dialog cannot be dismissed, because the server would go on. With `canCancel`, Cancel aborts the
 * signal instead, and the dialog closes once `submit` has stopped.
 *
 * Resolves to whether `submit` succeeded, once the dialog has closed and no work is left. */
export function dialog({
  title,
  body,
  verb,
  submit,
  dismissal = verb ? "Cancel" : "Close",
  canCancel = false,
  isDanger = false,
  isWide = false,
}) {
  const { promise, resolve } = Promise.withResolvers();
  const opener = document.activeElement?.dataset.key;
  const [problem, status] = [h("div"), h("div.working", { role: "status" })];
  const go = verb && h(isDanger ? "button.primary.danger" : "button.primary", { type: "submit" }, verb);
  const leave = button(dismissal, dismiss);
  let work, offer;

  function dismiss() {
    if (!work) element.close();
    else if (canCancel && !work.signal.aborted) {
      work.abort();
      hold("Stopping. What has begun must end first.");
    }
  }

  function hold(why) {
    leave.ariaDisabled = "true";
    fill(status, h("span", {}, why));
    const background = button("Continue in the background", () => element.close(), { look: "small" });
    offer = setTimeout(() => status.append(background), OFFER_BACKGROUND_MS);
  }

  function startWork() {
    work = new AbortController();
    go.ariaBusy = element.ariaBusy = "true";
    if (!canCancel) hold("Working. This can no longer be cancelled.");
  }

  function endWork() {
    clearTimeout(offer);
    work = go.ariaBusy = element.ariaBusy = leave.ariaDisabled = null;
    const hadFocus = status.contains(document.activeElement);
    fill(status);
    if (hadFocus) leave.focus();
  }

  function showFailure(error) {
    if (!element.open) toast(`${title.replace(/\?$/, "")} failed. ${error.message}`, true);
    else if (!showBesideField(form, error)) {
      fill(problem, h("p.notice", { role: "alert" }, error.message));
      problem.scrollIntoView({ block: "center" });
    }
  }

  async function onSubmit(event) {
    event.preventDefault();
    if (!go || work) return;
    fill(problem);
    clearProblems(form);
    if (showInvalidFields(form)) return;
    startWork();
    try {
      await submit(Object.fromEntries(new FormData(form)), work.signal);
      resolve(true);
      element.close();
    } catch (error) {
      if (error instanceof Cancelled) return work.signal.aborted && element.close();
      showFailure(error instanceof ApiError ? error : new ApiError("The console has a fault. Reload the page."));
      if (!(error instanceof ApiError)) throw error;
    } finally {
      endWork();
      if (!element.open) resolve(false);
    }
  }

  // A browser lets a page refuse the event "cancel" only once in a row, so Escape is stopped before it becomes one.
  function onKey(event) {
    if (event.key !== "Escape" || !work || [...openDialogs()].at(-1) !== element) return;
    event.preventDefault();
    dismiss();
  }

  function close() {
    removeEventListener("keydown", onKey);
    element.remove();
    if (document.activeElement === document.body) focusKey(document, opener);
    if (!work) resolve(false);
    else if (canCancel) work.abort();
  }

  const form = h(
    "form",
    { submit: onSubmit, autocomplete: "off", novalidate: true },
    h("h2", {}, title),
    body,
    problem,
    status,
    h("footer", {}, leave, go),
  );
  const element = h(isWide ? "dialog.wide" : "dialog", { "aria-label": title, close }, form);
  addEventListener("keydown", onKey);
  document.body.append(element);
  element.showModal();
  return promise;
}

const openDialogs = () => document.querySelectorAll("dialog[open]");

/** For when their page has gone. Those that work stay, to show how it ends. */
export function dismissDialogs() {
  for (const element of openDialogs()) if (!element.ariaBusy) element.close();
}

/** Call it before a request. The result goes to an address, or only says `news` if the user has since turned to
 * another page or form. */
export function leadingOn(news) {
  const [path, dialogs] = [currentPath(), [...openDialogs()]];
  return (href) => {
    const now = [...openDialogs()];
    const isSame = now.length === dialogs.length && now.every((element) => dialogs.includes(element));
    if (isSame && currentPath() === path) location.hash = href;
    else toast(news);
  };
}

export function confirm(title, consequence, verb, submit) {
  return dialog({ title, body: h("p.muted", {}, consequence), verb, submit, isDanger: true });
}

/** Resolves to whether the answer was `verb`. */
export const ask = (title, consequence, verb) => confirm(title, consequence, verb, () => {});

/** Calls `send(false)`, which asks the server to replace nothing. If the server says that something is there, it asks
 * the user, and calls `send(true)`. A no throws Cancelled, which leaves a form open and shows no error. */
export async function askingToReplace(
  send,
  { title, consequence, verb = "Replace", isTaken = ({ status }) => status === 409 || status === 412 },
) {
  try {
    return await send(false);
  } catch (error) {
    if (!(error instanceof ApiError) || !isTaken(error)) throw error;
    const text = typeof consequence === "function" ? consequence(error) : consequence;
    if (!(await ask(title, text, verb))) throw new Cancelled();
  }
  return send(true);
}
