import assert from 'node:assert/strict'
import { randomBytes } from 'node:crypto'
import { buffer } from 'node:stream/consumers'
import { after, before, test } from 'node:test'

import {
  AuthenticationError,
  Sandbox,
  Volume,
  VolumeError,
  VolumeNotFoundError,
  VolumePathNotFoundError,
} from 'e2b'

import { output, pick, refusal, suite, unique } from './support.mjs'

suite('a volume', () => {
  let volume
  before(async () => (volume = await Volume.create(unique('shared'))))
  after(() => volume && Volume.destroy(volume.volumeId))

  const place = () => `/${unique('place')}`

  test('is found, listed and destroyed', async () => {
    const name = unique('volume')
    const { volumeId } = await Volume.create(name)
    const listed = async () => (await Volume.list()).filter((item) => item.name === name)
    await assert.rejects(Volume.create(name), refusal(409))
    assert.deepEqual(await listed(), [{ volumeId, name }])
    assert.deepEqual(pick(await Volume.getInfo(volumeId), 'volumeId', 'name'), { volumeId, name })
    assert.deepEqual(await (await Volume.connect(volumeId)).list('/'), [])

    assert.equal(await Volume.destroy(volumeId), true)
    assert.equal(await Volume.destroy(volumeId), false)
    assert.deepEqual(await listed(), [])
    await assert.rejects(Volume.connect(volumeId), VolumeNotFoundError)
    await assert.rejects(Volume.getInfo('not-an-id'), VolumeNotFoundError)
    await assert.rejects(Volume.create('not/a name'), refusal(400))
    await assert.rejects(Sandbox.create({ volumeMounts: { '/data': name } }), {
      message: new RegExp(`^40[04]: .*${name}`),
    })
  })

  test('opens only to its own token', async (t) => {
    const other = await Volume.create(unique('other'))
    t.after(() => Volume.destroy(other.volumeId))
    assert.equal(await volume.exists('/'), true)
    for (const token of ['wrong', other.token])
      await assert.rejects(volume.list('/', { token }), AuthenticationError)
  })

  test('takes and gives every format', async () => {
    const [path, bytes] = [place(), randomBytes(300_000)]
    for (const data of [new Uint8Array(bytes).buffer, new Blob([bytes]), new Blob([bytes]).stream()]) {
      assert.equal((await volume.writeFile(path, data, { force: true })).size, bytes.length)
    }
    assert.ok(bytes.equals(await volume.readFile(path, { format: 'bytes' })))
    assert.ok(bytes.equals(await buffer((await volume.readFile(path, { format: 'blob' })).stream())))
    assert.ok(bytes.equals(await buffer(await volume.readFile(path, { format: 'stream' }))))
    await volume.writeFile(path, '', { force: true })
    assert.equal(await volume.readFile(path), '')
  })

  test('keeps owners and modes, and changes only those that are given', async () => {
    const name = unique('a b+é')
    const path = `/${name}`
    const written = await volume.writeFile(path, 'é', { uid: 1234, gid: 2345, mode: 0o640 })
    const described = (entry) => pick(entry, 'name', 'path', 'type', 'size', 'uid', 'gid', 'mode')
    const expected = { name, path, type: 'file', size: 2, uid: 1234, gid: 2345, mode: 0o640 }
    assert.deepEqual(described(written), expected)
    for (const time of [written.atime, written.mtime, written.ctime]) assert.ok(time > new Date(0))
    assert.deepEqual(described(await volume.updateMetadata(path, { mode: 0o600 })), {
      ...expected,
      mode: 0o600,
    })
    await volume.updateMetadata(path, { uid: 0 })
    assert.deepEqual(described(await volume.getInfo(path)), { ...expected, mode: 0o600, uid: 0 })
  })

  test('overwrites a file, or makes parents, only by force', async () => {
    const top = place()
    await assert.rejects(volume.makeDir(`${top}/a/b`), VolumePathNotFoundError)
    const made = await volume.makeDir(`${top}/a/b`, { force: true, mode: 0o700, uid: 7 })
    assert.deepEqual(pick(made, 'path', 'type', 'mode', 'uid'), {
      path: `${top}/a/b`,
      type: 'directory',
      mode: 0o700,
      uid: 7,
    })
    await volume.writeFile(`${top}/file`, 'first')
    await assert.rejects(volume.writeFile(`${top}/file`, 'second', { force: false }), VolumeError)
    assert.equal(await volume.readFile(`${top}/file`), 'first')
  })

  test('is listed to a depth, and loses a directory with all that is below', async () => {
    const top = place()
    await volume.makeDir(`${top}/b/inner`, { force: true })
    await volume.writeFile(`${top}/a`, 'x')
    const list = async (depth) =>
      (await volume.list(top, { depth })).map(({ path, type }) => `${path.slice(top.length)} ${type}`)
    assert.deepEqual(await list(), ['/a file', '/b directory'])
    assert.deepEqual(await list(2), ['/a file', '/b directory', '/b/inner directory'])
    await volume.remove(top)
    assert.equal(await volume.exists(`${top}/a`), false)
  })

  test('does not find what it lacks', async () => {
    for (const method of ['readFile', 'getInfo', 'list', 'remove']) {
      await assert.rejects(volume[method](place()), VolumePathNotFoundError, method)
    }
    await assert.rejects(volume.updateMetadata(place(), { mode: 0o600 }), VolumePathNotFoundError)
    await assert.rejects(volume.readFile('/../etc/passwd'), VolumeError)
  })

  test('has one writer at a time, whose files the content API shares', async (t) => {
    const own = await Volume.create(unique('mounted'))
    const mounted = []
    t.after(async () => {
      for (const sandbox of mounted) await sandbox.kill()
      await Volume.destroy(own.volumeId)
    })
    async function mount(volumeMounts) {
      mounted.push(await Sandbox.create({ volumeMounts }))
      return mounted.at(-1)
    }

    await own.writeFile('/before', 'before ')
    const writer = await mount({ '/data': own })
    assert.deepEqual((await writer.getInfo()).volumeMounts, [{ name: own.name, path: '/data' }])
    await assert.rejects(mount({ '/data': own }), refusal(409))
    await own.writeFile('/during', 'during')
    await writer.commands.run('cat before during >joined; ln -s joined link', { cwd: '/data' })
    assert.equal(await own.readFile('/joined'), 'before during')
    assert.deepEqual(
      pick(
        (await own.list('/')).find(({ name }) => name === 'link'),
        'type',
        'target',
      ),
      { type: 'symlink', target: 'joined' },
    )

    await writer.kill()
    assert.equal(
      await output(await mount({ '/mnt/elsewhere': own.name }), 'cat /mnt/elsewhere/link'),
      'before during',
    )
  })
})
