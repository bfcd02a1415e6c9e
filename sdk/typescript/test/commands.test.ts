import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { randomBytes } from "node:crypto";
import { test } from "node:test";
import { promisify } from "node:util";
import { CommandFailed, CommandTimedOut, InvalidRequest, NotFound, Sandbox } from "space-sandbox";
import { all, eventually, variable } from "./support.js";

const sandbox = await Sandbox.connect(variable("TEST_SANDBOX"));

const isRunning = async (word: string) =>
  (await sandbox.processes()).some((process) => process.command.join(" ").includes(word));

test("a result has both streams and the exit code", async () => {
  const options = { cwd: "/tmp", env: { WORD: "héllo 😀" } };
  const result = await sandbox.run(String.raw`echo "$WORD $PWD"; printf '\033[2J\377' >&2; exit 3`, options);
  assert.deepEqual([result.stdout, result.exitCode, result.truncated], ["héllo 😀 /tmp\n", 3, false]);
  assert.deepEqual(result.stderrBytes, Uint8Array.of(27, 91, 50, 74, 255));
  assert.throws(() => result.check(), CommandFailed);
  assert.throws(() => result.check(), { message: "exit code 3 (exited): \\u{1b}[2J\ufffd" });
  assert.equal((await sandbox.run(["echo", "$HOME; x"])).check().stdout, "$HOME; x\n");
  await assert.rejects(sandbox.run("true", { cwd: "/missing" }), InvalidRequest);
  const late = await sandbox.run("sleep 600", { timeoutMs: 50 });
  assert.throws(() => late.check(), CommandTimedOut);
});

test("input of any size arrives whole, and need not be read", async () => {
  const input = new Uint8Array(randomBytes(3 << 20));
  assert.deepEqual((await sandbox.run("cat", { input })).stdoutBytes, input);
  assert.equal((await sandbox.run("true", { input })).exitCode, 0);
  assert.equal((await sandbox.run("exec <&-; sleep 0.3; echo closed", { input })).stdout, "closed\n");
  assert.equal((await sandbox.run("cat", { input: "" })).stdout, "");
});

test("writes keep their order, and a loop loses nothing to a wait beside it", async () => {
  const cat = await sandbox.stream("cat", { stdin: true });
  const [pieces, result] = await Promise.all([all(cat), cat.wait(), cat.write("a"), cat.write("é"), cat.closeStdin()]);
  assert.equal(pieces.map((piece) => piece.text).join(""), "aé");
  assert.equal(result.exitCode, 0);
});

test("a terminal has its size, and can be resized", async () => {
  const terminal = await sandbox.stream("stty size; read; stty size", { pty: { cols: 100, rows: 30 } });
  await eventually(async () => (await terminal.output()).stdout.includes("30 100"));
  await terminal.resize(50, 10);
  await terminal.write("\n");
  assert.match((await terminal.wait()).stdout, /^30 100\s+10 50\s+$/);
});

test("an aborted wait leaves the command running, and loses nothing", async () => {
  const job = await sandbox.spawn("trap 'echo bye; exit 7' TERM; echo started; sleep 600 & wait");
  await eventually(async () => (await job.output()).stdout);
  await assert.rejects(job.wait({ signal: AbortSignal.timeout(300) }), { name: "TimeoutError" });
  assert.equal(await job.poll(), null);
  await job.sendSignal("SIGTERM");
  const { exitCode, stdout } = await job.wait();
  assert.deepEqual([exitCode, stdout], [7, "started\nbye\n"]);
  assert.equal((await sandbox.process(job.id).wait()).stdout, stdout);
  assert.equal((await job.output({ offset: -4 })).stdout, "bye\n");
  assert.ok((await sandbox.history()).find((each) => each.processId === job.id)?.endedAt instanceof Date);
});

test("an abort kills a command, and so does the end of await using", async () => {
  const controller = new AbortController();
  const { signal } = controller;
  const streamed = await sandbox.stream("sleep 601", { signal });
  const calls = [sandbox.run("sleep 602", { signal }), all(streamed)];
  await eventually(() => isRunning("sleep 602"));
  controller.abort();
  await Promise.all(calls.map((call) => assert.rejects(call, { name: "AbortError" })));
  {
    await using _ = await sandbox.spawn("sleep 603");
    assert.ok(await isRunning("sleep 603"));
  }
  await eventually(async () => !(await isRunning("sleep 60")));
});

test("what a command leaves behind can be listed and killed", async () => {
  await sandbox.run("nohup sleep 700 >/dev/null 2>&1 &");
  // Not `nohup sleep 700`, which has no command line for a moment as it becomes that.
  const left = async () => (await sandbox.backgroundProcesses()).find((each) => each.command.join(" ") === "sleep 700");
  await eventually(left);
  await sandbox.killBackground((await left())?.pid ?? 0);
  assert.equal(await left(), undefined);
});

test("a shell keeps its state through a timeout", async () => {
  {
    await using shell = await sandbox.openShell({ name: "main", env: { A: "1" } });
    await shell.run("cd /etc; B=2");
    assert.equal((await shell.run("sleep 600", { timeoutMs: 50 })).status, "timed_out");
    assert.equal(
      (await sandbox.shell("main").run("read c; echo $PWD $A $B $c", { input: "3\n" })).stdout,
      "/etc 1 2 3\n",
    );
    assert.equal((await (await shell.spawn("echo $B")).wait()).stdout, "2\n");
    assert.equal((await shell.info()).isBash, true);
  }
  assert.ok((await sandbox.shells()).every((shell) => shell.state === "ended"));
  await assert.rejects(sandbox.shell("other").run("true"), NotFound);
});

test("a program finds this machine's server, and exits while its commands run on", async () => {
  const program = `
    const sandbox = await (await import("space-sandbox")).Sandbox.connect(process.env.TEST_SANDBOX);
    const cat = await sandbox.spawn("cat", { stdin: true });
    await cat.write("kept");
    const endless = await sandbox.stream("echo once; sleep 800");
    for await (const _ of endless) break;
    console.log(cat.id, endless.id);`;
  const env = { TEST_SANDBOX: sandbox.id, SPACE_DATA_DIR: variable("TEST_DATA_DIR") };
  const { stdout } = await promisify(execFile)(process.execPath, ["--input-type=module", "-e", program], { env });
  for (const id of stdout.trim().split(" ")) {
    await using left = sandbox.process(id);
    assert.equal(await left.poll(), null);
  }
});
