import assert from 'node:assert/strict'
import { after, before, test } from 'node:test'

import { AuthenticationError, E2B, Sandbox, SandboxNotFoundError, Secret, TimeoutError } from 'e2b'

import {
  UNKNOWN_SANDBOX,
  create,
  eventually,
  everything,
  output,
  pages,
  pick,
  refusal,
  share,
  suite,
  unique,
} from './support.mjs'

const HOUR_MS = 3_600_000

/** The deadline is `lengthMs` after some moment of the call, give or take rounding. */
async function assertSetsDeadline(sandbox, lengthMs, call) {
  const earliest = Date.now() - 1000
  await call()
  const from = (await sandbox.getInfo()).endAt - lengthMs
  assert.ok(earliest <= from && from <= Date.now() + 1000, `counted from ${new Date(from).toISOString()}`)
}

suite('a sandbox', () => {
  const metadata = { purpose: 'tests', 'odd key': 'a=b&c é' }
  let sandbox
  share((created) => (sandbox = created), { metadata, envs: { GREETING: 'hello' } })

  test('describes itself', async () => {
    const info = await sandbox.getInfo()
    assert.match(sandbox.sandboxId, /^[0-9a-f]{32}$/)
    assert.deepEqual(
      pick(info, 'sandboxId', 'templateId', 'state', 'metadata', 'volumeMounts', 'lifecycle'),
      {
        sandboxId: sandbox.sandboxId,
        templateId: 'base',
        state: 'running',
        metadata,
        volumeMounts: [],
        lifecycle: { onTimeout: 'kill', autoResume: false },
      },
    )
    assert.equal(info.cpuCount, Number(await output(sandbox, 'nproc')))
    assert.ok(info.memoryMB >= 128)
    assert.ok(info.startedAt <= new Date() && new Date() < info.endAt)
    for (const method of ['getInfo', 'getFullInfo']) {
      // The tests beside this one connect, which moves the deadline.
      assert.deepEqual({ ...(await Sandbox[method](sandbox.sandboxId)), endAt: info.endAt }, info)
    }
    assert.equal(await sandbox.isRunning(), true)
  })

  test('is reached again by its id', async () => {
    await sandbox.files.write('left', 'behind')
    const again = await Sandbox.connect(sandbox.sandboxId)
    assert.equal(await output(again, 'echo $GREETING $(cat left)'), 'hello behind')
  })

  test('needs the API key, which a client object may hold', async () => {
    const wrong = new E2B({ apiKey: `e2b_${'0'.repeat(40)}` })
    await assert.rejects(wrong.Sandbox.create(), AuthenticationError)
    await assert.rejects(wrong.Sandbox.kill(sandbox.sandboxId), AuthenticationError)
    const right = new E2B({ apiKey: process.env.E2B_API_KEY, httpVersion: '1.1' })
    assert.equal(await output(await right.Sandbox.connect(sandbox.sandboxId), 'echo $GREETING'), 'hello')
  })

  test('serves commands and files only with its own token', async () => {
    for (const envdAccessToken of [undefined, 'wrong']) {
      const stranger = new Sandbox({ sandboxId: sandbox.sandboxId, envdVersion: '0.6.4', envdAccessToken })
      await assert.rejects(stranger.commands.run('true'), AuthenticationError)
      await assert.rejects(stranger.files.read('/etc/passwd'), AuthenticationError)
      await assert.rejects(stranger.files.list('/'), AuthenticationError)
    }
  })

  test('has metrics in order, within the times asked for', async () => {
    const samples = await eventually(async () => {
      const found = await sandbox.getMetrics()
      return found.length > 1 && found
    }, 'a second sample')
    const [first, second] = samples
    assert.ok(first.timestamp < second.timestamp)
    assert.equal(second.cpuCount, (await sandbox.getInfo()).cpuCount)
    assert.ok(second.cpuUsedPct >= 0 && second.cpuUsedPct <= 100)
    assert.ok(second.memUsed > 0 && second.memUsed < second.memTotal && second.memCache >= 0)
    assert.ok(second.diskUsed >= 0 && second.diskUsed < second.diskTotal)

    const between = new Date((Number(first.timestamp) + Number(second.timestamp)) / 2)
    assert.deepEqual(await Sandbox.getMetrics(sandbox.sandboxId, { end: between }), [first])
    assert.deepEqual((await sandbox.getMetrics({ start: between }))[0], second)
    assert.deepEqual(await sandbox.getMetrics({ end: new Date(first.timestamp - HOUR_MS) }), [])
  })

  test('has a deadline, which setTimeout moves either way and connect only later', async (t) => {
    const earliest = Date.now() - 1000
    const own = await create(t)
    const from = (await own.getInfo()).endAt - 300_000
    assert.ok(earliest <= from && from <= Date.now() + 1000)

    await assertSetsDeadline(own, HOUR_MS, () => own.setTimeout(HOUR_MS))
    await assertSetsDeadline(own, 600_000, () => Sandbox.setTimeout(own.sandboxId, 600_000))
    const { endAt } = await own.getInfo()
    await own.connect({ timeoutMs: 60_000 })
    assert.deepEqual((await own.getInfo()).endAt, endAt)
    await assertSetsDeadline(own, HOUR_MS, () => Sandbox.connect(own.sandboxId, { timeoutMs: HOUR_MS }))
  })

  test('ends at its deadline, however busy it is', async (t) => {
    const own = await create(t)
    const busy = await own.commands.run('while sleep 0.2; do echo; done', { background: true, timeoutMs: 0 })
    await own.setTimeout(1000)
    await eventually(async () => !(await own.isRunning()), 'the deadline')
    await assert.rejects(busy.wait(), TimeoutError)
    await assert.rejects(own.getInfo(), SandboxNotFoundError)
  })

  test('is gone once killed', async (t) => {
    const own = await create(t, { metadata: { doomed: unique('yes') } })
    const { metadata } = await own.getInfo()
    const waiting = await own.commands.run('sleep 1000', { background: true })
    assert.equal(await own.kill(), true)
    assert.equal(await Sandbox.kill(own.sandboxId), false)
    assert.equal(await own.isRunning(), false)
    assert.deepEqual(await everything(Sandbox.list({ query: { metadata } })), [])
    await assert.rejects(waiting.wait(), TimeoutError)
    await assert.rejects(own.connect(), SandboxNotFoundError)
    await assert.rejects(own.commands.run('true'), SandboxNotFoundError)
    await assert.rejects(own.files.read('/etc/passwd'), TimeoutError)
    await assert.rejects(own.files.exists('/etc/passwd'), TimeoutError)
  })

  for (const id of [UNKNOWN_SANDBOX, 'not-an-id']) {
    test(`called ${id} is not found`, async () => {
      for (const method of ['connect', 'getInfo', 'getMetrics', 'pause', 'fork', 'createSnapshot']) {
        await assert.rejects(Sandbox[method](id), SandboxNotFoundError, method)
      }
      await assert.rejects(Sandbox.setTimeout(id, 1000), SandboxNotFoundError)
      await assert.rejects(Sandbox.updateNetwork(id, {}), SandboxNotFoundError)
      assert.equal(await Sandbox.kill(id), false)
    })
  }

  test('is refused, by name, what Space does not have', async () => {
    const iam = { tokens: { cloud: Secret.iamToken({ audience: 'tests', tokenType: 'JWT-SVID' }) } }
    await assert.rejects(Sandbox.create({ iam }), refusal(400, /iam/i))
    await assert.rejects(Sandbox.create({ mcp: { time: {} } }), refusal(400, /mcp/i))
    await assert.rejects(Sandbox.create('no-such-template'), refusal(404, /no-such-template/))
    await assert.rejects(Sandbox.create({ timeoutMs: -5000 }), refusal(400, /timeout/))
  })
})

