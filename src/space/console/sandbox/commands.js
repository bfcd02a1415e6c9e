// What the tabs say about a command or a background process, and how they end one.

import { call } from "../core/api.js";
import { confirm } from "../ui/dialog.js";

/** What the console's terminal runs. */
export const SHELL = ["/bin/sh", "-c", "command -v bash >/dev/null && exec bash -l; exec sh -l"];

export const isConsoleShell = ({ command }) => JSON.stringify(command) === JSON.stringify(SHELL);

const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

/** As its author wrote it: a string that runs under a shell is shown without the shell. */
export function lineOf({ command }) {
  if (isConsoleShell({ command })) return "bash (console terminal)";
  const isString = /^\/bin\/(ba)?sh (-l )?-c$/.test(command.slice(0, -1).join(" "));
  return isString ? command.at(-1) : command.map(quoted).join(" ");
}

/** `process` is a command, or a background process, which has no `process_id`. */
export function kill(box, process, after) {
  const path = process.process_id ? `processes/${process.process_id}` : `background-processes/${process.pid}`;
  const consequence = `${lineOf(process).slice(0, 200)} ends at once, with everything that it has started.`;
  const submit = () => call("POST", `${box.path}/${path}:kill`).finally(after);
  return confirm(`Kill process ${process.pid}?`, consequence, "Kill", submit);
}
