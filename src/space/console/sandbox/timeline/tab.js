// All that a sandbox has done, newest first. Rows stay in place over updates, so output can be read and selected.

import { onParams, param, setParams } from "../../core/address.js";
import { fill, h } from "../../core/dom.js";
import { count } from "../../core/format.js";
import { matcher } from "../../core/search.js";
import { can, needs } from "../../core/session.js";
import { card, footnote } from "../../ui/blocks.js";
import { button, choice, search } from "../../ui/controls.js";
import { icon } from "../../ui/icons.js";
import { afterPress, live } from "../../ui/live.js";
import { empty } from "../../ui/states.js";
import { lineOf } from "../commands.js";
import { commandRow, outcomeOf } from "./command-row.js";
import { entriesOf } from "./entries.js";
import { describeEgress, describeLifecycle, egressRow, lifecycleRow } from "./event-rows.js";
import { Commands, Records } from "./sources.js";

const PAGE = 100;
const EVERY_MS = 2000;
const FILTERS = {
  all: ["All", () => true],
  commands: ["Commands", ({ kind }) => kind === "command"],
  running: ["Running", ({ isRunning }) => isRunning],
  egress: ["Egress", ({ kind }) => kind === "egress"],
  lifecycle: ["Lifecycle", ({ kind }) => kind === "lifecycle"],
  problems: ["Problems", ({ isProblem }) => isProblem],
};
const NO_COMMANDS = { items: [], background: [], isLoaded: true };

const dayOf = (at) => new Date(at).toLocaleDateString(undefined, { dateStyle: "full" });
const clock = (at) => new Date(at).toLocaleTimeString(undefined, { timeStyle: "medium", hourCycle: "h23" });
const describe = (entry) => (entry.kind === "egress" ? describeEgress : describeLifecycle)(entry);

/** What the search box matches: texts, and the pairs for KEY=VALUE. */
function searchable(entry) {
  if (entry.kind !== "command") {
    const { title, outcome, note } = describe(entry);
    return [[title, outcome, note]];
  }
  const { command, processes } = entry;
  const texts = [
    ...[command, ...processes].map(lineOf),
    command.process_id,
    command.cwd,
    outcomeOf(command)[0],
  ];
  return [texts, command.exit_code == null ? {} : { exit: command.exit_code }];
}

