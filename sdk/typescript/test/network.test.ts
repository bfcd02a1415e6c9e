import assert from "node:assert/strict";
import { randomBytes, randomUUID } from "node:crypto";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import http from "node:http";
import net from "node:net";
import { buffer } from "node:stream/consumers";
import { test } from "node:test";
import tls from "node:tls";
import { inspect } from "node:util";
import { Client, credential, NotFound, policy, type SpaceError } from "space-sandbox";
import { eventually, listen, relay, setEnv, variable } from "./support.js";

const client = new Client();
const sandbox = await client.connect(variable("TEST_SANDBOX"));

// It answers with all that it got, once its client has stopped sending or has sent an HTTP request.
const SERVER = String.raw`
import socket
listener = socket.create_server(("127.0.0.1", 8123))
print("listening", flush=True)
while True:
    with listener.accept()[0] as peer:
        data = b""
        while not data.endswith(b"\r\n\r\n") and (part := peer.recv(1 << 20)):
            data += part
        peer.sendall(b"HTTP/1.0 200 OK\r\n\r\nhello" if data.startswith(b"GET /") else data)
`;

test("a server in the sandbox is reached by a forward and by a URL", async () => {
  await using server = await sandbox.stream(["python3", "-c", SERVER]);
  for await (const _ of server) break;
  {
    await using forward = await sandbox.ports.forward(8123);
    assert.equal(await (await fetch(forward.url)).text(), "hello");
    const data = randomBytes(3 << 20);
    assert.deepEqual(await buffer(net.connect(forward.port, forward.host).end(data)), data);
  }

  const port = await sandbox.ports.open(8123);
  const status = async (headers: object) => {
    const request = http.get(client.url, { headers: { Host: new URL(port.url).host, ...headers } });
    return ((await once(request, "response"))[0] as http.IncomingMessage).resume().statusCode;
  };
  assert.deepEqual([await status(port.headers), await status({})], [200, 401]);
  assert.ok(port.token && port.link.endsWith(port.token) && !inspect(port).includes(port.token));
  assert.equal((await sandbox.ports.list())[0]?.url, port.url);
  await sandbox.ports.close(8123);
  assert.deepEqual(await sandbox.ports.list(), []);
});

test("a forward to a port where nothing listens resets its connection, and says why", async () => {
  const errors: SpaceError[] = [];
  await using forward = await sandbox.ports.forward(8124, { onError: (error) => errors.push(error) });
  await assert.rejects(buffer(net.connect(forward.port, forward.host)), { code: "ECONNRESET" });
  await eventually(() => errors.length);
  assert.match(String(errors[0]), /8124/);
});

test("requests and WebSockets work over TLS, through a proxy", async (t) => {
  const pem = readFileSync(variable("TEST_CERTIFICATE"));
  const front = tls.createServer({ cert: pem, key: pem }, (near) => relay(near, Number(new URL(client.url).port)));
  const port = await listen(t, front);
  const proxy = http.createServer().on("connect", (_, near) => {
    near.write("HTTP/1.1 200 OK\r\n\r\n");
    relay(near, port);
  });
  setEnv(t, { https_proxy: `127.0.0.1:${await listen(t, proxy)}`, SSL_CERT_FILE: variable("TEST_CERTIFICATE") });
  const remote = await new Client({ url: "https://space.test" }).connect(sandbox.id);
  assert.equal((await remote.run("cat", { input: "secure" })).stdout, "secure");
});

test("secrets and policies are stored, and no value comes back", async () => {
  const [name, value] = [`ts-${randomUUID()}`, randomUUID()];
  const stored = await client.secrets.set(name, value, { hosts: "api.test", sandboxId: sandbox.id });
  assert.deepEqual([stored.scope, stored.hosts], ["sandbox", ["api.test"]]);
  const bound = await client.secrets.bind(name, ["api.test:8443"], { queryParameters: "key", sandboxId: sandbox.id });
  assert.deepEqual([bound.hosts, bound.queryParameters], [["api.test:8443"], ["key"]]);
  const own = { sandboxId: sandbox.id };
  assert.equal((await client.secrets.limit(name, 5, own)).rateLimitPerMinute, 5);
  assert.equal((await client.secrets.limit(name, null, own)).rateLimitPerMinute, null);
  await assert.rejects(client.secrets.set(name, value, { ...own, replace: false }), /already a secret/);
  const listed = JSON.stringify(await client.secrets.list());
  assert.ok(listed.includes(name) && !listed.includes(value));

  assert.equal(await sandbox.networkPolicy(), null);
  const rule = credential(name, "api.test", { port: 8443, methods: ["GET"] });
  await sandbox.setNetworkPolicy(policy({ allow: "*.files.test", deny: ["bad.files.test"], credentials: [rule] }));
  const applied = await sandbox.networkPolicy();
  assert.equal(applied?.egress?.default_action, "deny");
  assert.match(JSON.stringify(applied?.egress?.allow), /files\.test.*api\.test.*8443/);
  assert.equal(applied?.network_credential_rules?.[0]?.credential_header_bindings?.[0]?.format, "Bearer {}");
  await sandbox.setNetworkPolicy(applied);
  assert.deepEqual(await sandbox.networkPolicy(), applied);
  await sandbox.setNetworkPolicy(null);
  assert.equal(await sandbox.networkPolicy(), null);

  await client.secrets.delete(name, { sandboxId: sandbox.id });
  await assert.rejects(client.secrets.delete(name, { sandboxId: sandbox.id }), NotFound);
  await assert.rejects(client.secrets.set(name, value, { ...own, hosts: "api.test", reinstate: false }), /was revoked/);
});
