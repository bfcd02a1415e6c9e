import assert from "node:assert/strict";
import { test } from "node:test";
import { inspect } from "node:util";
import { Conflict, InvalidRequest, NotFound, RateLimited, ServiceUnavailable, SpaceError } from "space-sandbox";
import { Agent, getGlobalDispatcher, setGlobalDispatcher } from "undici";
import { all, eventually, json, KEY, mock, refuse, SANDBOX_ID } from "./support.js";

async function* parts(...texts: string[]) {
  yield* texts;
}

test("a retry has the first attempt's idempotency key, and the next call another", async (t) => {
  const { sandbox, seen } = await mock(t, (_, response, count) => {
    if (count === 1) response.destroy();
    else if (count === 2) response.writeHead(502).end("<html>");
    else json(response, {});
  });
  await sandbox.files.remove("a");
  await sandbox.files.remove("a");
  const [first, ...later] = seen.map((request) => request.headers["idempotency-key"]);
  assert.deepEqual(
    later.map((key) => key === first),
    [true, true, false],
  );
});

test("a call that could do harm twice is sent once", async (t) => {
  const { sandbox, seen } = await mock(t, (_, response) => response.destroy());
  await assert.rejects(sandbox.files.write("a", "more", { append: true }), ServiceUnavailable);
  await assert.rejects(sandbox.files.write("a", parts("one", "two")), ServiceUnavailable);
  await assert.rejects(sandbox.process("p").sendSignal("SIGUSR1"), ServiceUnavailable);
  await assert.rejects(sandbox.killBackground(7), ServiceUnavailable);
  assert.equal(seen.length, 4);
});

test("it waits for room and through a rate limit, but not through a limit that waiting may not lift", async (t) => {
  const { sandbox, seen } = await mock(t, (_, response, count) => {
    if (count <= 4) refuse(response, 503, "service_unavailable", { reason: "queued" });
    else if (count === 5) refuse(response, 429, "rate_limited", { retry_after: "0" });
    else if (count === 6) json(response, {});
    else refuse(response, 429, "rate_limited");
  });
  await sandbox.files.mkdir("a");
  await assert.rejects(sandbox.files.mkdir("a"), RateLimited);
  assert.equal(seen.length, 7);
});

test("a delete that finds nothing succeeds only if an earlier attempt may have arrived", async (t) => {
  const { client } = await mock(t, (_, response, count) =>
    count === 1 ? response.destroy() : refuse(response, 404, "not_found"),
  );
  await client.volumes.delete("v");
  await assert.rejects(client.volumes.delete("v"), NotFound);
});

test("no redirect is followed, and the key shows nowhere", async (t) => {
  const elsewhere = await mock(t, (_, response) => json(response, {}));
  const { client, sandbox, seen } = await mock(t, ({ line, headers }, response) => {
    if (line.includes("echo")) response.writeHead(500).end(headers.authorization);
    else if (line.includes("garbage")) response.socket?.end(`not HTTP ${headers.authorization}`);
    else response.writeHead(307, { Location: `${elsewhere.url}/v1/volumes` }).end();
  });
  const failures = await Promise.allSettled([
    client.secrets.set("s", "value"),
    sandbox.files.write("a", parts("one")),
    client.volumes.get("echo"),
    sandbox.files.write("garbage", "", { append: true }),
  ]);
  assert.ok(failures.every((each) => each.status === "rejected" && each.reason instanceof SpaceError));
  assert.match(inspect(failures[0]), /redirect \(307\)/);
  assert.deepEqual(elsewhere.seen, []);
  assert.equal(seen[0]?.headers.authorization, `Bearer ${KEY}`);
  const held = [failures, client, sandbox, sandbox.process("p"), sandbox.shell("s")];
  assert.ok(!inspect(held, { depth: null, showHidden: true, getters: true }).includes(KEY));
  assert.ok(!JSON.stringify(held).includes(KEY));
});

