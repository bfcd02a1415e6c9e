// The commands that run in a sandbox.

import { call, list } from "../core/api.js";
import { h } from "../core/dom.js";
import { can } from "../core/session.js";
import { card, footnote } from "../ui/blocks.js";
import { button } from "../ui/controls.js";
import { confirm } from "../ui/dialog.js";
import { empty, membersOnly } from "../ui/states.js";
import { table } from "../ui/table.js";
import { whileRunning } from "./asleep.js";

const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
const lineOf = (process) => process.command.map(quoted).join(" ");

export function processesTab(box, signal) {
  if (!can("member")) return card(membersOnly("Listing processes"));
  const place = { page: 0 };

  function kill(process) {
    const submit = () => call("POST", `${box.path}/processes/${process.process_id}:kill`).then(view.refresh);
    return confirm(
      `Kill process ${process.pid}?`,
      "It ends at once, with everything that it has started.",
      "Kill",
      submit,
    );
  }

  const columns = [
    ["PID", (process) => process.pid, "muted"],
    ["Command", (process) => h("code", { title: lineOf(process) }, lineOf(process)), "grow"],
    ["User", (process) => process.user, "clip"],
    ["Directory", (process) => h("code", { title: process.cwd }, process.cwd), "clip muted"],
    [
      "",
      (process) => button("Kill", () => kill(process), { look: "small danger", key: process.process_id }),
      "end",
    ],
  ];
  const render = ({ data }) =>
    data.length
      ? card(
          table("Processes", columns, data, place),
          footnote("Commands that were started through Space. Their children are not listed."),
        )
      : card(
          empty(
            "activity",
            "No command is running",
            "Commands that the SDK, the command line or a terminal starts appear here.",
          ),
        );
  const load = () => list(`${box.path}/processes`, { passive: true });
  const view = whileRunning(box, "Its processes can be listed", { signal, everyMs: 2000, load, render });
  return view;
}
