import assert from 'node:assert/strict'
import { test } from 'node:test'

import { CommandExitError, Sandbox, SandboxError, SandboxNotFoundError, TimeoutError } from 'e2b'

import {
  count,
  create,
  eventually,
  everything,
  output,
  pages,
  refusal,
  serveEcho,
  startCounter,
  suite,
  unique,
  visit,
} from './support.mjs'

const state = async (sandbox) => (await sandbox.getInfo()).state
const waitPaused = (sandbox) => eventually(async () => (await state(sandbox)) === 'paused', 'the pause')
const pids = async (sandbox) => (await sandbox.commands.list()).map((process) => process.pid)

suite('pausing', () => {
  test('keeps memory, files and tokens, and ends open streams', async (t) => {
    const sandbox = await create(t, { envs: { KEPT: 'variable' } })
    const counter = await startCounter(sandbox)
    assert.equal(await count(sandbox, counter.pid), 1)
    await sandbox.files.write('kept/file', 'file')
    const link = await sandbox.downloadUrl('kept/file')
    let watchEnd
    await sandbox.files.watchDir('kept', () => {}, { onExit: (error) => (watchEnd = { error }) })

    assert.equal(await sandbox.pause(), true)
    assert.equal(await Sandbox.pause(sandbox.sandboxId), false)
    assert.equal(await sandbox.isRunning(), false)
    await assert.rejects(
      counter.wait(),
      (error) => error instanceof SandboxError && !(error instanceof CommandExitError),
    )
    assert.ok((await eventually(() => watchEnd, 'the watch to end')).error instanceof SandboxError)
    await assert.rejects(sandbox.commands.run('true'), SandboxNotFoundError)
    await assert.rejects(sandbox.files.read('kept/file'), TimeoutError)
    assert.equal((await visit(sandbox, 8000)).status, 502)
    assert.equal(await state(sandbox), 'paused')

    const resumedAt = Date.now()
    assert.equal(await sandbox.connect({ timeoutMs: 3_600_000 }), sandbox)
    assert.ok((await sandbox.getInfo()).endAt >= resumedAt + 3_599_000)
    assert.equal(await state(sandbox), 'running')
    assert.equal(await count(sandbox, counter.pid), 2)
    assert.equal(await output(sandbox, 'echo $KEPT $(cat kept/file)'), 'variable file')
    assert.equal(await (await fetch(link)).text(), 'file')
  })

  for (const [how, pause, resume] of [
    ['without memory', { keepMemory: false }, {}],
    ['and then rebooting', {}, { onResume: 'reboot' }],
  ]) {
    test(`${how} keeps files and no process`, async (t) => {
      const sandbox = await create(t, { envs: { KEPT: 'variable' } })
      await startCounter(sandbox)
      await sandbox.files.write('kept', 'file')
      assert.equal(await sandbox.betaPause(pause), true)
      const resumed = await Sandbox.connect(sandbox.sandboxId, resume)
      assert.deepEqual(await pids(resumed), [])
      assert.equal(await output(sandbox, 'echo $KEPT $(cat kept)'), 'variable file')
    })
  }

  test('happens at the deadline if asked for, and lasts until a kill', async (t) => {
    const sandbox = await create(t, { timeoutMs: 1000, lifecycle: { onTimeout: 'pause' } })
    await waitPaused(sandbox)
    assert.deepEqual((await sandbox.getInfo()).lifecycle, { onTimeout: 'pause', autoResume: false })
    await assert.rejects(sandbox.commands.run('true'), SandboxNotFoundError)
    assert.equal(await sandbox.kill(), true)
    await assert.rejects(sandbox.connect(), SandboxNotFoundError)
  })

  test('at the deadline can drop the memory', async (t) => {
    const sandbox = await create(t, { lifecycle: { onTimeout: { action: 'pause', keepMemory: false } } })
    await startCounter(sandbox)
    await sandbox.files.write('kept', 'file')
    await sandbox.setTimeout(1000)
    await waitPaused(sandbox)
    await sandbox.connect()
    assert.deepEqual(await pids(sandbox), [])
    assert.equal(await sandbox.files.read('kept'), 'file')
  })

  test('with autoResume ends at the next command or visit', async (t) => {
    const sandbox = await create(t, { lifecycle: { onTimeout: 'pause', autoResume: true } })
    assert.deepEqual((await sandbox.getInfo()).lifecycle, { onTimeout: 'pause', autoResume: true })
    await serveEcho(sandbox, 8000)
    await sandbox.setTimeout(1000)
    await waitPaused(sandbox)
    assert.equal(await output(sandbox, 'echo awake'), 'awake')
    const info = await sandbox.getInfo()
    assert.equal(info.state, 'running')
    assert.ok(info.endAt > new Date())

    await sandbox.pause()
    assert.equal((await visit(sandbox, 8000)).status, 200)
    assert.equal(await state(sandbox), 'running')
  })
})

