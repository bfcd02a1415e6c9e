/** Downloads of archives that no honest guest sends. */

import assert from "node:assert/strict";
import { mkdirSync, readdirSync, readFileSync, statSync, symlinkSync, writeFileSync } from "node:fs";
import promises from "node:fs/promises";
import { syncBuiltinESMExports } from "node:module";
import { join } from "node:path";
import { type TestContext, test } from "node:test";
import type { DownloadOptions } from "space-sandbox";
import { json, mock, scratch } from "./support.js";

const END = Buffer.alloc(1024);

function member(
  name: string,
  flag: string,
  { target = "", content = "", size = content.length, mode = "644" } = {} as Fields,
) {
  const header = Buffer.alloc(512);
  const fields = { 0: name, 100: mode, 124: size.toString(8), 148: " ".repeat(8), 156: flag, 157: target };
  for (const [at, text] of Object.entries(fields)) header.write(text, Number(at));
  header.write(`${header.reduce((sum, byte) => sum + byte).toString(8)}\0`, 148);
  return Buffer.concat([header, Buffer.from(content), Buffer.alloc(-content.length & 511)]);
}
type Fields = { target?: string; content?: string; size?: number; mode?: string };

const file = (name: string, content = "guest's") => member(name, "0", { content });
const link = (name: string, target: string) => member(name, "2", { target });

/** The destination is `into`, which has a link to the file `outside` beside it. */
async function place(t: TestContext, members: Buffer[], options: DownloadOptions = {}) {
  const top = scratch();
  const into = join(top, "into");
  mkdirSync(into);
  writeFileSync(join(top, "outside"), "mine");
  symlinkSync("../outside", join(into, "earlier"));
  const { sandbox } = await mock(t, ({ line }, response) =>
    line.endsWith(":stat")
      ? json(response, { entry: { leads_to_directory: true } })
      : response.end(Buffer.concat(members)),
  );
  const done = sandbox.files.download("/src", into, options).finally(() => {
    assert.deepEqual(readdirSync(top).sort(), ["into", "outside"]);
    assert.equal(readFileSync(join(top, "outside"), "utf8"), "mine");
    assert.ok(!readdirSync(into).some((name) => name.startsWith(".space-")));
  });
  return { into, done };
}

const REFUSED: [string, Buffer[], RegExp][] = [
  ["a parent", [file("../outside"), END], /outside the destination/],
  ["a parent in a PAX header", [member("p", "x", { content: "19 path=../outside\n" }), file("a"), END], /outside the/],
  ["a file below a link", [link("up", ".."), file("up/outside"), END], /through a link/],
  ["a hard link to a parent", [member("a", "1", { target: "../outside" }), END], /outside the destination/],
  ["a hard link to what was there", [member("a", "1", { target: "earlier" }), END], /not a file of this/],
  ["a hard link to a link", [file("a"), link("a", "../outside"), member("b", "1", { target: "a" }), END], /not a file/],
  ["a link for the destination", [link(".", ".."), END], /replace the destination/],
  ["a huge header", [member("p", "x", { size: 2 ** 30 }), END], /header of more than/],
  ["headers without end", Array(9).fill(member("p", "x")), /damaged/],
  ["a record of no length", [member("p", "x", { content: "0 path=a\n" }), file("a"), END], /damaged/],
  ["a wrong checksum", [Buffer.alloc(512, "1"), END], /damaged/],
  ["a huge file", [member("a", "0", { size: 1001 }), END], /more than 1000 bytes/],
  ["half a file", [member("a", "0", { content: "x", size: 1000 })], /cut short/],
  ["no end", [file("a")], /cut short/],
  ["more after the end", [END, file("a")], /after its end/],
];

for (const [name, members, message] of REFUSED) {
  test(`it refuses ${name}`, async (t) => {
    await assert.rejects((await place(t, members, { maxBytes: 1000 })).done, { name: "GuestError", message });
  });
}

test("it replaces a link and does not follow it, and drops setuid bits and devices", async (t) => {
  const { into, done } = await place(t, [
    file("earlier"),
    member("su", "0", { mode: "6755" }),
    member("dev", "3"),
    END,
  ]);
  await done;
  assert.deepEqual(readdirSync(into).sort(), ["earlier", "su"]);
  assert.equal(readFileSync(join(into, "earlier"), "utf8"), "guest's");
  assert.equal(statSync(join(into, "su")).mode & 0o7777, 0o755);
});

test("a filter holds whatever the guest sends, and so does outsideLinks", async (t) => {
  const links = [link("d/in", "../a"), link("out", ".."), link("around", "d/in/.."), link("root", "/")];
  const members = [file("./.git//hooks/x"), file("a"), ...links, END];
  const { into, done } = await place(t, members, { filter: (path) => path !== ".git", outsideLinks: false });
  await done;
  assert.deepEqual(readdirSync(into, { recursive: true }).sort(), ["a", "d", "d/in", "earlier"]);
});

for (const second of [file("A"), link("A", "b"), member("A", "5")]) {
  test(`where case is ignored, a member of type ${second.toString("latin1", 156, 157)} replaces no other`, async (t) => {
    const { lstat } = promises;
    const ignoring = t.mock.method(promises, "lstat", (path: Buffer, options: object) =>
      lstat(String(path).replace(/A$/, "a"), options),
    );
    syncBuiltinESMExports();
    t.after(() => {
      ignoring.mock.restore();
      syncBuiltinESMExports();
    });
    const members = [file("a", "old"), member("b", "1", { target: "a" }), file("a", "kept"), second, END];
    const { into, done } = await place(t, members);
    await assert.rejects(done, { name: "HostError", message: /^A would replace another file/ });
    assert.deepEqual(readdirSync(into).sort(), ["a", "b", "earlier"]);
    assert.equal(readFileSync(join(into, "a"), "utf8"), "kept");
  });
}
