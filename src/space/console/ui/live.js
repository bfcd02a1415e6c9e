// A part of a page that keeps itself current.

import { ApiError } from "../core/api.js";
import { fill, h } from "../core/dom.js";
import { button } from "./controls.js";
import { empty, loading } from "./states.js";

// Not every press ends in a click.
const LONGEST_PRESS_MS = 1000;
let press;

function notePress() {
  press = new Promise((resolve) => {
    setTimeout(resolve, LONGEST_PRESS_MS);
    addEventListener("click", () => setTimeout(resolve), { capture: true, once: true });
  });
}
addEventListener("pointerdown", notePress, { capture: true });

/** Resolves once nothing is being pressed. A control that is redrawn or moved during a press gets no click. */
export const afterPress = () => press;

/** An element that shows `render(await load())`, with the methods `refresh` and `redraw`. It asks nothing while
 * the tab is hidden. After a failure it keeps what it had, and says so. */
export function live({ signal, everyMs, load, render }) {
  const [problem, body] = [h("div.stale"), h("div.stack", {}, loading())];
  let data, drawn, timer, isBusy, isDue;

  async function refresh() {
    clearTimeout(timer);
    if (signal.aborted || (isDue = isBusy || document.hidden)) return;
    isBusy = true;
    try {
      const loaded = await load();
      await afterPress();
      data = loaded;
      fill(problem);
      if (drawn !== (drawn = JSON.stringify(data))) redraw();
    } catch (error) {
      if (!(error instanceof ApiError)) throw error;
      const retry = button("Try again", refresh, { look: "small" });
      if (drawn)
        fill(problem, h("p.notice", { role: "alert" }, `This may be out of date. ${error.message}`, retry));
      else fill(body, empty("warning", "This cannot be shown", error.message, retry));
    } finally {
      isBusy = false;
      if (isDue || everyMs) timer = setTimeout(refresh, isDue ? 0 : everyMs);
    }
  }

  function redraw() {
    if (drawn && !signal.aborted) fill(body, render(data));
  }

  document.addEventListener("visibilitychange", () => (isDue || everyMs) && refresh(), { signal });
  queueMicrotask(refresh);
  return Object.assign(h("div", {}, problem, body), { refresh, redraw });
}