suite('copying', () => {
  test('by fork gives independent sandboxes with the same memory and files', async (t) => {
    const parent = await create(t, { envs: { KEPT: 'variable' } })
    const { pid } = await startCounter(parent)
    assert.equal(await count(parent, pid), 1)
    await parent.files.write('file', 'parent')
    const { endAt } = await parent.getInfo()

    const forkedAt = Date.now()
    const forks = await parent.fork({ count: 2, timeoutMs: 3_600_000 })
    for (const fork of forks) {
      if (fork instanceof Error) throw fork
      t.after(() => fork.kill())
    }
    const [one, other] = forks
    assert.equal(new Set([parent, ...forks].map((sandbox) => sandbox.sandboxId)).size, 3)
    assert.deepEqual((await parent.getInfo()).endAt, endAt)
    assert.ok((await one.getInfo()).endAt >= forkedAt + 3_599_000)
    await one.files.write('file', 'changed')
    assert.equal(await parent.files.read('file'), 'parent')
    for (const sandbox of [one, other, parent]) assert.equal(await count(sandbox, pid), 2)
    await parent.kill()
    assert.equal(await output(other, 'echo $KEPT $(cat file)'), 'variable parent')
  })

  test('by snapshot gives a template that outlives its sandbox', async (t) => {
    const origin = await create(t)
    const { pid } = await startCounter(origin)
    assert.equal(await count(origin, pid), 1)
    await origin.files.write('file', 'before')
    const { snapshotId } = await origin.createSnapshot()
    t.after(() => Sandbox.deleteSnapshot(snapshotId))
    await origin.files.write('file', 'after')
    await origin.kill()

    const copy = await create(t, {
      template: snapshotId,
      metadata: { own: 'yes' },
      envs: { OWN: 'variable' },
    })
    assert.equal(await count(copy, pid), 2)
    assert.deepEqual((await copy.getInfo()).metadata, { own: 'yes' })
    assert.equal(await Sandbox.deleteSnapshot(snapshotId), true)
    assert.equal(await Sandbox.deleteSnapshot(snapshotId), false)
    await assert.rejects(Sandbox.create(snapshotId), refusal(404))
    assert.equal(await output(copy, 'echo $OWN $(cat file)'), 'variable before')
  })

  test('by snapshot can be named, listed and done again under the same name', async (t) => {
    const origin = await create(t)
    const name = unique('saved')
    const take = async (options) => {
      const snapshot = await Sandbox.createSnapshot(origin.sandboxId, options)
      t.after(() => Sandbox.deleteSnapshot(snapshot.snapshotId))
      return snapshot
    }
    const unnamed = await take()
    const named = await take({ name })
    assert.ok(
      named.names.some((full) => full.includes(name)),
      `named ${named.names}`,
    )
    assert.deepEqual(await pages(origin.listSnapshots({ limit: 1 })), [[named], [unnamed]])
    assert.deepEqual(await everything(Sandbox.listSnapshots({ name })), [named])
    assert.deepEqual(await everything(Sandbox.listSnapshots({ name: 'no-such-snapshot' })), [])
    assert.ok(
      (await everything(Sandbox.listSnapshots())).some((item) => item.snapshotId === unnamed.snapshotId),
    )

    await origin.files.write('file', 'latest')
    await take({ name })
    assert.equal(await (await create(t, { template: name })).files.read('file'), 'latest')
  })
})
