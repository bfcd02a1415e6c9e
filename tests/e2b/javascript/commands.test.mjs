import assert from 'node:assert/strict'
import { createHash, randomBytes } from 'node:crypto'
import { test } from 'node:test'

import {
  AuthenticationError,
  CommandExitError,
  InvalidArgumentError,
  NotFoundError,
  Sandbox,
  SandboxError,
  TimeoutError,
} from 'e2b'

import { UNUSED_PID, eventually, output, pick, share, suite, unique, withShortTimeout } from './support.mjs'

let sandbox

const start = (command, options) => sandbox.commands.run(command, { background: true, ...options })
const listed = async (pid) => (await sandbox.commands.list()).find((process) => process.pid === pid)
const waitGone = (pid) =>
  eventually(async () => !(await sandbox.files.exists(`/proc/${pid}`)), `${pid} to end`)

suite('a command', () => {
  share((created) => (sandbox = created), { envs: { FIRST: 'sandbox', SECOND: 'sandbox' } })

  test('gives its two outputs apart, and nothing from the login profile', async () => {
    const result = await sandbox.commands.run('echo out; echo err >&2')
    assert.deepEqual(result, { exitCode: 0, error: undefined, stdout: 'out\n', stderr: 'err\n' })
  })

  test('that fails is an error with its code and outputs', async () => {
    await assert.rejects(sandbox.commands.run('echo out; echo err >&2; exit 3'), {
      name: 'CommandExitError',
      exitCode: 3,
      stdout: 'out\n',
      stderr: 'err\n',
      error: /3/,
    })
    await assert.rejects(sandbox.commands.run('no-such-program'), { exitCode: 127, stderr: /not found/ })
    await assert.rejects(sandbox.commands.run('kill -TERM $$'), CommandExitError)
  })

  test('streams while it runs', async () => {
    const seen = []
    const handle = await start('echo one; read -r; echo two >&2; read -r; echo three', {
      stdin: true,
      onStdout: (data) => seen.push(['out', data]),
      onStderr: (data) => seen.push(['err', data]),
    })
    for (const length of [1, 2]) {
      await eventually(() => seen.length === length, 'output')
      assert.equal(handle.exitCode, undefined)
      await handle.sendStdin('\n')
    }
    await handle.wait()
    assert.deepEqual(seen, [
      ['out', 'one\n'],
      ['err', 'two\n'],
      ['out', 'three\n'],
    ])
  })

  test('gives long output whole and in order', async () => {
    const { stdout } = await sandbox.commands.run("seq -f '%.0f é世🙂' 100000")
    assert.ok(stdout === Array.from({ length: 100_000 }, (_, index) => `${index + 1} é世🙂\n`).join(''))
  })

  test('may split a character, or print what is no text', async () => {
    assert.equal(
      await output(sandbox, String.raw`printf '\xe4'; sleep 0.1; printf '\xb8\x96 \xff\0 \xe4'`),
      '世 \ufffd\0 \ufffd',
    )
  })

  test('runs as user, at home, with sudo', async () => {
    assert.equal(
      await output(sandbox, 'echo $(whoami) $USER $HOME $PWD $(sudo whoami)'),
      'user user /home/user /home/user root',
    )
  })

  test('runs as another user who exists', async () => {
    assert.equal(await output(sandbox, 'echo $(whoami) $HOME $PWD', { user: 'root' }), 'root /root /root')
    await assert.rejects(sandbox.commands.run('true', { user: 'no-such-user' }), AuthenticationError)
  })

  test('runs in a directory that exists', async () => {
    await sandbox.files.makeDir('a place')
    assert.equal(await output(sandbox, 'pwd', { cwd: '/etc' }), '/etc')
    assert.equal(await output(sandbox, 'pwd', { cwd: 'a place' }), '/home/user/a place')
    assert.equal(await output(sandbox, 'pwd', { cwd: '~/a place' }), '/home/user/a place')
    await assert.rejects(sandbox.commands.run('true', { cwd: '/no/such/place' }), InvalidArgumentError)
  })

  test("has its own variables over the sandbox's, for itself alone", async () => {
    const value = 'a "b" $c\n=é'
    assert.equal(
      await output(sandbox, 'echo "$FIRST,$SECOND"', { envs: { SECOND: value } }),
      `sandbox,${value}`,
    )
    assert.equal(await output(sandbox, 'echo "$FIRST,$SECOND"', { user: 'root' }), 'sandbox,sandbox')
  })

  test('has no input unless it asks', async () => {
    assert.equal(await output(sandbox, 'wc -c'), '0')
    const handle = await start('sleep 1000')
    await assert.rejects(handle.sendStdin('unwanted'), SandboxError)
    await handle.kill()
  })

  test('reads text and bytes in order, up to the close', async () => {
    const bytes = randomBytes(300_000)
    const handle = await start('sha256sum', { stdin: true })
    await sandbox.commands.sendStdin(handle.pid, 'é')
    await handle.sendStdin('')
    await handle.sendStdin(bytes)
    await sandbox.commands.closeStdin(handle.pid)
    const digest = createHash('sha256').update('é').update(bytes).digest('hex')
    assert.equal((await handle.wait()).stdout, `${digest}  -\n`)
  })

  test("is listed under the guest's pid while it runs", async () => {
    const handle = await start('echo $$; cat', { stdin: true, cwd: '/tmp', envs: { MARK: 'yes' } })
    const process = await listed(handle.pid)
    assert.deepEqual(pick(process, 'cmd', 'args', 'cwd'), {
      cmd: '/bin/bash',
      args: ['-l', '-c', 'echo $$; cat'],
      cwd: '/tmp',
    })
    assert.equal(process.envs.MARK, 'yes')
    await handle.closeStdin()
    assert.equal((await handle.wait()).stdout, `${handle.pid}\n`)
    assert.equal(await listed(handle.pid), undefined)
  })

  test('is killed by its handle or its pid', async () => {
    for (const kill of [(handle) => handle.kill(), (handle) => sandbox.commands.kill(handle.pid)]) {
      const handle = await start("trap '' TERM; exec sleep 1000")
      assert.equal(await kill(handle), true)
      await assert.rejects(handle.wait(), CommandExitError)
      assert.equal(await kill(handle), false)
    }
  })

  test('is killed by its timeout', async () => {
    const handle = await withShortTimeout((options) => start('sleep 1000', options))
    await assert.rejects(handle.wait(), TimeoutError)
    await waitGone(handle.pid)
  })

  test('is not killed by the timeout of one who only looks on', async () => {
    const handle = await start('cat', { stdin: true, timeoutMs: 0 })
    await assert.rejects(
      async () => (await sandbox.commands.connect(handle.pid, { timeoutMs: 1000 })).wait(),
      TimeoutError,
    )
    await handle.sendStdin('alive')
    await handle.closeStdin()
    assert.equal((await handle.wait()).stdout, 'alive')
  })

  test('outlives its client, and ends for all who connect', async () => {
    const first = await start('read -r line; echo "$line"; echo err >&2; exit 4', { stdin: true })
    await first.disconnect()
    const other = await Sandbox.connect(sandbox.sandboxId)
    const handles = [await other.commands.connect(first.pid), await sandbox.commands.connect(first.pid)]
    await handles[0].sendStdin('again\n')
    for (const handle of handles) {
      assert.equal(handle.pid, first.pid)
      await assert.rejects(handle.wait(), { exitCode: 4, stdout: 'again\n', stderr: 'err\n' })
    }
  })

  test('outlives an aborted request', async () => {
    const abort = new AbortController()
    const name = unique('aborted')
    const handle = await start(`cat >${name}`, { stdin: true, signal: abort.signal })
    abort.abort()
    await assert.rejects(handle.wait(), TimeoutError)
    await sandbox.commands.sendStdin(handle.pid, 'alive')
    await sandbox.commands.closeStdin(handle.pid)
    await waitGone(handle.pid)
    assert.equal(await sandbox.files.read(name), 'alive')
  })

  test('may leave a daemon behind', async () => {
    const pid = await output(sandbox, 'nohup sleep 1000 >/dev/null 2>&1 & echo $!')
    assert.match(await output(sandbox, `grep State /proc/${pid}/status && kill ${pid}`), /sleeping|running/)
  })

  test('is not mixed up with those beside it', async () => {
    const names = Array.from({ length: 8 }, () => unique('name'))
    assert.deepEqual(await Promise.all(names.map((name) => output(sandbox, `echo ${name}`))), names)
  })

  test('that does not exist is not found', async () => {
    assert.equal(await sandbox.commands.kill(UNUSED_PID), false)
    await assert.rejects(sandbox.commands.connect(UNUSED_PID), NotFoundError)
    await assert.rejects(sandbox.commands.sendStdin(UNUSED_PID, 'x'), NotFoundError)
    await assert.rejects(sandbox.commands.closeStdin(UNUSED_PID), NotFoundError)
  })

  suite('on a terminal', () => {
    function screen() {
      const chunks = []
      const shown = () => Buffer.concat(chunks).toString()
      return {
        onData: (data) => chunks.push(data),
        waitShows: (text) => eventually(() => shown().includes(text), `${text} on the terminal`),
      }
    }

    async function open(options) {
      const { onData, waitShows } = screen()
      const handle = await sandbox.pty.create({ cols: 80, rows: 24, onData, ...options })
      return { handle, waitShows, type: (keys) => sandbox.pty.sendInput(handle.pid, Buffer.from(keys)) }
    }

    test('is a shell with a size, which can change, and an exit code', async () => {
      const { handle, waitShows, type } = await open()
      await type('echo "$(stty size) $TERM $(whoami) $PWD $FIRST é"\n')
      await waitShows('24 80 xterm-256color user /home/user sandbox é\r\n')
      await sandbox.pty.resize(handle.pid, { cols: 132, rows: 50 })
      await type('stty size; exit 7\n')
      await assert.rejects(handle.wait(), { exitCode: 7, stdout: '', stderr: '' })
      await waitShows('50 132\r\n')
    })

    test('takes a user, a directory, variables and Ctrl-D', async () => {
      const { handle, waitShows, type } = await open({ user: 'root', cwd: '/etc', envs: { TERM: 'vt100' } })
      assert.deepEqual((await listed(handle.pid)).args, ['-i', '-l'])
      await type('echo "$(whoami) $PWD $TERM"; PS1=ready$?\n')
      await waitShows('root /etc vt100')
      await waitShows('ready0')
      await type('\x04')
      assert.equal((await handle.wait()).exitCode, 0)
    })

    test('interrupts its job at Ctrl-C', async () => {
      const { handle, waitShows, type } = await open()
      await type("PS1='status $?'; (echo started $((6 * 7)); exec sleep 1000)\n")
      await waitShows('started 42')
      await type('\x03')
      await waitShows('status 130')
      assert.equal(await handle.kill(), true)
    })

    test('is taken up again, and killed', async () => {
      const { handle, type } = await open({ timeoutMs: 0 })
      await type('kept=42\n')
      await handle.disconnect()
      const { onData, waitShows } = screen()
      const again = await sandbox.pty.connect(handle.pid, { onData })
      await type('echo "kept $kept"\n')
      await waitShows('kept 42')
      assert.equal(await sandbox.pty.kill(handle.pid), true)
      await assert.rejects(again.wait(), CommandExitError)
      assert.equal(await sandbox.pty.kill(handle.pid), false)
    })

    test('that does not exist is not found', async () => {
      await assert.rejects(sandbox.pty.connect(UNUSED_PID, screen()), NotFoundError)
      await assert.rejects(sandbox.pty.sendInput(UNUSED_PID, Buffer.from('x')), NotFoundError)
      await assert.rejects(sandbox.pty.resize(UNUSED_PID, { cols: 1, rows: 1 }), NotFoundError)
    })
  })
})
