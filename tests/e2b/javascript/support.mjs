// Every test file imports this, so that none runs unless the SDK is pointed at the local server.

import assert from 'node:assert/strict'
import { randomUUID } from 'node:crypto'
import http from 'node:http'
import { text } from 'node:stream/consumers'
import { after, before, describe } from 'node:test'
import { setTimeout as sleep } from 'node:timers/promises'

import { Sandbox, TimeoutError } from 'e2b'

export const server = new URL(process.env.E2B_API_URL)
assert.equal(server.hostname, '127.0.0.1')
assert.equal(new URL(process.env.E2B_SANDBOX_URL).origin, server.origin)
assert.equal(new URL(process.env.E2B_VOLUME_API_URL).origin, server.origin)
assert.equal(process.env.E2B_DOMAIN, `localhost:${server.port}`)

const PATIENCE_MS = 240_000

export const UNKNOWN_SANDBOX = '0123456789abcdef0123456789abcdef'
export const UNUSED_PID = 999_999

export const unique = (prefix) => `${prefix}-${randomUUID().slice(0, 8)}`

/** Its tests run a few at a time, since they mostly wait. */
export function suite(name, body) {
  describe(name, { concurrency: 4, timeout: 4 * PATIENCE_MS }, body)
}

/** A sandbox for one test. */
export async function create(t, options) {
  const sandbox = await Sandbox.create(options)
  t.after(() => sandbox.kill())
  return sandbox
}

/** Gives `take` a sandbox for all the tests of a suite. */
export function share(take, options) {
  let sandbox
  before(async () => take((sandbox = await Sandbox.create(options))))
  after(() => sandbox?.kill())
}

export async function output(sandbox, command, options) {
  return (await sandbox.commands.run(command, options)).stdout.trimEnd()
}

export async function eventually(look, what) {
  const deadline = Date.now() + PATIENCE_MS
  for (;;) {
    const found = await look()
    if (found) return found
    assert.ok(Date.now() < deadline, `gave up waiting for ${what}`)
    await sleep(100)
  }
}

/** Gives `start({ timeoutMs })`. The timeout covers the start too, so a busy host gets a longer one. */
export async function withShortTimeout(start) {
  for (const timeoutMs of [2000, 10_000]) {
    try {
      return await start({ timeoutMs })
    } catch (error) {
      if (!(error instanceof TimeoutError)) throw error
    }
  }
  return start({ timeoutMs: 50_000 })
}

/** For `assert.rejects`. Only some of the SDK's errors keep the status, but all start their message with it. */
export function refusal(status, naming = /./) {
  return (error) => {
    assert.match(error.message, new RegExp(`^${status}: `))
    assert.match(error.message, naming)
    return true
  }
}

export async function pages(paginator) {
  const found = []
  while (paginator.hasNext) found.push(await paginator.nextItems())
  return found
}

export const everything = async (paginator) => (await pages(paginator)).flat()

export const pick = (object, ...keys) => Object.fromEntries(keys.map((key) => [key, object[key]]))

/** What a client with DNS would send to a sandbox's port. `fetch` does not let its caller set Host. */
export function visit(sandbox, port, { path = '/', method = 'GET', headers, body } = {}) {
  return new Promise((resolve, reject) => {
    const options = { path, method, agent: false, headers: { Host: sandbox.getHost(port), ...headers } }
    const answer = (reply) =>
      text(reply).then((body) => resolve({ status: reply.statusCode, headers: reply.headers, body }), reject)
    http.request(server, options, answer).on('error', reject).end(body)
  })
}

const ECHO = `
import json, socketserver, ssl, sys
from http.server import BaseHTTPRequestHandler

class Echo(BaseHTTPRequestHandler):
    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        headers = {name.lower(): value for name, value in self.headers.items()}
        reply = json.dumps({"method": self.command, "path": self.path, "headers": headers, "body": body})
        self.send_response(200)
        self.send_header("Content-Length", len(reply))
        self.end_headers()
        self.wfile.write(reply.encode())

    do_GET = do_POST = answer

server = socketserver.ThreadingTCPServer(("127.0.0.1", int(sys.argv[1])), Echo)
if sys.argv[2:]:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(sys.argv[2])
    server.socket = context.wrap_socket(server.socket, server_side=True)
print("listening", flush=True)
server.serve_forever()
`

/** Starts a web server in the guest that describes each request, in JSON. */
export async function serveEcho(sandbox, port, certificate = '') {
  const options = { background: true, timeoutMs: 0, envs: { ECHO } }
  const handle = await sandbox.commands.run(`python3 -c "$ECHO" ${port} ${certificate}`, options)
  await eventually(() => handle.stdout || handle.exitCode !== undefined, 'the web server')
  assert.match(handle.stdout, /listening/, handle.stderr)
  await handle.disconnect()
}

/** Starts a command whose count of the lines that it was sent exists only in its memory. */
export function startCounter(sandbox) {
  const command = 'while read -r line; do echo "$((++count)) $line"; done'
  return sandbox.commands.run(command, { background: true, stdin: true, timeoutMs: 0 })
}

/** Sends the counter a line, and gives its count. */
export async function count(sandbox, pid) {
  const handle = await sandbox.commands.connect(pid)
  const line = unique('line')
  await handle.sendStdin(`${line}\n`)
  const [, number] = await eventually(() => handle.stdout.match(`(\\d+) ${line}\n`), 'the counter')
  await handle.disconnect()
  return Number(number)
}