test("a caller's text stays in its own segment or parameter", async (t) => {
  const { client, sandbox, seen } = await mock(t, (_, response) => json(response, {}));
  for (const name of ["", ".", "..", "../secrets/x", "a/b", "\ud800"]) {
    await assert.rejects(client.volumes.delete(name), InvalidRequest);
  }
  await assert.rejects(client.templates.delete("a/../../volumes/v"), InvalidRequest);
  await client.volumes.get("%2e%2e?a#b\\ é");
  await client.templates.delete("docker.io/library/python:3");
  await sandbox.files.read("a&user=root+\udcff😀");
  assert.deepEqual(
    seen.map((request) => request.line),
    [
      "GET /v1/volumes/%252e%252e%3Fa%23b%5C%20%C3%A9",
      "DELETE /v1/templates/docker.io%2Flibrary%2Fpython%3A3",
      "GET /files?path=a%26user%3Droot%2B%ff%F0%9F%98%80",
    ],
  );
});

test("a wrong option is refused before anything is sent", async (t) => {
  const { client, sandbox, seen } = await mock(t, (_, response) => json(response, {}));
  // @ts-expect-error
  await assert.rejects(sandbox.run("true", { timeout: 5 }), /unknown option timeout; there are .*timeoutMs/);
  // @ts-expect-error
  await assert.rejects(client.create({ network_policy: {} }), TypeError);
  // @ts-expect-error
  await assert.rejects(client.create("base"), TypeError);
  // @ts-expect-error
  await assert.rejects(client.create({ idleAction: "explode", memoryMib: Number.NaN }), /memory_mib is NaN/);
  // @ts-expect-error
  await assert.rejects(client.deleteMany({ metadata: { team: "a", run: undefined } }), InvalidRequest);
  // @ts-expect-error
  await assert.rejects(sandbox.files.write("a", { not: "bytes" }), TypeError);
  // @ts-expect-error
  await assert.rejects(sandbox.process("p").kill("SIGTERM"), TypeError);
  await assert.rejects(sandbox.run("true", { timeoutMs: -1 }), InvalidRequest);
  await assert.rejects(client.create({ signal: AbortSignal.abort() }), { name: "AbortError" });
  assert.deepEqual(seen, []);
});

test("records come from all pages, in camel case and with dates, but with the user's own keys", async (t) => {
  const own = { metadata: { my_run_at: "noon" }, env: { LC_ALL: "C" } };
  const record = { created_at: "2027-01-02T03:04:05.123456Z", expires_at: null, ...own };
  const { client } = await mock(t, ({ line }, response) =>
    json(response, { data: [record], next_cursor: line.includes("cursor=a%2Bb") ? null : "a+b" }),
  );
  const decoded = { createdAt: new Date("2027-01-02T03:04:05.123Z"), expiresAt: null, ...own };
  assert.deepEqual(await client.list(), [decoded, decoded]);
});

test("an abort rejects with its reason, and a create that it came too late for is undone", async (t) => {
  const controller = new AbortController();
  const reason = new Error("enough");
  const { client, sandbox, seen } = await mock(t, ({ line }, response) => {
    if (line.startsWith("DELETE")) return json(response, {});
    controller.abort(reason);
    if (line === "POST /v1/sandboxes") json(response, { sandbox_id: SANDBOX_ID, operation_id: "op" }, 202);
  });
  const { signal } = controller;
  const calls = [client.create({ signal }), sandbox.files.stat("never answered", { signal })];
  await Promise.all(calls.map((call) => assert.rejects(call, (error) => error === reason)));
  await eventually(() => seen.some((request) => request.line === "DELETE "));
});

test("a download that resumes notices that the file has changed", async (t) => {
  const { sandbox } = await mock(t, (_, response, count) => {
    response.writeHead(200, { ETag: `"${count}"`, "Content-Length": 10 });
    response.write("12345", () => response.socket?.end());
  });
  await assert.rejects(all(sandbox.files.readStream("a")), Conflict);
});

test("the program's global dispatcher and its timeouts have no effect", async (t) => {
  const before = getGlobalDispatcher();
  t.after(() => setGlobalDispatcher(before));
  setGlobalDispatcher(new Agent({ connect: (_, done) => done(new Error("used"), null) }));
  const { client } = await mock(t, (_, response) => json(response, { data: [] }));
  assert.deepEqual(await client.list(), []);
  await client.close();
  await assert.rejects(client.list(), /has been closed/);
});
