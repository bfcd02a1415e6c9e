/** The SDK gives up on a server after 100 seconds of silence. None of these is that. */

import assert from "node:assert/strict";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { cuttingProxy, variable } from "./support.js";

const SILENCE_S = 110;

test("a silent command, a slow reader and a slow upload outlast the timeouts", async (t) => {
  const proxy = await cuttingProxy(t);
  const sandbox = await proxy.client.connect(variable("TEST_SANDBOX"));
  let attaches = 0;
  proxy.onRequest = (text) => {
    attaches += Number(/^POST \S+:attach /.test(text));
  };
  async function* slowly() {
    yield "a";
    await sleep(SILENCE_S * 1000);
    yield "b";
  }
  const unread = await sandbox.stream("head -c 50M /dev/zero");
  const [result, written] = await Promise.all([
    sandbox.run(`sleep ${SILENCE_S}; echo done`),
    sandbox.files.write("/tmp/slow", slowly()),
  ]);
  assert.deepEqual([result.stdout, written.sizeBytes], ["done\n", 2]);
  assert.equal((await unread.wait()).stdoutBytes.length, 50 << 20);
  assert.equal(attaches, 0);
});
