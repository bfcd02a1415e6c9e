// What a call throws when its sandbox ends under it.

import assert from 'node:assert/strict'
import { test } from 'node:test'

import { Sandbox as Interpreter } from '@e2b/code-interpreter'

import { create, eventually, suite } from './support.mjs'

const IN_FLIGHT = {
  name: 'TimeoutError',
  message: /ended before the stream completed: the sandbox was killed or reached its end of life/,
}

// Stands in for the interpreter, whose template takes minutes to build.
const ENDLESS_CELL = String.raw`
import socket, time
server = socket.create_server(("127.0.0.1", 49999))
print("listening", flush=True)
connection, _ = server.accept()
connection.recv(65536)
line = b'{"type": "stdout", "text": "started", "timestamp": 1}\n'
connection.sendall(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n" % (len(line), line))
time.sleep(3600)
`

suite('a sandbox that ends', () => {
  const ends = { kill: (sandbox) => sandbox.kill(), timeout: (sandbox) => sandbox.setTimeout(1000) }
  for (const [name, end] of Object.entries(ends)) {
    test(`by a ${name} fails its commands, terminals and watches`, async (t) => {
      const sandbox = await create(t)
      const command = await sandbox.commands.run('sleep 3600', { background: true, timeoutMs: 0 })
      const terminal = await sandbox.pty.create({ cols: 80, rows: 24, timeoutMs: 0, onData() {} })
      const exits = []
      await sandbox.files.watchDir('/home/user', () => {}, { timeoutMs: 0, onExit: (error) => exits.push(error) })
      await end(sandbox)

      await assert.rejects(command.wait(), IN_FLIGHT)
      await assert.rejects(terminal.wait(), IN_FLIGHT)
      await assert.rejects(Promise.reject(await eventually(() => exits[0], "the watch's end")), IN_FLIGHT)
      assert.equal(await sandbox.isRunning(), false)
    })
  }

  test('fails a cell', async (t) => {
    const sandbox = await Interpreter.create('base')
    t.after(() => sandbox.kill())
    const options = { background: true, timeoutMs: 0, envs: { CODE: ENDLESS_CELL } }
    const server = await sandbox.commands.run('python3 -c "$CODE"', options)
    await eventually(() => server.stdout, 'the interpreter')
    await assert.rejects(sandbox.runCode('', { onStdout: () => sandbox.kill() }), {
      name: 'TimeoutError',
      message: /was killed while the request was in progress/,
    })
  })
})
