import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import dns from "node:dns";
import { once } from "node:events";
import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import http from "node:http";
import https from "node:https";
import { join } from "node:path";
import { type TestContext, test } from "node:test";
import { inspect } from "node:util";
import { Client, HostError, InvalidRequest, NotFound, ServiceUnavailable, Unauthorized } from "space-sandbox";
import { json, KEY, listen, mock, relay, scratch, setEnv, variable } from "./support.js";

const EMPTY = { data: [], next_cursor: null };

function saveContexts(t: TestContext, content: string | Buffer): void {
  const home = scratch();
  mkdirSync(join(home, "space"));
  writeFileSync(join(home, "space/contexts.json"), content);
  setEnv(t, { XDG_CONFIG_HOME: home });
}

test("arguments win over a named context, that over the variables, and those over the current context", async (t) => {
  const { url, seen } = await mock(t, (_, response) => json(response, EMPTY));
  const chosen = async (options = {}) => {
    await new Client(options).volumes.list();
    return `${seen.at(-1)?.line.split("/")[1]} ${seen.at(-1)?.headers.authorization}`;
  };
  const contexts = { a: { url: `${url}/a`, api_key: "key-a" }, b: { url: `${url}/b/v1/`, api_key: "key-b" } };
  const text = JSON.stringify({ version: 1, current: "a", contexts }, null, 2).replaceAll("\n", "\r\n");
  for (const saved of [text, `\ufeff${text}`, Buffer.from(`\ufeff${text}`, "utf16le")]) {
    saveContexts(t, saved);
    assert.equal(await chosen(), "a Bearer key-a");
  }
  setEnv(t, { SPACE_API_URL: ` ${url}/env `, SPACE_API_TOKEN: "token" });
  assert.equal(await chosen(), "env Bearer token");
  setEnv(t, { SPACE_API_KEY: "key\r\n" });
  assert.equal(await chosen(), "env Bearer key");
  setEnv(t, { SPACE_CONTEXT: "B" });
  assert.equal(await chosen(), "b Bearer key-b");
  assert.equal(await chosen({ url: `${url}/given` }), "given Bearer key");
  assert.equal(await chosen({ url: `${url}/given`, apiKey: "mine" }), "given Bearer mine");
  setEnv(t, { SPACE_CONTEXT: "constructor" });
  assert.throws(() => new Client(), NotFound);
});

test("a saved key goes to no other server, and no error quotes one", (t) => {
  const url = "http://127.0.0.1:1";
  const refuses = (options: object, kind: new (message: string) => Error) =>
    assert.throws(
      () => new Client(options),
      (error) => error instanceof kind && !inspect(error).includes("spk_"),
    );
  saveContexts(t, JSON.stringify({ version: 1, current: "a", contexts: { a: { url, api_key: KEY } } }));
  refuses({ url: "http://127.0.0.1:2" }, Unauthorized);
  refuses({ url, apiKey: `${KEY}\nX: y` }, Unauthorized);
  for (const bad of ["localhost:8080", "ftp://localhost", `${url}/?key=${KEY}`, `http://${KEY}@localhost`]) {
    refuses({ url: bad, apiKey: KEY }, InvalidRequest);
  }
  saveContexts(t, `{"contexts": {"a": {"api_key": ${KEY}`);
  refuses({}, HostError);
});

test("it says so when this machine has no server that it can find", (t) => {
  setEnv(t, { SPACE_DATA_DIR: scratch() });
  assert.throws(() => new Client(), { name: "ServiceUnavailable", message: /no server is up here/ });
  const settings = join(scratch(), "space.toml");
  writeFileSync(settings, 'data_dir = "/srv/space"\n');
  setEnv(t, { SPACE_DATA_DIR: undefined, SPACE_CONFIG: settings });
  assert.throws(() => new Client(), { name: "HostError", message: /SPACE_DATA_DIR/ });
});

test("a user's own server is used only while it runs", async (t) => {
  const home = scratch();
  mkdirSync(join(home, "run"));
  writeFileSync(join(home, "run/url"), "http://127.0.0.1:1");
  writeFileSync(join(home, "api-key"), `${KEY}\n`);
  setEnv(t, { SPACE_DATA_DIR: home });
  t.mock.method(process as { geteuid(): number }, "geteuid", () => 1000);
  assert.throws(() => new Client(), /no server is up here/);
  const server = spawn("flock", [join(home, "run/url"), "sh", "-c", "echo locked; cat"]);
  t.after(() => server.stdin.end());
  await once(server.stdout, "data");
  assert.equal(new Client().url, "http://127.0.0.1:1");
});

test("it follows the variables for proxies and authorities", async (t) => {
  const certificate = variable("TEST_CERTIFICATE");
  const pem = readFileSync(certificate);
  const port = await listen(
    t,
    https.createServer({ cert: pem, key: pem }, (_, response) => json(response, EMPTY)),
  );
  const tunnels: string[] = [];
  const proxy = http.createServer().on("connect", (request, near) => {
    tunnels.push(`${request.url} ${request.headers["proxy-authorization"]} ${request.headers.authorization}`);
    near.write("HTTP/1.1 200 OK\r\n\r\n");
    relay(near, port);
  });
  const list = (host: string) => new Client({ url: `https://${host}:${port}`, apiKey: KEY }).volumes.list();

  const proxyPort = await listen(t, proxy);
  // So that the name never leaves this process.
  t.mock.method(dns, "lookup", (_: string, __: unknown, done: (error: null, found: unknown) => void) =>
    process.nextTick(done, null, [{ address: "127.0.0.1", family: 4 }]),
  );

  const untrusted = list("space.test");
  await assert.rejects(untrusted, (error) => error instanceof ServiceUnavailable && /certificate/.test(error.message));
  setEnv(t, { HTTPS_PROXY: `http://me:pw@127.0.0.1:${proxyPort}`, SSL_CERT_FILE: certificate });
  assert.deepEqual(await list("space.test"), []);
  assert.deepEqual(await list("127.0.0.1"), []);
  setEnv(t, { NO_PROXY: "other.example, .test" });
  assert.deepEqual(await list("space.test"), []);
  assert.deepEqual(tunnels, [`space.test:${port} Basic ${btoa("me:pw")} undefined`]);
});