suite('a list of sandboxes', () => {
  const group = unique('a b&c=d%2F+é')
  const made = []
  let first, second, third

  before(async () => {
    for (const rank of ['1', '2', '3'])
      made.push(await Sandbox.create({ metadata: { 'the group': group, rank } }))
    ;[first, second, third] = made.map((sandbox) => sandbox.sandboxId)
    await Sandbox.pause(second)
  })
  after(() => Promise.all(made.map((sandbox) => sandbox.kill())))

  const list = (query, options) =>
    Sandbox.list({ ...options, query: { ...query, metadata: { 'the group': group, ...query?.metadata } } })
  const ids = (infos) => infos.map((info) => info.sandboxId)
  const found = async (query, options) => ids(await everything(list(query, options)))

  test('has the newest first, unless asked otherwise', async () => {
    assert.deepEqual(await found(), [third, second, first])
    assert.deepEqual(await found({}, { order: 'desc' }), [third, second, first])
    assert.deepEqual(await found({}, { order: 'asc' }), [first, second, third])
  })

  test('agrees with getInfo', async () => {
    for (const item of await everything(list())) {
      assert.deepEqual(item, pick(await Sandbox.getInfo(item.sandboxId), ...Object.keys(item)))
    }
    assert.ok(ids(await everything(Sandbox.list())).includes(first))
  })

  test('is filtered by all of the metadata', async () => {
    assert.deepEqual(await found({ metadata: { rank: '3' } }), [third])
    assert.deepEqual(await found({ metadata: { rank: '3', absent: 'yes' } }), [])
  })

  test('is filtered by state', async () => {
    assert.deepEqual(await found({ state: ['running'] }), [third, first])
    assert.deepEqual(await found({ state: ['paused'] }), [second])
    assert.deepEqual(await found({ state: ['running', 'paused'] }), [third, second, first])
  })

  test('is filtered by template and by start', async () => {
    assert.deepEqual(await found({ template: 'base' }), [third, second, first])
    assert.deepEqual(await found({ template: 'no-such-template' }), [])
    assert.deepEqual(await found({ startedAfter: (await Sandbox.getInfo(second)).startedAt }), [
      third,
      second,
    ])
  })

  test('comes in pages, in either order', async () => {
    assert.deepEqual((await pages(list({}, { limit: 2 }))).map(ids), [[third, second], [first]])
    assert.deepEqual((await pages(list({}, { limit: 2, order: 'asc' }))).map(ids), [[first, second], [third]])
    assert.deepEqual((await pages(list({ state: ['running'] }, { limit: 1 }))).map(ids), [[third], [first]])
  })

  test("goes on from another paginator's token, and from no other text", async () => {
    const earlier = list({}, { limit: 1 })
    await earlier.nextItems()
    assert.deepEqual(await found({}, { nextToken: earlier.nextToken }), [second, first])
    await assert.rejects(found({}, { nextToken: 'nonsense' }), refusal(400))
  })
})
