import assert from "node:assert/strict";
import { mkdirSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { test } from "node:test";
import { Client, OperationFailed } from "space-sandbox";
import { cuttingProxy, eventually, scratch, variable } from "./support.js";

const client = new Client();
const quiet = { onLog: () => {} };

function contextOf(files: Record<string, string>): string {
  const top = scratch();
  for (const [name, text] of Object.entries(files)) {
    mkdirSync(dirname(join(top, name)), { recursive: true });
    writeFileSync(join(top, name), text);
  }
  return top;
}

test("an archive is loaded", async () => {
  assert.match(await client.templates.load("ts-tiny", variable("TEST_ARCHIVE"), quiet), /^sha256:/);
});

test("a Dockerfile is built from what is not ignored, and its log survives a cut", async (t) => {
  const proxy = await cuttingProxy(t);
  const context = contextOf({
    Dockerfile: [
      "\ufeffFROM ts-tiny",
      "ARG WORD",
      "COPY . /app",
      "RUN --mount=type=secret,id=s echo $WORD$(cat /run/secrets/s) >/word; echo mark$((1)); sleep 1; echo mark$((2))",
    ].join("\r\n"),
    ".dockerignore": "\ufeff**/.env\r\ndocs\r\n!docs/kept",
    "a/b/.env": "private",
    "docs/kept": "",
    "docs/dropped": "",
  });
  const lines: string[] = [];
  const onLog = (line: string) => {
    lines.push(line);
    if (line.endsWith("mark1")) proxy.cutAll();
  };
  const digest = await proxy.client.templates.build("ts-app", context, {
    args: { WORD: "a" },
    secrets: { s: "bcdefghij" },
    onLog,
  });
  assert.deepEqual(lines.join("\n").match(/mark\d/g), ["mark1", "mark2"]);

  await client.templates.tag("ts-app", "ts-app:v1");
  await using sandbox = await client.create({ template: "ts-app:v1" });
  assert.equal((await sandbox.info()).templateDigest, digest);
  const { stdout } = await sandbox.run("cat /word; find /app -type f | sort");
  assert.equal(stdout, "abcdefghij\n/app/.dockerignore\n/app/Dockerfile\n/app/docs/kept\n");

  await sandbox.files.write("/word", "saved");
  await client.templates.save("ts-saved", sandbox.id, quiet);
  await using saved = await client.create({ template: "ts-saved" });
  assert.equal(await saved.files.readText("/word"), "saved");
});

test("a build that fails throws, and one that is aborted is canceled", async () => {
  const failing = contextOf({ Dockerfile: "FROM ts-tiny\nRUN exit 9\n" });
  await assert.rejects(client.templates.build("ts-bad", failing, quiet), OperationFailed);
  await assert.rejects(client.templates.build("ts-bad", scratch()), /has no Dockerfile/);

  const controller = new AbortController();
  const endless = contextOf({ Dockerfile: "FROM ts-tiny\nRUN sleep 600\n" });
  const options = { signal: controller.signal, onLog: () => controller.abort() };
  await assert.rejects(client.templates.build("ts-endless", endless, options), { name: "AbortError" });
  await eventually(async () => {
    const headers = { Authorization: `Bearer ${variable("SPACE_API_KEY")}` };
    const page = await (await fetch(`${client.url}/v1/template-builds?limit=1`, { headers })).json();
    return (page as { data: { state: string }[] }).data[0]?.state === "canceled";
  });
});

test("templates are deleted", async () => {
  const names = async () => (await client.templates.list()).map(({ name }) => name).filter((name) => /^ts-/.test(name));
  assert.deepEqual(await names(), ["ts-app", "ts-saved", "ts-tiny"]);
  for (const name of await names()) await client.templates.delete(name);
  assert.deepEqual([await names(), await client.templates.prune()], [[], []]);
});
