// Short notices of how an action ended.

import { ApiError, operations } from "../core/api.js";
import { h } from "../core/dom.js";
import { icon } from "./icons.js";

export const toasts = h("div.toasts", { "aria-live": "polite" });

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
  toasts.append(notice);
  if (toasts.childElementCount > 4) toasts.firstChild.remove();
  if (!isFailure) setTimeout(() => notice.remove(), 4000);
}

operations.addEventListener("warning", ({ detail }) => toast(`Warning: ${detail}`, true));

export async function attempt(work) {
  try {
    await work();
  } catch (error) {
    if (!(error instanceof ApiError)) throw error;
    toast(error.message, true);
  }
}
