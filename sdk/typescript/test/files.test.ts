import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { randomBytes } from "node:crypto";
import { createReadStream, readFileSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { Forbidden, GuestError, InvalidRequest, NotFound, Sandbox } from "space-sandbox";
import { all, scratch, variable } from "./support.js";

const sandbox = await Sandbox.connect(variable("TEST_SANDBOX"));
const { files } = sandbox;

test("every kind of data is written exactly", async () => {
  const text = "\ufeffé😀\r\n";
  const bytes = new TextEncoder().encode(text);
  const local = join(scratch(), "file");
  writeFileSync(local, bytes);
  async function* halves() {
    yield* text.split("");
  }
  const blob = new Blob([bytes]);
  const within = Uint8Array.of(0, ...bytes, 0).subarray(1, -1);
  for (const data of [text, within, bytes.slice().buffer, blob, blob.stream(), createReadStream(local), halves()]) {
    await files.write("/tmp/kinds", "old");
    await files.write("/tmp/kinds", data);
    assert.equal(await files.readText("/tmp/kinds"), text);
  }
  assert.deepEqual(await files.read("/tmp/kinds", { offset: 3, length: 2 }), bytes.slice(3, 5));
  assert.deepEqual(await files.read("/tmp/kinds", { offset: 99 }), new Uint8Array());
  assert.equal((await files.write("/tmp/kinds", "!", { append: true })).sizeBytes, bytes.length + 1);
  assert.equal((await files.write("/tmp/kinds", "", { mode: 0o600 })).mode & 0o777, 0o600);
  await assert.rejects(files.write("/tmp/kinds", "new", { replace: false }), /File exists/);
  await assert.rejects(files.move("/etc/passwd", "/tmp/kinds", { replace: false }), /File exists/);
  assert.equal(await files.readText("/tmp/kinds"), "");
});

test("a source that fails leaves the old file, and its error is the call's", async () => {
  const failure = new Error("the source failed");
  async function* failing() {
    yield randomBytes(1 << 20);
    throw failure;
  }
  await files.write("/tmp/whole", "old");
  await assert.rejects(files.write("/tmp/whole", failing()), (error) => error === failure);
  assert.equal(await files.readText("/tmp/whole"), "old");
});

test("any name works, and an error names its cause", async () => {
  const names = ["50%10 off+&=?#é.txt", "\udcff"];
  for (const name of names) await files.write(`/tmp/names/${name}`, name.slice(1));
  assert.deepEqual((await files.list("/tmp/names")).map((entry) => entry.name).sort(), names);
  assert.ok((await files.stat(`/tmp/names/${names[1]}`)).modifiedAt instanceof Date);
  await files.move("/tmp/names", "/tmp/moved");
  assert.deepEqual([await files.exists("/tmp/names"), await files.exists("/tmp/moved")], [false, true]);
  await assert.rejects(files.asUser("nobody").write("/etc/mine", new Blob([randomBytes(8 << 20)])), Forbidden);
  await files.remove("/tmp/moved", { recursive: true });
  await assert.rejects(
    files.read("/tmp/moved"),
    (error) => error instanceof NotFound && error.details.reason === "ENOENT",
  );
});

test("the file tools search, read and edit", async () => {
  await files.write("/tmp/tools/src/a.ts", "one\nTwo\ntwo\n");
  await files.write("/tmp/tools/skipped/b.ts", "two\n");
  const where = { path: "/tmp/tools", exclude: "skipped", timeoutMs: 90_000 };
  const { entries } = await files.glob("**/*.ts", where);
  assert.deepEqual(
    entries.map((entry) => entry.path),
    ["/tmp/tools/src/a.ts"],
  );
  const { lines } = await files.grep("two", { ...where, ignoreCase: true, glob: "*.ts", context: 1 });
  assert.deepEqual(
    lines.map((line) => `${line.lineNumber} ${line.isMatch}`),
    ["1 false", "2 true", "3 true"],
  );
  await assert.rejects(files.edit("/tmp/tools/src/a.ts", "wo", "!"), { name: "Conflict" });
  assert.equal((await files.edit("/tmp/tools/src/a.ts", "wo", "$&", { replaceAll: true })).replacements, 2);
  const read = await files.readLines("/tmp/tools/src/a.ts", { startLine: 2, limit: 1 });
  assert.deepEqual([read.lines, read.nextLine], [["T$&"], 3]);
});

test("a directory goes in and comes out the same", async () => {
  const [source, copy] = [scratch(), join(scratch(), "new/copy")];
  const shell = (script: string, cwd: string) => execFileSync("bash", ["-ec", script], { cwd, encoding: "latin1" });
  shell(
    String.raw`long=$(printf 'é%.0s' {1..90}); mkdir -p empty "$long/$long" node_modules/x locked
    head -c 1500000 /dev/urandom >"$long/$long/big"; echo 1 >$'\xff'; echo 2 >$'\xfe'; : >zero; echo x >locked/in
    echo run >script; chmod 751 script; ln script hard; ln -s "$long/$long" soft; ln -s /missing dangling
    touch -d 1960-01-01 zero; chmod 555 locked`,
    source,
  );
  const list = String.raw`export LC_ALL=C; find . -mindepth 1 ! -path './node_modules*' \
    \( -type f -printf '%p %m %Ts %n\n' -exec cksum {} \; -o -type l -printf '%p %l\n' -o -printf '%p %m\n' \) | sort`;
  await files.upload(source, "/tmp/tree", { filter: (path) => path !== "node_modules" });
  assert.equal(await files.exists("/tmp/tree/node_modules"), false);
  const inside = await sandbox.run(list, { cwd: "/tmp/tree" });
  assert.equal(Buffer.from(inside.check().stdoutBytes).toString("latin1"), shell(list, source));
  for (const _ of ["anew", "over the last"]) {
    await files.download("/tmp/tree", copy);
    assert.equal(shell(list, copy), shell(list, source));
  }

  await files.upload(join(source, "script"), "/tmp/one");
  await files.download("/tmp/one", join(copy, "one"));
  assert.deepEqual(
    [readFileSync(join(copy, "one"), "utf8"), statSync(join(copy, "one")).mode & 0o777],
    ["run\n", 0o751],
  );
  await assert.rejects(files.download("/dev/null", copy), InvalidRequest);
  await assert.rejects(files.download("/tmp/one", join(copy, "two"), { maxBytes: 3 }), GuestError);
  await assert.rejects(files.upload(join(source, "missing"), "/tmp/x"), /cannot read .*missing: ENOENT/);
  // @ts-expect-error
  await assert.rejects(files.upload(source, "/tmp/x", { filter: async () => false }), TypeError);
});

test("a watch ends when it is closed, and throws when it is aborted", async () => {
  const controller = new AbortController();
  await files.mkdir("/tmp/quiet");
  const [closed, aborted] = [
    await files.watch("/tmp/quiet"),
    await files.watch("/tmp/quiet", { signal: controller.signal }),
  ];
  const loops = [all(closed), all(aborted).catch((error) => error.name)];
  closed.close();
  controller.abort();
  assert.deepEqual(await Promise.all(loops), [[], "AbortError"]);
});
