// The terminal's tab. A shell counts as activity, so it starts only when asked for, and ends with the page.

import { fill, h } from "../core/dom.js";
import { can, session } from "../core/session.js";
import { card } from "../ui/blocks.js";
import { badge, button, copyable } from "../ui/controls.js";
import { empty, membersOnly } from "../ui/states.js";
import { asleep } from "./asleep.js";
import { openShell } from "./shell.js";
import { loadXterm } from "./xterm.js";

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

export function terminalTab(box, signal) {
  if (!can("member")) return card(membersOnly("A terminal"));
  const [element, bar, screen] = [card(), h("header.card-head"), h("div")];
  let terminal, fit, shell;

  function invite() {
    if (terminal) return;
    const text = "The sandbox stays awake while a shell is open. Leaving its page closes the shell.";
    const start = button("Open terminal", open, { icon: "terminal", look: "primary" });
    fill(
      element,
      box.sandbox.state === "running"
        ? empty("terminal", "A shell in this sandbox", text, start)
        : asleep(box, "A shell opens"),
    );
  }

  function onStatus(status, why) {
    const said = {
      connected: "Ctrl+F6 leaves the terminal.",
      waiting: "It goes on when the sandbox runs again.",
      ended: why,
    };
    const action =
      status === "ended"
        ? button("New shell", open, { look: "small" })
        : button("Close", () => shell.close(), { look: "small" });
    const tone = { connected: "good", waiting: "warn", ended: "plain" }[status];
    fill(
      bar,
      h("div.actions", { role: "status" }, badge(status, tone), h("span.muted", {}, said[status] ?? "")),
      status !== "connecting" && action,
    );
  }

  async function open() {
    const xterm = await loadXterm();
    if (!xterm) {
      const text =
        "Set-up could not get xterm.js from Debian. Run space setup on the server, and restart it. Meanwhile:";
      return fill(
        element,
        empty("warning", "The terminal is not installed", text, copyable(`space shell ${box.id}`)),
      );
    }
    if (signal.aborted) return;
    fill(element, bar, h("div.screen", {}, screen));
    if (!terminal) {
      terminal = new xterm.Terminal(OPTIONS);
      terminal.loadAddon((fit = new xterm.FitAddon()));
      // xterm.js repeats these as often as it is told, so a few bytes from a guest could freeze the tab.
      for (const final of "LMSTIZb")
        terminal.parser.registerCsiHandler({ final }, ([count]) => count > MOST_REPEATS);
      terminal.attachCustomKeyEventHandler((event) => {
        const leaves = event.ctrlKey && event.key === "F6";
        if (leaves) bar.querySelector("button")?.focus();
        return !leaves;
      });
      terminal.open(screen);
      new ResizeObserver(() => screen.offsetWidth && fit.fit()).observe(screen);
    }
    terminal.reset();
    fit.fit();
    terminal.focus();
    onStatus("connecting");
    try {
      shell = await openShell(box, terminal, onStatus);
    } catch (error) {
      onStatus("ended", "The shell could not be opened.");
      throw error;
    }
    if (signal.aborted) shell.close();
  }

  box.addEventListener("state", invite, { signal });
  addEventListener("pagehide", () => shell?.close(), { signal });
  session.addEventListener("ending", (event) => event.detail.push(shell?.close()), { signal });
  signal.addEventListener("abort", () => {
    shell?.close();
    // xterm.js does not cancel the frames that it has asked for, and they fail once it is disposed of.
    setTimeout(() => terminal?.dispose(), 1000);
  });
  invite();
  return Object.assign(element, { enter: () => (terminal ?? element.querySelector("button"))?.focus() });
}
