/** What CI has no time for. */

import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { test } from "node:test";
import { Client } from "space-sandbox";

const client = new Client();

test("a batch is created, forked and deleted", async () => {
  const metadata = { run: randomUUID() };
  const batch = await client.createMany(2, { metadata, name: metadata.run });
  const copies = await (await client.connect(`${metadata.run}-2`)).forkMany(2);
  const ids = [...batch, ...copies].map((sandbox) => sandbox.id);
  assert.deepEqual((await client.deleteMany({ metadata })).sort(), ids.sort());
  assert.equal(new Set(ids).size, 4);
});

test("a shell's state is rolled back, and outlasts a suspend", async () => {
  await using sandbox = await client.create();
  const shell = await sandbox.openShell();
  await shell.run("B=2");
  const checkpoint = await sandbox.checkpoint({ name: "before", temporary: true });
  assert.deepEqual([checkpoint.name, await sandbox.snapshots()], ["before", [checkpoint]]);
  await shell.run("B=3");
  await sandbox.rollback(checkpoint);
  await sandbox.suspend();
  await assert.rejects(sandbox.run("true"), { name: "Conflict", message: /suspended/ });
  await sandbox.wake();
  assert.equal((await shell.run("echo $B")).stdout, "2\n");
});

test("files outlast a stop, a volume its sandbox, and a checkpoint both", async () => {
  const volume = await client.volumes.create(`ts-${randomUUID()}`, { sizeMib: 16 });
  const volumes = [{ volume: volume.name, mount: "/data" }];
  {
    await using sandbox = await client.create({ volumes, idleTimeoutMs: 3_600_000, idleAction: "pause" });
    await sandbox.run("echo own >/root/note; echo kept >/data/note");
    await sandbox.setTimeout(7_200_000);
    await sandbox.stop();
    assert.equal(await sandbox.startFromDisk(), "own");
    assert.equal(await sandbox.files.readText("/root/note"), "own\n");
    assert.equal((await sandbox.resize({ memoryMib: 384 })).resources.memoryMib, 384);
  }
  assert.equal((await client.volumes.grow(volume.name, 32)).sizeMib, 32);
  {
    await using sandbox = await client.create({ volumes });
    assert.equal(await sandbox.files.readText("/data/note"), "kept\n");
  }
  await client.volumes.delete(volume.name);
  assert.ok(!(await client.volumes.list()).some(({ id }) => id === volume.id));

  const parent = await client.create();
  await parent.files.write("note", "saved");
  const checkpoint = await parent.checkpoint();
  await parent.delete();
  await using restored = await client.create({ snapshot: checkpoint.id });
  assert.equal(await restored.files.readText("note"), "saved");
  await client.deleteSnapshot(checkpoint);
  assert.deepEqual(await client.snapshots({ sandboxId: parent.id }), []);
});

test("a result keeps 256 MiB of a stream, and an upload is not held in memory", async () => {
  await using sandbox = await client.create();
  const before = process.memoryUsage.rss();
  let peak = before;
  async function* zeros() {
    for (let count = 0; count < 600; count++) {
      peak = Math.max(peak, process.memoryUsage.rss());
      yield new Uint8Array(1 << 20).fill(1);
    }
  }
  assert.equal((await sandbox.files.write("big", zeros())).sizeBytes, 600 << 20);
  assert.ok(peak - before < 400 << 20, `it grew by ${peak - before} bytes`);
  const result = await sandbox.run("head -c 257M big; echo end >&2");
  assert.deepEqual([result.stdoutBytes.length, result.stderr, result.truncated], [256 << 20, "end\n", true]);
});
