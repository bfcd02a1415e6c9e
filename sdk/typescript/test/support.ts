/** What the tests share. Every server and proxy here listens on loopback. */

import assert from "node:assert/strict";
import { once } from "node:events";
import { mkdtempSync } from "node:fs";
import http from "node:http";
import net from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import type { Duplex } from "node:stream";
import { buffer } from "node:stream/consumers";
import type { TestContext } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { Client } from "space-sandbox";

export const KEY = "spk_not-a-real-key";
export const SANDBOX_ID = "sbx_00000000-0000-7000-8000-000000000000";

export function variable(name: string): string {
  return process.env[name] ?? assert.fail(`${name} is not set; bin/test runs these tests`);
}

/** A new directory. pytest removes it. */
export function scratch(): string {
  return mkdtempSync(join(tmpdir(), "test-"));
}

export async function eventually(holds: () => unknown): Promise<void> {
  for (const deadline = Date.now() + 120_000; !(await holds()); await sleep(50)) {
    assert.ok(Date.now() < deadline, `never held: ${holds}`);
  }
}

export async function all<T>(items: AsyncIterable<T>): Promise<T[]> {
  const found = [];
  for await (const item of items) found.push(item);
  return found;
}

/** Sets variables for one test. Undefined removes one. */
export function setEnv(t: TestContext, values: Record<string, string | undefined>): void {
  const saved = process.env;
  const entries = Object.entries({ ...saved, ...values }).filter(([, value]) => value !== undefined);
  process.env = Object.fromEntries(entries);
  if (!restores.has(t)) t.after(() => Object.assign(process, { env: saved }));
  restores.add(t);
}
const restores = new WeakSet();

/** Returns its port. */
export async function listen(t: TestContext, server: net.Server): Promise<number> {
  const sockets: net.Socket[] = [];
  server.on("connection", (socket) => sockets.push(socket.on("error", () => {})));
  t.after(() => {
    server.close();
    for (const socket of sockets) socket.destroy();
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  return (server.address() as net.AddressInfo).port;
}

export interface Seen {
  line: string;
  headers: http.IncomingHttpHeaders;
  body: Buffer;
}

export type Answer = (request: Seen, response: http.ServerResponse, count: number) => unknown;

/** A stand-in for a server, for what a real one never does. It has one sandbox, and `answer` gets the rest. */
export async function mock(t: TestContext, answer: Answer) {
  const seen: Seen[] = [];
  const server = http.createServer(async (incoming, response) => {
    const line = `${incoming.method} ${incoming.url}`;
    if (line === `GET /v1/sandboxes/${SANDBOX_ID}`) return json(response, { id: SANDBOX_ID });
    const body = await buffer(incoming).catch(() => undefined);
    if (!body) return;
    const request = { line: line.replace(`/v1/sandboxes/${SANDBOX_ID}`, ""), headers: incoming.headers, body };
    await answer(request, response, seen.push(request));
  });
  const url = `http://127.0.0.1:${await listen(t, server)}`;
  const client = new Client({ url, apiKey: KEY });
  return { url, seen, client, sandbox: await client.connect(SANDBOX_ID) };
}

export function json(response: http.ServerResponse, body: unknown, status = 200): void {
  response.writeHead(status, { "Content-Type": "application/json" }).end(JSON.stringify(body));
}

export function refuse(response: http.ServerResponse, status: number, code: string, details = {}): void {
  const pairs = Object.entries(details).map(([key, value]) => ({ key, value }));
  json(response, { code, message: "refused", retryable: false, details: pairs }, status);
}

/** A TCP proxy in front of the real server, and a client that goes through it. */
export async function cuttingProxy(t: TestContext) {
  const open = new Set<net.Socket>();
  const proxy = {
    /** Each connection is cut once it has carried this much from the server. */
    cutAfterBytes: Number.POSITIVE_INFINITY,
    /** The next request that matches reaches the server, and its response is lost. */
    loseAnswerTo: undefined as RegExp | undefined,
    /** Called as each request goes by. */
    onRequest: (_text: string) => {},
    cuts: 0,
    cutAll() {
      for (const socket of open) socket.resetAndDestroy();
    },
  };
  const server = net.createServer((near) => {
    const far = net.connect(Number(new URL(variable("SPACE_API_URL")).port), "127.0.0.1").on("error", () => {});
    let [carried, isDoomed] = [0, false];
    open.add(near);
    near.on("data", (data) => {
      proxy.onRequest(data.toString("latin1"));
      if (!proxy.loseAnswerTo?.test(data.toString("latin1"))) return;
      proxy.loseAnswerTo = undefined;
      isDoomed = true;
    });
    near.pipe(far);
    far.on("data", (data) => {
      const room = isDoomed ? 0 : Math.max(proxy.cutAfterBytes - carried, 0);
      carried += data.length;
      if (data.length > room) {
        proxy.cuts++;
        far.destroy();
        near.write(data.subarray(0, room));
      } else if (!near.write(data)) {
        far.pause();
      }
    });
    near.on("drain", () => far.resume());
    far.on("close", () => near.end());
    near.on("close", () => {
      open.delete(near);
      far.destroy();
    });
  });
  const url = `http://127.0.0.1:${await listen(t, server)}`;
  return Object.assign(proxy, { client: new Client({ url, apiKey: variable("SPACE_API_KEY") }) });
}

/** Joins a connection to a port on loopback. When either side closes, so does the other. */
export function relay(near: Duplex, port: number): void {
  const far = net.connect(port, "127.0.0.1");
  near.pipe(far).pipe(near);
  near.on("error", () => {}).on("close", () => far.destroy());
  far.on("error", () => near.destroy());
}
