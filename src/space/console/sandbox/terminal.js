// The terminal's tab. A shell starts only when asked for, and is attached to only while this tab is shown.

import { fill, h } from "../core/dom.js";
import { when } from "../core/format.js";
import { can } from "../core/session.js";
import { card, cardHead } from "../ui/blocks.js";
import { badge, button, copyable } from "../ui/controls.js";
import { empty, membersOnly } from "../ui/states.js";
import { table } from "../ui/table.js";
import { attempt } from "../ui/toast.js";
import { whileRunning } from "./asleep.js";
import { listShells, resumeShell, startShell } from "./shell.js";
import { loadXterm } from "./xterm.js";

// This browser's shell in each sandbox. Another user's is attached to only on request.
const KEY = "space.shells";
const MOST_REMEMBERED = 100;
const MOST_REPEATS = 1000;
const OPTIONS = {
  fontFamily: getComputedStyle(document.documentElement).getPropertyValue("--mono"),
  fontSize: 13,
  lineHeight: 1.25,
  scrollback: 5000,
  cursorBlink: true,
  logLevel: "off", // Or it reports every byte of a guest's that it cannot parse.
  // A guest's text opens nothing.
  linkHandler: { activate() {} },
  theme: {
    ...{ background: "#0e0f14", foreground: "#dfe1e8", cursor: "#a5a0ff", selectionBackground: "#38386b" },
    ...{
      red: "#f87171",
      green: "#4ade80",
      yellow: "#facc15",
      blue: "#7aa2ff",
      magenta: "#c79bff",
      cyan: "#4fd6e8",
    },
  },
};

const remembered = () => localStorage.getItem(KEY)?.split(" ") ?? [];
const isOwn = (box, { process_id: id }) => remembered().includes(`${box.id}/${id}`);

function remember(box, processId) {
  const others = remembered().filter((each) => !each.startsWith(box.id));
  localStorage.setItem(KEY, [`${box.id}/${processId}`, ...others].slice(0, MOST_REMEMBERED).join(" "));
}

export function terminalTab(box, signal) {
  if (!can("member")) return card(membersOnly("A terminal"));
  const [element, bar, screen] = [h("div"), h("header.card-head"), h("div")];
  const inviting = new AbortController();
  let terminal, fit, shell, shellId, isKept;

  function invite(shells) {
    isKept = Boolean(shells);
    const own = shells?.find((each) => isOwn(box, each));
    if (own) return void queueMicrotask(() => attempt(() => open(own.process_id)));
    const text = isKept
      ? "It keeps running when you leave, and is here when you return. Left at its prompt, it lets the sandbox go idle."
      : "This sandbox runs an earlier release's agent, so the shell closes when you leave this tab.";
    const start = button("Open terminal", () => open(), { icon: "terminal", look: "primary" });
    const columns = [
      ["PID", ({ pid }) => pid, "muted"],
      ["Opened", (each) => [when(each.started_at), each.is_inherited && ", in the parent"], "grow"],
      ["", ({ process_id: id }) => button("Attach", () => open(id), { look: "small", key: id }), "end"],
    ];
    return [
      card(empty("terminal", "A shell in this sandbox", text, start)),
      shells?.length > 0 && card(cardHead("Shells that are open"), table("Open shells", columns, shells)),
    ];
  }

  function onStatus(status, why) {
    const small = (label, run, off) => button(label, run, { look: "small", key: "shell", off });
    const close = (off) => small("Close", () => shell.close(), off);
    const [tone, text, action] = {
      connecting: () => [],
      connected: () => ["good", "Ctrl+F6 leaves the terminal.", close()],
      waiting: () => ["warn", "It goes on when the sandbox runs again.", close("Wake the sandbox first.")],
      disconnected: () => ["bad", why, small("Reconnect", reconnect)],
      ended: () => ["plain", why, small("New shell", () => open())],
    }[status]();
    fill(bar, h("div.actions", { role: "status" }, badge(status, tone), h("span.muted", {}, text)), action);
  }

  async function reconnect() {
    const isRunning = (await listShells(box))?.some(({ process_id: id }) => id === shellId);
    return isRunning ? open(shellId) : onStatus("ended", "The shell is no longer running.");
  }

  function createTerminal(xterm) {
    terminal = new xterm.Terminal(OPTIONS);
    terminal.loadAddon((fit = new xterm.FitAddon()));
    // xterm.js repeats these as often as it is told, so a few bytes from a guest could freeze the tab.
    for (const final of "LMSTIZb")
      terminal.parser.registerCsiHandler({ final }, ([count]) => count > MOST_REPEATS);
    terminal.attachCustomKeyEventHandler((event) => {
      const leaves = event.ctrlKey && event.key === "F6";
      if (leaves) (bar.querySelector("button") ?? element.closest("main")).focus();
      return !leaves;
    });
    fill(element, card(bar, h("div.screen", {}, screen)));
    terminal.open(screen);
    new ResizeObserver(() => screen.offsetWidth && fit.fit()).observe(screen);
  }

  /** A new shell, or the one with this id. */
  async function open(processId) {
    inviting.abort();
    const xterm = await loadXterm();
    if (signal.aborted) return;
    if (!xterm) {
      const text =
        "Set-up could not get xterm.js from Debian. Run space setup on the server, and restart it. Meanwhile:";
      const instead = copyable(`space shell ${box.id}`);
      return fill(element, card(empty("warning", "The terminal is not installed", text, instead)));
    }
    if (!terminal) createTerminal(xterm);
    terminal.reset();
    fit.fit();
    terminal.focus();
    onStatus("connecting");
    shellId = processId;
    try {
      shell = await (processId
        ? resumeShell(box, terminal, onStatus, processId)
        : startShell(box, terminal, onStatus, isKept));
    } catch (error) {
      onStatus(processId ? "disconnected" : "ended", "The shell could not be opened.");
      throw error;
    }
    remember(box, (shellId = shell.processId));
    if (signal.aborted) shell.detach();
  }

  addEventListener("pagehide", () => shell?.detach(), { signal });
  signal.addEventListener("abort", () => {
    shell?.detach();
    // xterm.js does not cancel the frames that it has asked for, and they fail once it is disposed of.
    setTimeout(() => terminal?.dispose(), 1000);
  });
  const invitation = whileRunning(box, "A shell is available", {
    signal: AbortSignal.any([signal, inviting.signal]),
    everyMs: 3000,
    load: () => listShells(box),
    render: invite,
  });
  return fill(element, invitation);
}
