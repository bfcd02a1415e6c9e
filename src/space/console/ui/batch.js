// Does one thing to several rows, and shows how it went for each.

import { ApiError } from "../core/api.js";
import { fill, h } from "../core/dom.js";
import { count } from "../core/format.js";
import { progress } from "./blocks.js";
import { badge } from "./controls.js";
import { dialog } from "./dialog.js";
import { toast } from "./toast.js";

// A browser has six connections for a server, and the page needs some.
const AT_ONCE = 3;

/** Asks, then calls `run(row)` for each. Cancel starts no more. Unless all succeed, the dialog stays with each one's
 * result, and `verb` tries the rest again. `done` is the notice for when all have. */
export function forEachRow({ title, consequence, verb, done, rows, nameOf, run, isDanger = false }) {
  const items = rows.map((row) => ({ row, line: h("li") }));
  const [bar, lines] = [progress(title), h("ul.results", { tabindex: 0, "aria-label": "Results" })];
  const again = h("small", { hidden: true }, `Press ${verb} again to retry those that are not done.`);
  const having = (state) => items.filter((item) => item.state === state);

  function mark(item, state, why) {
    item.state = state;
    const tone = { done: "good", failed: "bad", "not started": "plain" }[state];
    fill(item.line, h("b", {}, nameOf(item.row)), state && badge(state, tone), why && h("small", {}, why));
  }

  async function submit(_, signal) {
    const waiting = items.filter((item) => item.state !== "done");
    let ended = items.length - waiting.length;
    const advance = () => bar.set(ended, items.length, `${count(ended)} of ${count(items.length)}`);
    async function work() {
      for (let item; !signal.aborted && (item = waiting.shift()); ended++, advance()) {
        mark(item, "working");
        try {
          await run(item.row);
          mark(item, "done");
        } catch (error) {
          if (!(error instanceof ApiError)) throw error;
          mark(item, "failed", error.message);
        }
      }
    }
    for (const item of waiting) mark(item, null);
    again.hidden = true;
    advance();
    await Promise.all(Array.from({ length: AT_ONCE }, work));
    bar.hidden = true;
    for (const item of waiting) mark(item, "not started");
    if (having("done").length === items.length) return toast(done);
    const states = ["failed", "not started", "done"].filter((state) => having(state).length);
    fill(lines, states.flatMap(having).map(({ line }) => line)).scrollTop = 0;
    const totals = states.map((state) => `${count(having(state).length)} ${state}`).join(", ");
    again.hidden = false;
    throw new ApiError(totals);
  }

  for (const item of items) mark(item, null);
  fill(lines, items.map(({ line }) => line));
  const body = [consequence && h("p.muted", {}, consequence), lines, bar, again];
  return dialog({ title, body, verb, submit, isDanger, canCancel: true });
}
