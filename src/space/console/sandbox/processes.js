// The commands that run in a sandbox, and the processes that earlier ones have left.

import { list } from "../core/api.js";
import { h } from "../core/dom.js";
import { count } from "../core/format.js";
import { can } from "../core/session.js";
import { card, cardHead, footnote } from "../ui/blocks.js";
import { button } from "../ui/controls.js";
import { empty, membersOnly } from "../ui/states.js";
import { table } from "../ui/table.js";
import { whileRunning } from "./asleep.js";
import { kill, lineOf } from "./commands.js";

const MOST = 1000;

/** An agent of an earlier release cannot list them. */
export const listBackground = (box) =>
  list(`${box.path}/background-processes`, { passive: true }, MOST).catch((error) =>
    error.status === 412 ? { data: [] } : Promise.reject(error),
  );

export function processesTab(box, signal) {
  if (!can("member")) return card(membersOnly("Listing processes"));
  const places = [{ page: 0 }, { page: 0 }];
  const code = (text) => h("code", { title: text }, text);
  const killer = (process) =>
    button("Kill", () => kill(box, process, view.refresh), { look: "small danger", key: process.pid });
  const columns = (last) => [
    ["PID", (process) => process.pid, "muted"],
    ["Command", (process) => code(lineOf(process)), "grow"],
    ["User", (process) => process.user, "clip optional"],
    [...last, "clip muted optional"],
    ["", killer, "end"],
  ];
  const directory = ["Directory", ({ cwd }) => code(cwd)];
  const origin = ["Left by", ({ origin_command: command }) => code(lineOf({ command }))];
  const none = "Commands that the SDK, the command line or a terminal starts appear here.";

  const render = ([commands, background]) => [
    commands.data.length
      ? card(
          cardHead("Commands"),
          table("Processes", columns(directory), commands.data, places[0]),
          footnote("The children of a running command, such as a terminal's jobs, are not listed."),
        )
      : card(empty("activity", "No command is running", none)),
    background.data.length > 0 &&
      card(
        cardHead("Left in the background"),
        table("Background processes", columns(origin), background.data, places[1]),
        background.hasMore && footnote(`These are the first ${count(MOST)}. space ps has them all.`),
      ),
  ];
  const load = () => Promise.all([list(`${box.path}/processes`, { passive: true }), listBackground(box)]);
  const view = whileRunning(box, "Its processes can be listed", { signal, everyMs: 2000, load, render });
  return view;
}
