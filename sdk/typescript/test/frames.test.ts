/** Output in pieces that a test chooses, which a real sandbox would not keep apart. */

import assert from "node:assert/strict";
import { type TestContext, test } from "node:test";
import { FailedPrecondition, Sandbox, Unauthorized } from "space-sandbox";
import { all, json, KEY, mock, setEnv } from "./support.js";

const FRAMES = { "Content-Type": "application/vnd.space.frames" };
const ATTACH = { attach: { events_url: "/events", token: "dpt" } };
const EXIT = event({ type: "process_exited", exit_code: 0, status: "exited", reason: null });

function frame(kind: number, id: number, payload: Uint8Array): Buffer {
  const header = Buffer.alloc(13);
  header.writeUInt8(kind);
  header.writeBigUInt64BE(BigInt(id), 1);
  header.writeUInt32BE(payload.length, 9);
  return Buffer.concat([header, payload]);
}

function event(fields: object): Buffer {
  return frame(0, 0, Buffer.from(JSON.stringify(fields)));
}

/** Each response has the next of `frames` whole, and then breaks within the one after it. */
async function oneAtATime(t: TestContext, frames: Buffer[]) {
  const made = await mock(t, ({ line, headers }, response) => {
    if (line.endsWith(":attach")) return json(response, ATTACH);
    const at = Number(headers["last-event-id"] ?? 0);
    const rest = frames[at + 1] ? frames[at + 1]?.subarray(0, 14) : EXIT;
    response.writeHead(200, FRAMES).end(Buffer.concat([frames[at] ?? EXIT, rest ?? EXIT]));
  });
  return { ...made, process: made.sandbox.process("p") };
}

async function allAtOnce(t: TestContext, ...frames: Buffer[]) {
  const { sandbox } = await mock(t, (_, response) => {
    const first = event({ type: "command", command: { process_id: "p" } });
    response.writeHead(201, FRAMES).end(Buffer.concat([first, ...frames]));
  });
  return sandbox.stream("anything");
}

test("text is right however the bytes are split", async (t) => {
  let seed = 23;
  const random = (below: number) => {
    seed = (seed * 48271) % 0x7fffffff;
    return seed % below;
  };
  const alphabet = [..."aé€😀\ufeff"].map((char) => Buffer.from(char));
  alphabet.push(...[[0xff], [0x80], [0xe2, 0x82], [0xf0, 0x9f], [0xc0]].map((bytes) => Buffer.from(bytes)));
  const picked = Array.from({ length: 2000 }, () => alphabet[random(alphabet.length)] as Buffer);
  const bytes = Buffer.concat([Buffer.from("\ufeff"), ...picked, Buffer.from([0xf0, 0x9f])]);
  const frames = [];
  for (let at = 0, size = 1; at < bytes.length; at += size, size = 1 + random(4)) {
    frames.push(frame(1, 0, bytes.subarray(at, at + size)), frame(2, 0, bytes.subarray(at, at + size)));
  }
  const pieces = await all(await allAtOnce(t, ...frames, frame(3, 0, Buffer.of()), frame(9, 0, bytes), EXIT));
  for (const stream of ["stdout", "stderr"]) {
    const own = pieces.filter((piece) => piece.stream === stream);
    assert.deepEqual(Buffer.concat(own.map((piece) => piece.data)), bytes);
    assert.equal(own.map((piece) => piece.text).join(""), bytes.toString());
  }
});

test("a character that a break or a broken connection splits comes whole", async (t) => {
  const bytes = Buffer.from("a€b€c");
  const frames = [0, 2, 4, 6].map((at, index) => frame(1, index + 1, bytes.subarray(at, index < 3 ? at + 2 : 9)));
  const { process, seen } = await oneAtATime(t, frames);
  for await (const { text } of process) {
    assert.equal(text, "a");
    break;
  }
  const result = await process.wait();
  assert.equal(result.stdout, "€b€c");
  assert.deepEqual(result.stdoutBytes, new Uint8Array(bytes.subarray(2)));
  const tokens = seen.map(({ line, headers }) => `${line} ${headers.authorization}`);
  assert.deepEqual([...new Set(tokens)], [`POST /processes/p:attach Bearer ${KEY}`, "GET /events Bearer dpt"]);
});

test("a gap marks the result, and a revoked session is an error", async (t) => {
  const gap = await allAtOnce(t, event({ type: "resync_required" }), EXIT);
  assert.equal((await gap.wait()).truncated, true);
  const revoked = await allAtOnce(t, event({ type: "closed", reason: "revoked" }));
  await assert.rejects(revoked.wait(), Unauthorized);
});

test("a server without binary frames is named as too old", async (t) => {
  const { sandbox } = await mock(t, (_, response) => json(response, ATTACH, 201));
  await assert.rejects(sandbox.run("true"), FailedPrecondition);
});

test("streams come from SPACE_DATA_PLANE_URL, which never gets the key", async (t) => {
  const plane = await mock(t, (_, response) => response.writeHead(200, FRAMES).end(EXIT));
  const api = await mock(t, (_, response) => json(response, ATTACH));
  setEnv(t, { SPACE_API_URL: api.url, SPACE_API_KEY: KEY, SPACE_DATA_PLANE_URL: plane.url });
  await (await Sandbox.connect(api.sandbox.id)).process("p").wait();
  assert.deepEqual(
    plane.seen.map((request) => request.headers.authorization),
    ["Bearer dpt"],
  );
});
