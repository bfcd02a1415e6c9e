// Merges commands, egress decisions and lifecycle events into one list, newest first.

/** The server's time for the command, which is in its id. The guest's clock can be half a second behind that. */
const requestedAt = (processId) => parseInt(processId.slice(-36, -23).replace("-", ""), 16) || 0;

/** A terminal that SIGHUP has ended was closed, and has not failed. */
export const wasHungUp = ({ kind, exit_code: code }) => kind === "terminal" && code === 129;

/** Each entry has a `key`, a `kind`, a time `at`, and whether it `isProblem` or `isRunning`. */
export function entriesOf({ commands, background, egress, lifecycle, operations }) {
  const left = new Map();
  for (const process of background)
    left.set(process.origin_id, [...(left.get(process.origin_id) ?? []), process]);
  const known = new Set(commands.map((command) => command.process_id));
  const forgotten = [...left].filter(([id]) => !known.has(id));
  const entries = [
    ...egress.map(egressEntry),
    ...commands.map((command) => commandEntry(command, left.get(command.process_id) ?? [])),
    ...forgotten.map(([id, processes]) => ({
      ...{ key: id, kind: "command", at: requestedAt(id), isRunning: true, processes },
      command: { process_id: id, command: processes[0].origin_command, state: "forgotten" },
    })),
    ...lifecycle.filter(isNews).map((event) => lifecycleEntry(event, operations.get(event.operation_id))),
  ];
  return folded(entries.sort((a, b) => b.at - a.at));
}

function commandEntry(command, processes) {
  return {
    key: command.process_id,
    kind: "command",
    at: Math.max(requestedAt(command.process_id), Date.parse(command.started_at)),
    isProblem: command.state === "lost" || (Boolean(command.exit_code) && !wasHungUp(command)),
    isRunning: command.state === "running" || processes.length > 0,
    command,
    processes,
  };
}

function egressEntry(event) {
  const isProblem = event.decision === "deny";
  return { key: `egress ${event.id}`, kind: "egress", at: Date.parse(event.at), isProblem, events: [event] };
}

/** A change of state is told by the operation that caused it. A crash and a shortage of memory have none. */
const isNews = (event) => event.operation_id || event.event.reason;

/** At the time of the request, so that a create or a wake comes before the command that waited for it. */
function lifecycleEntry(event, operation) {
  return {
    key: `lifecycle ${event.sequence}`,
    kind: "lifecycle",
    at: Date.parse(operation?.created_at ?? event.created_at),
    isProblem: event.event.state !== "succeeded",
    event,
    operation,
  };
}

/** The lookup of a name, the connection to it and its requests are alike, unless a secret was involved. */
function likenessOf({ name, address, port, decision, ground, rule, method, path, secrets }) {
  const isWeb = name && [null, 80, 443].includes(port);
  return JSON.stringify([
    name ?? address,
    isWeb || port,
    decision,
    ground,
    rule,
    path && [method, path, secrets],
  ]);
}

/** Between two other entries, decisions that are alike become one entry, at the place of the first. */
function folded(entries) {
  const [kept, firsts] = [[], new Map()];
  for (const entry of entries.toReversed()) {
    const likeness = entry.events && likenessOf(entry.events[0]);
    if (!likeness) firsts.clear();
    else if (firsts.has(likeness)) {
      firsts.get(likeness).events.push(...entry.events);
      continue;
    } else firsts.set(likeness, entry);
    kept.push(entry);
  }
  return kept.reverse();
}
