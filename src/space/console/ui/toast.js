// Short notices of how an action ended.

import { ApiError, Cancelled, operations } from "../core/api.js";
import { h } from "../core/dom.js";
import { icon } from "./icons.js";

export const toasts = h("div.toasts", { "aria-live": "polite", popover: "manual" });

/** A failure stays until it is dismissed. */
export function toast(message, isFailure = false) {
  const dismiss = h(
    "button.quiet.square",
    { "aria-label": "Dismiss", click: () => notice.remove() },
    icon("close"),
  );
  const notice = h(
    "div.toast",
    { role: isFailure && "alert" },
    isFailure && icon("warning"),
    h("span", {}, message),
    dismiss,
  );
  [...toasts.children].find((other) => other.textContent === notice.textContent)?.remove();
  toasts.append(notice);
  if (toasts.childElementCount > 4) toasts.querySelector(".toast:not([role], :last-child)")?.remove();
  // What was shown last is on top, even of a dialog.
  if (toasts.isConnected) for (const isShown of [false, true]) toasts.togglePopover(isShown);
  if (!isFailure) setTimeout(() => notice.remove(), 3000 + 50 * message.length);
}

operations.addEventListener("warning", ({ detail }) => toast(`Warning: ${detail}`, true));

export async function attempt(work) {
  try {
    await work();
  } catch (error) {
    if (!(error instanceof ApiError)) throw error;
    if (!(error instanceof Cancelled)) toast(error.message, true);
  }
}
