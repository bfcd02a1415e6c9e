/** The real server, behind a proxy that cuts connections. */

import assert from "node:assert/strict";
import { randomBytes, randomUUID } from "node:crypto";
import { test } from "node:test";
import { Client } from "space-sandbox";
import { all, cuttingProxy, eventually, variable } from "./support.js";

const ID = variable("TEST_SANDBOX");
const direct = await new Client().connect(ID);

test("output has no loss and no repeat, wherever its connections are cut", async (t) => {
  const proxy = await cuttingProxy(t);
  const sandbox = await proxy.client.connect(ID);
  const count = 150_000;
  proxy.cutAfterBytes = 400_007; // Above the largest frame.
  const pieces = await all(await sandbox.stream(`seq -f '%.0f€' ${count}; seq ${count} >&2`));
  const text = (stream: string) => pieces.flatMap((piece) => (piece.stream === stream ? piece.text : [])).join("");
  const expected = (suffix: string) => Array.from({ length: count }, (_, at) => `${at + 1}${suffix}\n`).join("");
  assert.ok(text("stdout") === expected("€"));
  assert.ok(text("stderr") === expected(""));
  assert.ok(proxy.cuts >= 4);
});

test("output and input go on after a reset", async (t) => {
  const proxy = await cuttingProxy(t);
  const cat = await (await proxy.client.connect(ID)).stream("cat", { stdin: true });
  await cat.write("one ");
  let text = "";
  for await (const piece of cat) {
    text += piece.text;
    if (text !== "one ") continue;
    proxy.cutAll();
    await eventually(async () => (await cat.poll()) === null); // By now it has seen the reset.
    await cat.write("two");
    await cat.closeStdin();
  }
  assert.equal(text, "one two");
});

test("a command or an edit whose response is lost happens once", async (t) => {
  const proxy = await cuttingProxy(t);
  const sandbox = await proxy.client.connect(ID);
  const path = `/tmp/${randomUUID()}`;
  proxy.loseAnswerTo = /^POST \S+\/commands /;
  assert.equal((await sandbox.run(`echo ran >>${path}; echo done`)).stdout, "done\n");
  proxy.loseAnswerTo = /^POST \S+:edit /;
  await sandbox.files.edit(path, "ran", "ran once");
  assert.equal(await direct.files.readText(path), "ran once\n");
  assert.equal(proxy.cuts, 2);
});

test("a create whose response is lost makes one sandbox, and none if it is aborted", async (t) => {
  const proxy = await cuttingProxy(t);
  const metadata = { run: randomUUID() };
  const count = async () => (await new Client().list({ metadata })).length;
  proxy.loseAnswerTo = /^POST \/v1\/sandboxes /;
  {
    await using _ = await proxy.client.create({ metadata });
    assert.deepEqual([proxy.cuts, await count()], [1, 1]);
  }
  const controller = new AbortController();
  let deletes = 0;
  proxy.loseAnswerTo = /^POST \/v1\/sandboxes /;
  proxy.onRequest = (text) => {
    controller.abort();
    deletes += Number(text.startsWith("DELETE"));
  };
  await assert.rejects(proxy.client.create({ metadata, signal: controller.signal }), { name: "AbortError" });
  await eventually(async () => deletes && !(await count()));
});

test("a file's download goes on from where it was cut", async (t) => {
  const proxy = await cuttingProxy(t);
  const content = new Uint8Array(randomBytes(3 << 20));
  await direct.files.write("/tmp/resumed", content);
  const { files } = await proxy.client.connect(ID);
  proxy.cutAfterBytes = 400_001;
  assert.deepEqual(await files.read("/tmp/resumed", { offset: 5, length: 3_000_000 }), content.slice(5, 3_000_005));
  assert.ok(proxy.cuts >= 7);
});

test("lifecycle events miss nothing across a cut, and a watch says that it may have", async (t) => {
  const proxy = await cuttingProxy(t);
  const sandbox = await proxy.client.connect(ID);
  await direct.files.mkdir("/tmp/watched");
  await using events = await sandbox.events();
  await using changes = await sandbox.files.watch("/tmp/watched");
  proxy.cutAll();
  await direct.pause();
  await direct.wake();
  const types = [];
  for await (const { eventType } of events) {
    if (eventType.startsWith("sandbox.")) types.push(eventType);
    if (eventType === "sandbox.running") break;
  }
  assert.equal(types.filter((type) => type === "sandbox.paused").length, 1);
  const kinds = [];
  for await (const { kind, path } of changes) {
    kinds.push(kind);
    if (kind === "missed") await direct.files.mkdir("/tmp/watched/new");
    else if (path.endsWith("new")) break;
  }
  assert.deepEqual([kinds[0], kinds.at(-1)], ["missed", "created"]);
});

test("a stream that breaks while its sandbox is paused goes on after the wake", async (t) => {
  const proxy = await cuttingProxy(t);
  const job = await (await proxy.client.connect(ID)).stream("echo a; until [ -e /tmp/go ]; do sleep 0.1; done; echo b");
  const waiting = job.wait();
  await direct.pause();
  const polled = new Promise((resolve) => {
    proxy.onRequest = (text) => text.startsWith(`GET /v1/sandboxes/${ID} `) && resolve(text);
  });
  proxy.cutAll();
  await Promise.race([polled, waiting]).finally(() => direct.wake());
  await direct.files.write("/tmp/go", "");
  assert.equal((await waiting).stdout, "a\nb\n");
});
