// A shell in a sandbox, joined to a terminal by a session's WebSocket. It outlives the connection.

import { call, get, list } from "../core/api.js";
import { SHELL, isConsoleShell } from "./commands.js";
import { GAP, Output, bytesOf, readTail } from "./output.js";

const INPUT_BYTES = 16_384;
// The terminal answers some output by itself, and a guest need not read the answers.
const MOST_UNSENT_BYTES = 4 * 2 ** 20;
const MOST_REPLAYED_BYTES = 512 * 1024;
// An attach after this event gets only new output.
const PAST_THE_END = "9".repeat(18);
const SIGHUP = 1;

/** The console's shells that run, newest first. Null if the sandbox's agent is too old to keep one for later. */
export async function listShells(box) {
  try {
    const { data } = await list(`${box.path}/commands`, { state: "running", passive: true });
    return data.filter((command) => command.kind === "terminal" && isConsoleShell(command));
  } catch (error) {
    if (error.status === 412) return null;
    throw error;
  }
}

/** Without `isKept` it ends with its connection or after 12 hours, since an old agent never takes it for idle. */
export async function startShell(box, terminal, onStatus, isKept) {
  const body = { command: SHELL, size: sizeOf(terminal), timeout: isKept ? undefined : "12h" };
  const session = await call("POST", `${box.path}/terminal-sessions`, { body });
  return connect(box, terminal, onStatus, session, { isKept });
}

/** Draws what it has printed, or the end of that, and goes on from there. */
export async function resumeShell(box, terminal, onStatus, processId) {
  const { output_bytes: size } = await get(`${box.path}/commands/${processId}`);
  const tail = size > MOST_REPLAYED_BYTES && (await readTail(box, processId, MOST_REPLAYED_BYTES));
  const session = await call("POST", `${box.path}/processes/${processId}:attach`);
  return connect(box, terminal, onStatus, session, { isKept: true, tail, replayBytes: tail ? 0 : size });
}

/** `onStatus` hears `connected`, `waiting` while the sandbox is not running, and at last `ended` or `disconnected`,
 * with the reason. */
function connect(
  box,
  terminal,
  onStatus,
  { process_id: processId, attach },
  { isKept, tail, replayBytes = 0 },
) {
  const query = tail ? `?after=${PAST_THE_END}` : "";
  const socket = new WebSocket(location.origin.replace("http", "ws") + attach.url + query);
  const output = new Output(terminal);
  let [isLive, isWaiting, isOver, isClosing, hasSkipped] = [false, false, false, false, !tail];
  let problem = "The connection was lost.";

  // Only while it runs, since input or a new size could wake it.
  const send = (frame) =>
    isLive && socket.readyState === WebSocket.OPEN && socket.send(JSON.stringify(frame));
  const resize = () => send({ type: "resize", ...sizeOf(terminal) });
  const hangUp = () => send({ type: "signal", signal: SIGHUP });

  function type(bytes) {
    for (let at = 0; at < bytes.length && socket.bufferedAmount < MOST_UNSENT_BYTES; at += INPUT_BYTES) {
      send({
        type: "input",
        data_base64: btoa(String.fromCharCode(...bytes.subarray(at, at + INPUT_BYTES))),
      });
    }
  }

  /** Input waits until the old output is drawn, or the terminal's answers to old queries would be typed. */
  function goLive() {
    replayBytes = 0;
    terminal.write("", () => {
      if (isOver || isWaiting) return;
      isLive = true;
      resize();
      onStatus("connected");
    });
  }

  function show(frame) {
    const bytes = bytesOf(atob(frame.data_base64));
    if (!replayBytes) return output.add(bytes);
    terminal.write(bytes);
    if ((replayBytes -= bytes.length) <= 0) goLive();
  }

  async function noteGap() {
    if (replayBytes) goLive();
    if (hasSkipped) return output.noteGap();
    hasSkipped = true; // This attach asked for the gap, and the tail fills it, unless more has been printed since.
    const now = await get(`${box.path}/commands/${processId}`).catch(() => null);
    if (now?.output_bytes !== tail.end) output.noteGap();
  }

  function finish(status, why) {
    if (isOver) return;
    if (!isKept) hangUp();
    [isOver, isLive] = [true, false];
    socket.close();
    listeners.forEach((listener) => listener.dispose());
    onStatus(isKept ? status : "ended", why);
  }

  const handlers = {
    process_started: () => replayBytes || goLive(),
    backend_reconnected: () => {
      isWaiting = false;
      goLive();
    },
    backend_reconnecting: () => {
      [isLive, isWaiting] = [false, true];
      onStatus("waiting");
    },
    stdout: show,
    stderr: show,
    resync_required: noteGap,
    process_exited: ({ exit_code: code }) => {
      isLive = false;
      finish("ended", isClosing ? "The shell is closed." : `The shell exited with code ${code}.`);
    },
    error: (frame) => (problem = `The connection has ended: ${frame.message}.`),
  };
  const listeners = [
    terminal.onData((text) => type(new TextEncoder().encode(text))),
    terminal.onBinary((text) => type(bytesOf(text))),
    terminal.onResize(resize),
  ];
  if (tail) for (const part of [GAP, ...tail.chunks.map(({ bytes }) => bytes)]) terminal.write(part);
  socket.onopen = () => socket.send(JSON.stringify({ type: "attach", token: attach.token }));
  socket.onclose = () => finish("disconnected", problem);
  socket.onmessage = (message) => {
    const frame = JSON.parse(message.data);
    if (!isOver) handlers[frame.type]?.(frame);
  };
  return {
    processId,
    detach: () => finish("disconnected", problem),
    /** As closing a terminal's window does, which leaves the jobs under nohup running. */
    close() {
      isClosing = true;
      hangUp();
    },
  };
}

const sizeOf = ({ cols, rows }) => ({ cols, rows });
