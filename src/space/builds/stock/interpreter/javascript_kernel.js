// The JavaScript kernel. V8's REPL mode gives top-level await, and lets a cell declare a name again.
"use strict";
const fs = require("node:fs");
const { Session } = require("node:inspector");
const { createRequire } = require("node:module");
const net = require("node:net");
const readline = require("node:readline");
const util = require("node:util");
const vm = require("node:vm");

const MAX_ERROR_CHARS = 256 * 1024;
const [cellsFd, eventsFd] = process.argv.splice(2).map(Number);
const session = new Session();
let interrupt = () => {};

function send(event) {
  // The first line break ends any line that an interrupt has cut short.
  const line = Buffer.from(`\n${JSON.stringify(event)}\n`);
  for (let sent = 0; sent < line.length; ) sent += fs.writeSync(eventsFd, line, sent);
}

// The inspector gives only a handle, so the value comes back through a global.
function valueOf({ objectId, unserializableValue, value }) {
  session.post("Runtime.callFunctionOn", {
    objectId: globalId,
    functionDeclaration: "function (value) { this[Symbol.for('space.value')] = value }",
    arguments: [{ objectId, unserializableValue, value }],
  });
  return globalThis[Symbol.for("space.value")];
}

function evaluate(code) {
  return new Promise((resolve, reject) => {
    interrupt = () => reject(Object.assign(new Error("the cell was interrupted"), { name: "Interrupted" }));
    const start = () => {
      send({ type: "started" });
      const asked = { expression: code, replMode: true, awaitPromise: true, objectGroup: "cell" };
      session.post("Runtime.evaluate", asked, (failure, answer) => {
        if (failure) interrupt();
        else if (answer.exceptionDetails) reject(valueOf(answer.exceptionDetails.exception));
        else resolve(valueOf(answer.result));
      });
    };
    // Only this stops a loop that never yields.
    vm.runInContext("start()", Object.assign(launcher, { start }), { breakOnSigint: true, displayErrors: false });
  });
}

function resultOf(value) {
  const result = { type: "result", is_main_result: true };
  result.text = typeof value === "string" ? value : util.inspect(value);
  if (Array.isArray(value) || value?.constructor === Object) {
    try {
      result.json = JSON.parse(JSON.stringify(value));
    } catch {} // It has a cycle or a BigInt.
  }
  return result;
}

function errorOf(thrown) {
  const isError = util.types.isNativeError(thrown);
  const value = isError ? String(thrown.message) : util.inspect(thrown);
  const frames = String((isError && thrown.stack) || value).split("\n");
  const ours = frames.findIndex((frame) => /^\s+at .*(node:inspector|javascript_kernel)/.test(frame));
  return {
    type: "error",
    name: isError ? String(thrown.name) : "Error",
    value: value.slice(0, MAX_ERROR_CHARS),
    traceback: frames.slice(0, ours < 0 ? undefined : ours).join("\n").slice(0, MAX_ERROR_CHARS),
  };
}

async function run({ code, env }) {
  const before = Object.keys(env).map((name) => [name, process.env[name]]);
  Object.assign(process.env, env);
  try {
    const value = await evaluate(code);
    if (value !== undefined) send(resultOf(value));
  } catch (thrown) {
    send(errorOf(thrown));
  }
  for (const [name, value] of before) {
    if (value === undefined) delete process.env[name];
    else process.env[name] = value;
  }
  session.post("Runtime.releaseObjectGroup", { objectGroup: "cell" });
  send({ type: "done" });
}

const launcher = vm.createContext();
let globalId;
session.connect();
session.post("Runtime.evaluate", { expression: "globalThis" }, (_, answer) => (globalId = answer.result.objectId));
globalThis.require = createRequire(`${process.cwd()}/`);
// All of a cell's output must be in the pipes before its `done` is.
for (const stream of [process.stdout, process.stderr]) stream._handle.setBlocking(true);
process.on("SIGINT", () => interrupt());
process.on("uncaughtException", (thrown) => console.error(thrown));

readline
  .createInterface({ input: new net.Socket({ fd: cellsFd, writable: false }) })
  .on("line", (line) => run(JSON.parse(line)))
  .on("close", () => process.exit());
send({ type: "ready" });