export function timelineTab(box, signal) {
  const isDeleted = box.sandbox.state === "deleted";
  const [records, commands] = [
    new Records(box),
    can("member") && !isDeleted ? new Commands(box) : NO_COMMANDS,
  ];
  const [filters, notice, list, below] = [
    h("div.filters"),
    h("div"),
    h("ul.timeline", { "aria-label": "Timeline" }),
    h("div"),
  ];
  const refresh = () => Promise.all([view.refresh(), guest?.refresh()]);
  let [rows, most, drawn] = [new Map(), PAGE, {}];

  function newRow(entry) {
    if (entry.kind === "day") return { node: h("li.day", {}, entry.key), update() {} };
    const [time, mark] = [h("span.clock"), h("span.mark")];
    const body = entry.kind === "command" ? commandRow(box, signal, refresh) : h("div");
    function update(current) {
      fill(time, clock(current.at));
      fill(mark, icon(current.kind === "command" ? "terminal" : describe(current).icon));
      mark.dataset.tone = current.isProblem ? "bad" : current.isRunning ? "accent" : "plain";
      if (body.update) body.update(current);
      else fill(body, current.kind === "egress" ? egressRow(box, current, refresh) : lifecycleRow(current));
    }
    return {
      node: h("li.entry", { "data-kind": entry.kind }, time, mark, body),
      update,
      dispose: body.dispose,
    };
  }

  function drawRows(entries) {
    const withDays = entries.flatMap((entry, index) => {
      const day = dayOf(entry.at);
      return index && day === dayOf(entries[index - 1].at) ? entry : [{ key: day, kind: "day" }, entry];
    });
    const before = rows;
    rows = new Map(withDays.map((entry) => [entry.key, before.get(entry.key) ?? newRow(entry)]));
    for (const [key, row] of before) {
      if (rows.has(key)) continue;
      row.node.remove();
      row.dispose?.();
    }
    let next = list.firstChild;
    for (const entry of withDays) {
      const row = rows.get(entry.key);
      if (row.drawn !== (row.drawn = JSON.stringify([entry, box.sandbox.state]))) row.update(entry);
      if (row.node === next) next = next.nextSibling;
      else list.insertBefore(row.node, next);
    }
  }

  /** Only if `facts` have changed, so that a press or a scroll is not lost to a redraw. */
  function redraw(name, parent, facts, content) {
    if (drawn[name] !== (drawn[name] = JSON.stringify(facts))) fill(parent, content());
  }

  function draw() {
    if (signal.aborted) return;
    const matches = matcher(param("q"));
    const all = entriesOf({
      commands: commands.items,
      background: commands.background,
      egress: [...records.allowed.items, ...records.denied.items],
      lifecycle: records.lifecycle.items,
      operations: records.operations,
    });
    const found = param("q") ? all.filter((entry) => matches(...searchable(entry))) : all;
    const chosen = Object.hasOwn(FILTERS, param("show")) ? param("show") : "all";
    const entries = found.filter(FILTERS[chosen][1]);
    drawRows(entries.slice(0, most));

    const counts = Object.entries(FILTERS).map(([name, [label, test]]) => [
      name,
      label,
      found.filter(test).length,
    ]);
    const option = ([name, label, number]) => [name, [label, h("small", {}, count(number))]];
    const choose = (name) => setParams({ show: name === "all" ? null : name });
    redraw("filters", filters, [counts, chosen], () => choice("Show", counts.map(option), chosen, choose));
    const missing = whyMissing();
    redraw("notice", notice, missing, () => missing && h("p.aside-note", { role: "status" }, missing));
    const [older, cuts] = [entries.length - most, cutNotes()];
    const isEmpty = !entries.length && commands.isLoaded;
    redraw("below", below, [older, cuts, isEmpty, all.length], () => [
      isEmpty &&
        (all.length
          ? empty("search", "Nothing matches", "Try another filter, or other words. Output is not searched.")
          : empty("clock", "Nothing has happened yet", "Commands, egress and changes of state appear here.")),
      older > 0 &&
        h(
          "div.pager",
          {},
          h("span", {}, `${count(older)} older`),
          button("Show older", showOlder, { look: "small" }),
        ),
      cuts.map(footnote),
    ]);
  }

  function showOlder() {
    most += PAGE;
    draw();
  }

  /** Why commands are missing, if they are. */
  function whyMissing() {
    if (isDeleted) return "Its commands and their output were deleted with it.";
    if (!can("member"))
      return `Commands and their output are left out, as they can hold secrets. ${needs("member")}`;
    if (commands.problem) return `Its commands cannot be read now. ${commands.problem}`;
    const hasCrashed = ({ state, conditions }) =>
      state === "failed" ||
      (state === "stopped" && !conditions.some(({ reason }) => reason === "stopped_on_request"));
    return (
      hasCrashed(box.sandbox) && "Commands since its last pause, suspend or stop were lost with the sandbox."
    );
  }

  function cutNotes() {
    const sources = [
      [commands, "commands", "started_at"],
      [records.allowed, "allowed egress", "at"],
      [records.denied, "denied egress", "at"],
      [records.lifecycle, "lifecycle events", "created_at"],
    ];
    return sources
      .filter(([source]) => source.hasMore)
      .map(([{ items }, what, time]) => {
        const oldest = new Date(items.at(-1)[time]).toLocaleString();
        return `Not shown: ${what} before ${oldest}. The command line and the API have more.`;
      });
  }

  /** `render` is called once, since `load` always returns the same. `draw` keeps its content current. */
  function following(source, render) {
    async function load() {
      await source.update();
      await afterPress();
      draw();
      return true;
    }
    return live({ signal, everyMs: EVERY_MS, load, render });
  }

  // Apart, so that a guest that does not answer holds up nothing else.
  const view = following(records, () => card(notice, list, below));
  const guest = commands === NO_COMMANDS ? null : following(commands, () => null);
  box.addEventListener("state", refresh, { signal });
  signal.addEventListener("abort", () => rows.forEach((row) => row.dispose?.()));
  onParams(signal, () => {
    most = PAGE;
    draw();
  });
  return h("div.stack", {}, h("div.toolbar", {}, search("Search the timeline", signal), filters), view);
}
