import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { test } from "node:test";
import { Client, Conflict, InvalidRequest, NotFound, Sandbox, Unauthorized } from "space-sandbox";

const client = new Client();

test("a sandbox is found, forked and deleted", async () => {
  const name = `ts-${randomUUID()}`;
  const metadata = { my_run: name, trial: 1, is_test: true };
  {
    await using sandbox = await Sandbox.create({ name, metadata, env: { A: "1" }, maxLifetimeMs: 3_600_000 });
    assert.equal((await client.connect(name)).id, sandbox.id);
    const [listed, ...others] = await client.list({ metadata, state: "running" });
    assert.deepEqual([listed?.id, listed?.metadata, others], [sandbox.id, metadata, []]);
    assert.ok(listed && listed.effectiveResources.memoryMib > 0 && listed.expiresAt instanceof Date);
    await assert.rejects(client.create({ name }), Conflict);
    await sandbox.rename(null);
    await assert.rejects(client.connect(name), NotFound);

    const shell = await sandbox.openShell();
    await shell.run("B=2");
    await using copy = await sandbox.fork();
    assert.equal((await copy.shell(shell.name).run("echo $A $B")).stdout, "1 2\n");
  }
  assert.deepEqual(await client.list({ metadata }), []);
});

test("the server's refusals are typed", async () => {
  await assert.rejects(
    client.create({ memoryMib: 1 }),
    (error) => error instanceof InvalidRequest && error.details.field === "resources.memory_mib" && !error.retryable,
  );
  await assert.rejects(client.deleteMany({ metadata: {} }), InvalidRequest);
  const stranger = new Client({ apiKey: "spk_wrong" });
  await assert.rejects(stranger.list(), Unauthorized);
  await assert.rejects(stranger.templates.load("none", import.meta.dirname), Unauthorized);
  assert.ok((await client.templates.list()).some((template) => template.name === "base"));
});
