// A shell in a sandbox, joined to a terminal by a session's WebSocket.

import { call } from "../core/api.js";
import { Output } from "./output.js";

const COMMAND = ["/bin/sh", "-c", "command -v bash >/dev/null && exec bash -l; exec sh -l"];
// A running shell keeps its sandbox from idling, so one whose browser has crashed must end some time.
const LONGEST = "12h";
const INPUT_BYTES = 16_384;
// The terminal answers some output by itself, and a guest need not read the answers.
const MOST_UNSENT_BYTES = 4 * 2 ** 20;
const SIGHUP = 1;

/** `onStatus` hears `connected`, `waiting` while the sandbox is not running, and once `ended`, with the reason. */
export async function openShell(box, terminal, onStatus) {
  const size = () => ({ cols: terminal.cols, rows: terminal.rows });
  const body = { command: COMMAND, size: size(), env: { TERM: "xterm-256color" }, timeout: LONGEST };
  const { id, attach } = await call("POST", `${box.path}/terminal-sessions`, { body });
  const socket = new WebSocket(location.origin.replace("http", "ws") + attach.url);
  const output = new Output(terminal);
  const show = (frame) => output.add(bytesOf(atob(frame.data_base64)));
  let [isLive, isOver] = [false, false];

  // Only while it runs, since input or a new size could wake it.
  const send = (frame) =>
    isLive && socket.readyState === WebSocket.OPEN && socket.send(JSON.stringify(frame));

  function type(bytes) {
    for (let at = 0; at < bytes.length && socket.bufferedAmount < MOST_UNSENT_BYTES; at += INPUT_BYTES) {
      send({
        type: "input",
        data_base64: btoa(String.fromCharCode(...bytes.subarray(at, at + INPUT_BYTES))),
      });
    }
  }

  function connected() {
    isLive = true;
    send({ type: "resize", ...size() });
    onStatus("connected");
  }

  async function end(why) {
    if (isOver) return;
    send({ type: "signal", signal: SIGHUP }); // The socket has its own token, which may outlast the sign-in.
    [isOver, isLive] = [true, false];
    socket.close();
    listeners.forEach((listener) => listener.dispose());
    onStatus("ended", why);
    // If this fails too, the shell is still under Processes, and has its timeout.
    await call("DELETE", `${box.path}/sessions/${id}`, { keepalive: true }).catch(() => {});
  }

  let problem = "The connection was lost.";
  const handlers = {
    process_started: connected,
    backend_reconnected: connected,
    backend_reconnecting: () => {
      isLive = false;
      onStatus("waiting");
    },
    stdout: show,
    stderr: show,
    resync_required: () => output.noteGap(),
    process_exited: (frame) => end(`The shell exited with code ${frame.exit_code}.`),
    error: (frame) => (problem = `The shell has ended: ${frame.message}.`),
  };
  const listeners = [
    terminal.onData((text) => type(new TextEncoder().encode(text))),
    terminal.onBinary((text) => type(bytesOf(text))),
    terminal.onResize(() => send({ type: "resize", ...size() })),
  ];
  socket.onopen = () => socket.send(JSON.stringify({ type: "attach", token: attach.token }));
  socket.onclose = () => end(problem);
  socket.onmessage = (message) => {
    const frame = JSON.parse(message.data);
    handlers[frame.type]?.(frame);
  };
  return { close: () => end("The shell is closed.") };
}

function bytesOf(text) {
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return bytes;
}
