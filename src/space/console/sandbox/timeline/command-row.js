// A command in the timeline, with the end of its output. That is read only once the row is in view.

import { ApiError } from "../../core/api.js";
import { fill, h } from "../../core/dom.js";
import { bytes, duration, plural } from "../../core/format.js";
import { badge, button, copyable } from "../../ui/controls.js";
import { afterPress } from "../../ui/live.js";
import { kill, lineOf } from "../commands.js";
import { readTail } from "../output.js";
import { wasHungUp } from "./entries.js";
import { runsOf } from "./text.js";

const PREVIEW_BYTES = 2048;
const OPEN_BYTES = 256 * 1024;
const MOST_PROCESSES = 5;
const RETRY_MS = 5000;
const KINDS = { terminal: "terminal", entrypoint: "the template's start command" };

/** Its words, and their tone. */
export function outcomeOf(command) {
  const { state, status, reason, exit_code: code, saved_at: savedAt } = command;
  if (wasHungUp(command)) return ["closed", "plain"];
  if (state === "running") return savedAt ? ["frozen", "calm"] : ["running", "accent"];
  if (state === "lost") return ["lost", "warn"];
  if (state === "forgotten") return ["ended", "plain"];
  if (status === "timed_out") return ["timed out", "bad"];
  const word = reason ? "out of memory, exit" : status === "signaled" ? "killed, exit" : "exit";
  return [`${word} ${code}`, code ? "bad" : "good"];
}

function notesOf(command) {
  const tookMs = Date.parse(command.ended_at) - Date.parse(command.started_at);
  return [
    tookMs >= 0 && duration(tookMs),
    command.user && `${command.user} in ${command.cwd}`,
    KINDS[command.kind],
    command.is_inherited && "started in the parent",
    command.state === "lost" && "a stop, a crash or a rollback came before its exit",
    command.output_bytes === 0 && command.state !== "running" && "no output",
  ];
}

/** Returns an element with `update(entry)`. `after` follows a kill. */
export function commandRow(box, signal, after) {
  const [head, left, foot] = [h("div"), h("ul.left"), h("footer")];
  const log = h("pre.log", { hidden: true, "aria-label": "Output", role: "group" });
  const element = h("div.command", {}, head, log, foot, left);
  let [isOpen, isInView, isReading] = [false, false, false];
  let entry, shown;

  const killer = (process) =>
    box.sandbox.state === "running" &&
    button("Kill", () => kill(box, process, after), { look: "small danger", key: `kill ${process.pid}` });

  function toggle() {
    element.classList.toggle("open", (isOpen = !isOpen));
    update(entry);
  }

  function update(current) {
    const { command, processes, key } = (entry = current);
    const title = h(
      "button.row-link",
      { type: "button", "data-key": key, "aria-expanded": isOpen, click: toggle },
      h("code", {}, lineOf(command)),
    );
    const aside = h(
      "div.actions",
      {},
      badge(...outcomeOf(command)),
      command.state === "running" && killer(command),
    );
    fill(head, h("div.line", {}, title, aside), h("small", {}, notesOf(command).filter(Boolean).join(" · ")));
    const process = (each) =>
      h(
        "li.line",
        {},
        h("span", {}, badge("still running", "accent"), h("code", {}, lineOf(each))),
        killer(each),
      );
    const more = processes.length - MOST_PROCESSES;
    fill(
      left,
      processes.slice(0, MOST_PROCESSES).map(process),
      more > 0 && h("li.muted", {}, `and ${plural(more, "more process", "more processes")}, under Processes`),
    );
    showOutput();
  }

  async function showOutput() {
    const { process_id: id, output_bytes: size, saved_at: savedAt } = entry.command;
    const wanted = `${size} ${savedAt} ${isOpen}`;
    if (!isInView || isReading || wanted === shown || signal.aborted) return;
    isReading = true;
    try {
      const tail = size ? await readTail(box, id, isOpen ? OPEN_BYTES : PREVIEW_BYTES) : { chunks: [], end: 0 };
      await afterPress();
      draw(tail);
      shown = wanted;
      queueMicrotask(showOutput); // It may have changed meanwhile.
    } catch (error) {
      if (!(error instanceof ApiError)) throw error;
      fill(foot, h("small", {}, `Its output cannot be read. ${error.message}`));
      if (error.status !== 404) setTimeout(() => element.isConnected && showOutput(), RETRY_MS);
    } finally {
      isReading = false;
    }
  }

  function draw({ chunks, end }) {
    const followsEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 4 || log.tabIndex < 0;
    const read = chunks.reduce((sum, chunk) => sum + chunk.bytes.length, 0);
    const runs = runsOf(chunks).map(({ stream, text }) => h(`span.${stream}`, {}, text));
    fill(log, h("div", {}, runs)).hidden = !chunks.length;
    log.tabIndex = isOpen ? 0 : -1;
    if (followsEnd) log.scrollTop = log.scrollHeight;
    const { key } = entry;
    const isCut = read < end || log.firstChild.offsetHeight > log.clientHeight;
    const note =
      read < end && (read ? `Showing ${bytes(read)} of ${bytes(end)}.` : "Its output is no longer kept.");
    const more = button("Show more", toggle, { look: "quiet small", key: `more ${key}` });
    if (!isOpen) return fill(foot, read ? isCut && more : note && h("small", {}, note));
    const less = button("Show less", toggle, { look: "quiet small", key: `more ${key}` });
    fill(foot, less, note && h("small", {}, note), copyable(`space logs ${box.id} ${key.slice(-12)}`));
  }

  const observer = new IntersectionObserver((changes) => {
    isInView = changes.at(-1).isIntersecting;
    showOutput();
  });
  observer.observe(element);
  return Object.assign(element, { update, dispose: () => observer.disconnect() });
}
