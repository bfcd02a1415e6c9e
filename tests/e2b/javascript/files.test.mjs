import assert from 'node:assert/strict'
import { createHash, randomBytes } from 'node:crypto'
import { buffer } from 'node:stream/consumers'
import { test } from 'node:test'

import { AuthenticationError, FileNotFoundError, InvalidArgumentError, SandboxError, TimeoutError } from 'e2b'

import { eventually, output, pick, share, suite, unique, withShortTimeout } from './support.mjs'

const AWKWARD_NAMES = [
  'a b+c.txt',
  'é世🙂',
  '100%25 & more?#=',
  `"it's"`,
  'back\\slash',
  'semi;colon',
  '-dash',
]

let sandbox, files

const place = () => `/home/user/${unique('place')}`
const paths = (entries) => entries.map((entry) => entry.path)
const digest = (bytes) => createHash('sha256').update(bytes).digest('hex')

suite('files', () => {
  share((created) => ({ files } = sandbox = created))

  test("are written under new parents, which are the user's too", async () => {
    const top = place()
    const written = await files.write(`${top}/below/file.txt`, 'é\n')
    assert.deepEqual(written, {
      name: 'file.txt',
      type: 'file',
      path: `${top}/below/file.txt`,
      metadata: undefined,
    })
    assert.equal(
      await output(sandbox, "stat -c '%U:%G %a' . below below/file.txt; cat below/file.txt", { cwd: top }),
      'user:user 755\nuser:user 755\nuser:user 644\né',
    )
  })

  test('are replaced whole, and keep their mode', async () => {
    const path = place()
    await sandbox.commands.run(`echo a longer text >${path}; chmod 750 ${path}`)
    await files.write(path, 'short')
    assert.equal(await files.read(path), 'short')
    assert.equal((await files.getInfo(path)).mode, 0o750)
  })

  test("start from the user's home", async () => {
    const name = unique('relative')
    assert.equal((await files.write(name, 'of user')).path, `/home/user/${name}`)
    assert.equal((await files.write(name, 'of root', { user: 'root' })).path, `/root/${name}`)
    assert.equal(await files.read(`~/${name}`), 'of user')
    assert.equal(await files.read(`../user/./${name}`), 'of user')
    assert.equal(await files.read(name, { user: 'root' }), 'of root')
    assert.deepEqual(pick(await files.getInfo(name, { user: 'root' }), 'path', 'owner'), {
      path: `/root/${name}`,
      owner: 'root',
    })
  })

  test("are handled with root's powers", async () => {
    const path = `/etc/${unique('file')}`
    await files.write(path, 'anywhere')
    assert.equal((await files.getInfo(path)).owner, 'user')
    assert.match(await files.read('/etc/shadow'), /^root:/)
    await files.remove(path)
  })

  test('need a user who exists', async () => {
    const options = { user: 'no-such-user' }
    await assert.rejects(files.read('/etc/passwd', options), AuthenticationError)
    await assert.rejects(files.write(place(), 'x', options), AuthenticationError)
    await assert.rejects(files.list('/', options), AuthenticationError)
  })

  const bytes = randomBytes(1_500_000)
  for (const [how, data, options] of [
    ['an ArrayBuffer', () => new Uint8Array(bytes).buffer],
    ['a Blob', () => new Blob([bytes])],
    ['a stream', () => new Blob([bytes]).stream()],
    ['a stream in a form', () => new Blob([bytes]).stream(), { useOctetStream: false }],
    ['a bare body', () => new Blob([bytes]), { useOctetStream: true }],
    ['a gzipped Blob', () => new Blob([bytes]), { gzip: true }],
    ['a gzipped stream', () => new Blob([bytes]).stream(), { gzip: true }],
  ]) {
    test(`are written from ${how}`, async () => {
      const { path } = await files.write(place(), data(), options)
      assert.equal(await output(sandbox, `sha256sum <${path}`), `${digest(bytes)}  -`)
    })
  }

  test('are read in every format, with and without gzip', async () => {
    const { path } = await files.write(place(), new Blob([bytes]))
    for (const gzip of [false, true]) {
      assert.equal(digest(await files.read(path, { format: 'bytes', gzip })), digest(bytes))
      assert.equal(
        digest(await buffer((await files.read(path, { format: 'blob', gzip })).stream())),
        digest(bytes),
      )
      assert.equal(digest(await buffer(await files.read(path, { format: 'stream', gzip }))), digest(bytes))
    }
  })

  test('may be empty', async () => {
    for (const options of [{}, { useOctetStream: true }, { gzip: true }]) {
      const { path } = await files.write(place(), '', options)
      assert.equal(await files.read(path, options), '')
      assert.deepEqual(await files.read(path, { ...options, format: 'bytes' }), new Uint8Array())
      assert.equal((await buffer(await files.read(path, { ...options, format: 'stream' }))).length, 0)
    }
  })

  test('are read to their end, whatever size they claim', async () => {
    assert.match(await files.read('/proc/meminfo'), /^MemTotal:/)
  })

  test('can be read again after a reader gives up', async () => {
    const path = place()
    await sandbox.commands.run(`truncate -s 64M ${path}`)
    const reader = (await files.read(path, { format: 'stream' })).getReader()
    assert.equal((await reader.read()).value[0], 0)
    await reader.cancel()
    await files.write(path, 'small')
    assert.equal(await files.read(path), 'small')
  })

  for (const [how, options] of [
    ['in one form', {}],
    ['one a request', { gzip: true }],
  ]) {
    test(`are written together under awkward names, ${how}`, async () => {
      const top = place()
      const given = AWKWARD_NAMES.map((name) => ({ path: `${top}/${name}`, data: name }))
      assert.deepEqual(paths(await files.writeFiles(given, options)), paths(given))
      assert.deepEqual((await files.list(top)).map((entry) => entry.name).sort(), AWKWARD_NAMES.toSorted())
      for (const { path, data } of given) assert.equal(await files.read(path), data)
    })
  }

  test('in a list of one come back as a list', async () => {
    const name = unique('single')
    assert.deepEqual(paths(await files.write([{ path: name, data: 'x' }])), [`/home/user/${name}`])
  })

  test('are described', async () => {
    const top = place()
    await sandbox.commands.run(
      `mkdir -m 711 ${top}; cd ${top}; printf 12345 >file; chmod 640 file; touch -d @1700000000.25 file; sudo chgrp root file`,
    )
    assert.deepEqual(await files.getInfo(`${top}/file`), {
      name: 'file',
      type: 'file',
      path: `${top}/file`,
      size: 5,
      mode: 0o640,
      permissions: '-rw-r-----',
      owner: 'user',
      group: 'root',
      modifiedTime: new Date(1_700_000_000_250),
      symlinkTarget: undefined,
      metadata: undefined,
    })
    assert.deepEqual(pick(await files.getInfo(`${top}/`), 'path', 'type', 'mode', 'permissions'), {
      path: top,
      type: 'dir',
      mode: 0o711,
      permissions: 'drwx--x--x',
    })
  })

  test('behind links are followed, and outlast the link', async () => {
    const top = place()
    await sandbox.commands.run(
      `mkdir -p ${top}/dir; cd ${top}; touch dir/file; ln -s ${top}/dir/file link; ln -s dir to-dir; ln -s nowhere broken`,
    )
    await files.write(`${top}/link`, 'through')
    assert.equal(await files.read(`${top}/to-dir/file`), 'through')
    assert.deepEqual(pick(await files.getInfo(`${top}/link`), 'type', 'symlinkTarget'), {
      type: 'file',
      symlinkTarget: `${top}/dir/file`,
    })
    assert.equal((await files.getInfo(`${top}/to-dir`)).type, 'dir')
    assert.deepEqual(paths(await files.list(`${top}/to-dir`)), [`${top}/to-dir/file`])
    await assert.rejects(files.read(`${top}/broken`), FileNotFoundError)
    await files.remove(`${top}/to-dir`)
    assert.equal(await files.exists(`${top}/dir/file`), true)
  })

  test('are listed by name, to a depth', async () => {
    const top = place()
    await files.write(
      ['c', 'b/y/deep', 'b/x', '.hidden', 'a'].map((name) => ({ path: `${top}/${name}`, data: name })),
    )
    const list = async (depth) =>
      paths(await files.list(top, { depth })).map((path) => path.slice(top.length + 1))
    assert.deepEqual(await list(), ['.hidden', 'a', 'b', 'c'])
    assert.deepEqual(await list(2), ['.hidden', 'a', 'b', 'b/x', 'b/y', 'c'])
    assert.deepEqual(await list(100), ['.hidden', 'a', 'b', 'b/x', 'b/y', 'b/y/deep', 'c'])
    assert.deepEqual(await files.list(`${top}/b`), [
      await files.getInfo(`${top}/b/x`),
      await files.getInfo(`${top}/b/y`),
    ])
  })

  test('get a directory once', async () => {
    const top = place()
    assert.equal(await files.makeDir(`${top}/a/b`), true)
    assert.equal(await files.makeDir(`${top}/a/b`), false)
    assert.equal(await files.makeDir(`${top}/theirs`, { user: 'root' }), true)
    assert.deepEqual(await files.list(`${top}/a/b`), [])
    assert.equal(
      await output(sandbox, "stat -c '%U %a' a a/b theirs", { cwd: top }),
      'user 755\nuser 755\nroot 755',
    )
  })

  test('are moved into new directories and over other files', async () => {
    const top = place()
    await files.write([
      { path: `${top}/old`, data: 'moved' },
      { path: `${top}/other`, data: 'lost' },
    ])
    const moved = await files.rename(`${top}/old`, `${top}/new/name`)
    assert.deepEqual(pick(moved, 'name', 'path', 'type', 'size'), {
      name: 'name',
      path: `${top}/new/name`,
      type: 'file',
      size: 5,
    })
    assert.equal((await files.rename(`${top}/new`, `${top}/newer`)).type, 'dir')
    await files.rename(`${top}/newer/name`, `${top}/other`)
    assert.equal(await files.read(`${top}/other`), 'moved')
    assert.deepEqual(paths(await files.list(top, { depth: 2 })), [`${top}/newer`, `${top}/other`])
  })

  test('are removed with all that is below, even twice', async () => {
    const top = place()
    await files.write(`${top}/a/b`, 'x')
    assert.equal(await files.exists(top), true)
    await files.remove(top)
    assert.equal(await files.exists(top), false)
    await files.remove(top)
  })

  test('that are missing are not found', async () => {
    const path = place()
    for (const method of ['read', 'getInfo', 'list'])
      await assert.rejects(files[method](path), FileNotFoundError, method)
    await assert.rejects(files.read(path, { format: 'stream' }), FileNotFoundError)
    await assert.rejects(files.rename(path, place()), FileNotFoundError)
    await assert.rejects(
      files.watchDir(path, () => {}),
      FileNotFoundError,
    )
  })

  test('are not directories, nor directories files', async () => {
    const { path } = await files.write(place(), 'x')
    await assert.rejects(files.read('/home/user'), InvalidArgumentError)
    await assert.rejects(files.write('/home/user', 'x'), InvalidArgumentError)
    await assert.rejects(files.write(`${path}/below`, 'x'), SandboxError)
    await assert.rejects(files.list(path), InvalidArgumentError)
    await assert.rejects(files.makeDir(path), InvalidArgumentError)
    await assert.rejects(
      files.watchDir(path, () => {}),
      InvalidArgumentError,
    )
    await assert.rejects(files.read('with\0nul'), InvalidArgumentError)
  })

  test('carry metadata, which a move keeps and a write replaces', async () => {
    const top = place()
    const metadata = { author: 'a b=c', kind: 'note' }
    assert.deepEqual(
      (await files.write(`${top}/a`, 'x', { metadata: { Author: 'a b=c', kind: 'note' } })).metadata,
      metadata,
    )
    assert.deepEqual((await files.getInfo(`${top}/a`)).metadata, metadata)
    assert.deepEqual((await files.rename(`${top}/a`, `${top}/b`)).metadata, metadata)
    const both = ['b', 'c'].map((name) => ({ path: `${top}/${name}`, data: 'x' }))
    await files.write(both, { metadata: { other: '1' }, gzip: true })
    await files.write(`${top}/c`, 'x')
    assert.deepEqual(
      (await files.list(top)).map((entry) => entry.metadata),
      [{ other: '1' }, undefined],
    )
  })

  suite('that are watched', () => {
    async function watch(t, options) {
      const top = place()
      await files.makeDir(`${top}/inner`)
      const watched = { top, events: [] }
      const onExit = (error) => (watched.end = { error })
      watched.handle = await files.watchDir(top, (event) => watched.events.push(event), {
        onExit,
        ...options,
      })
      t.after(() => watched.handle.stop())
      watched.waitFor = (type, name) =>
        eventually(
          () => watched.events.find((event) => event.type === type && event.name === name),
          `${type} of ${name}`,
        )
      return watched
    }

    test('report each kind of change in order, and none below', async (t) => {
      const { top, events, waitFor } = await watch(t)
      await sandbox.commands.run('touch inner/unseen; echo x >a; chmod 600 a; mv a b; rm b', { cwd: top })
      await waitFor('remove', 'b')
      assert.deepEqual(
        [...new Set(events.map(({ type, name }) => `${type} ${name}`))],
        ['create a', 'write a', 'chmod a', 'rename a', 'create b', 'remove b'],
      )
      assert.ok(events.every((event) => event.entry === undefined))
    })

    test('report an upload as a write, under its name alone', async (t) => {
      const { top, events, waitFor } = await watch(t, { allowNetworkMounts: true })
      await files.write(`${top}/uploaded`, 'x')
      await files.remove(`${top}/uploaded`)
      await waitFor('remove', 'uploaded')
      assert.deepEqual([...new Set(events.map((event) => event.name))], ['uploaded'])
      assert.ok(
        events.some((event) => event.type === 'write'),
        JSON.stringify(events),
      )
    })

    test('report changes below, in new directories too, with their entries', async (t) => {
      const { top, waitFor } = await watch(t, { recursive: true, includeEntry: true })
      await files.makeDir(`${top}/inner/new`)
      assert.equal((await waitFor('create', 'inner/new')).entry.type, 'dir')
      await sandbox.commands.run('printf 123 >inner/new/file', { cwd: top })
      const { entry } = await waitFor('create', 'inner/new/file')
      assert.deepEqual(pick(entry, 'path', 'type', 'owner'), {
        path: `${top}/inner/new/file`,
        type: 'file',
        owner: 'user',
      })
      await files.remove(`${top}/inner/new/file`)
      assert.equal((await waitFor('remove', 'inner/new/file')).entry, undefined)
    })

    test('report to one watch after another has stopped', async (t) => {
      const { top, waitFor } = await watch(t)
      const late = []
      await (await files.watchDir(top, (event) => late.push(event))).stop()
      await files.makeDir(`${top}/after`)
      await waitFor('create', 'after')
      assert.deepEqual(late, [])
    })

    test('are left alone at the timeout', async (t) => {
      const watched = await withShortTimeout((options) => watch(t, options))
      assert.ok((await eventually(() => watched.end, 'the timeout')).error instanceof TimeoutError)
    })
  })

  suite('behind signed URLs', () => {
    const status = async (url, options) => {
      const reply = await fetch(url, options)
      await reply.arrayBuffer()
      return reply.status
    }

    function upload(data, filename = 'ignored') {
      const body = new FormData()
      body.append('file', new Blob([data]), filename)
      return { method: 'POST', body }
    }

    function changed(url, key, value) {
      const other = new URL(url)
      if (value === undefined) other.searchParams.delete(key)
      else other.searchParams.set(key, value)
      return other
    }

    test('go up and down with no other credential', async () => {
      for (const options of [{}, { user: 'root', useSignatureExpiration: 3600 }]) {
        const name = unique('a b+é')
        const reply = await fetch(await sandbox.uploadUrl(name, options), upload('signed'))
        const path = `${options.user ? '/root' : '/home/user'}/${name}`
        assert.deepEqual(await reply.json(), [{ name, type: 'file', path }])
        assert.equal((await files.getInfo(path)).owner, options.user ?? 'user')
        assert.equal(await (await fetch(await sandbox.downloadUrl(name, options))).text(), 'signed')
      }
    })

    test("take the form's name if the URL has none", async () => {
      const name = unique('from-form')
      assert.equal(await status(await sandbox.uploadUrl(), upload('named', name)), 200)
      assert.equal(await files.read(name), 'named')
    })

    test('are only for the path, user, operation and time that were signed', async () => {
      const { path } = await files.write(place(), 'original')
      const url = await sandbox.downloadUrl(path, { useSignatureExpiration: 3600 })
      assert.equal(await status(url), 200)
      for (const other of [
        changed(url, 'path', '/etc/passwd'),
        changed(url, 'username', 'root'),
        changed(url, 'signature_expiration', '9999999999'),
        changed(url, 'signature_expiration'),
        changed(url, 'signature'),
        await sandbox.uploadUrl(path),
        await sandbox.downloadUrl(path, { useSignatureExpiration: -10 }),
      ]) {
        assert.equal(await status(other), 401, String(other))
      }
      assert.equal(await status(url, upload('replaced')), 401)
      assert.equal(await files.read(path), 'original')
      assert.equal(await status(await sandbox.downloadUrl(place())), 404)
    })
  })
})
