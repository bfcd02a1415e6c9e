import assert from 'node:assert/strict'
import { mkdirSync, mkdtempSync, symlinkSync, writeFileSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { dirname, join } from 'node:path'
import { after, before, describe, test } from 'node:test'

import { Sandbox, Template, TemplateError, waitForFile, waitForPort, waitForProcess, waitForURL } from 'e2b'

import { create, eventually, everything, output, pick, refusal, server, unique, visit } from './support.mjs'

const UUID = /^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$/

function context(contents) {
  const top = mkdtempSync(join(tmpdir(), 'context-'))
  for (const [name, content] of Object.entries(contents)) {
    mkdirSync(dirname(join(top, name)), { recursive: true })
    writeFileSync(join(top, name), content)
  }
  return top
}

describe('a template', () => {
  const name = unique('built')
  const derived = unique('derived')
  const logs = []
  const fileContextPath = context({
    'site/index.html': 'the page',
    'site/deep/a b.txt': 'deep',
    'site/ignored.log': 'ignored',
    'tool.sh': 'echo the tool',
    'one.txt': '1',
    'two.txt': '2',
    '.dockerignore': '**/*.log',
  })
  symlinkSync('index.html', join(fileContextPath, 'site/link'))
  let built

  before(async () => {
    const ready = [
      waitForPort(8000),
      waitForURL('http://127.0.0.1:8000/'),
      waitForProcess('python3'),
      waitForFile('/tmp/started'),
    ]
    const template = Template({ fileContextPath })
      .fromBaseImage()
      .setEnvs({ STAGE: 'a "build" value' })
      .setWorkdir('/home/user/app')
      .copy('site', 'site')
      .copyItems([
        { src: 'tool.sh', dest: '/usr/local/bin/tool', user: 'root', mode: 0o755, gzip: false },
        { src: '*.txt', dest: 'texts/' },
      ])
      .runCmd(['echo "$(whoami) $PWD $STAGE" >built', 'echo logged $((6 * 7))'])
      .runCmd('whoami >/etc/built-by', { user: 'root' })
      .setStartCmd(
        'echo "$(whoami) $STAGE" >/tmp/started; exec python3 -m http.server -d site 8000',
        ready.map((check) => check.getCmd()).join(' && '),
      )
    const onBuildLogs = (entry) => logs.push(entry)
    built = await Template.build(template, name, {
      tags: ['default', 'v1'],
      cpuCount: 1,
      memoryMB: 384,
      onBuildLogs,
    })
  })
  // The SDK has no other call that deletes a template.
  after(() => Promise.all([derived, name].map((template) => Sandbox.deleteSnapshot(template))))

  test('is known by its name', async () => {
    assert.deepEqual(pick(built, 'name', 'templateId'), { name, templateId: name })
    assert.deepEqual(built.tags.toSorted(), ['default', 'v1'])
    assert.match(built.buildId, UUID)
    assert.equal(await Template.exists(name), true)
    assert.equal(await Template.aliasExists('base'), true)
    assert.equal(await Template.exists('no-such-template'), false)
  })

  test('logs each line once, and gives its log from any offset', async () => {
    assert.equal(logs.filter((entry) => entry.message.includes('logged 42')).length, 1)
    const whole = await Template.getBuildStatus(built)
    assert.deepEqual(pick(whole, 'buildID', 'templateID', 'status', 'reason'), {
      buildID: built.buildId,
      templateID: name,
      status: 'ready',
      reason: undefined,
    })
    const times = whole.logEntries.map((entry) => Number(entry.timestamp))
    assert.ok(times.length > 2 && times.every((time, index) => time >= (times[index - 1] ?? 1)))
    assert.deepEqual(
      (await Template.getBuildStatus(built, { logsOffset: 2 })).logEntries,
      whole.logEntries.slice(2),
    )
    assert.deepEqual((await Template.getBuildStatus(built, { logsOffset: times.length })).logEntries, [])
  })

  test('gives its sandboxes its size, files and running server, but not its variables', async (t) => {
    const sandbox = await create(t, { template: name })
    assert.deepEqual(pick(await sandbox.getInfo(), 'templateId', 'cpuCount', 'memoryMB'), {
      templateId: name,
      cpuCount: 1,
      memoryMB: 384,
    })
    assert.deepEqual(
      (await everything(Sandbox.list({ query: { template: name } }))).map((info) => info.sandboxId),
      [sandbox.sandboxId],
    )
    assert.equal((await visit(sandbox, 8000)).body, 'the page')
    assert.equal(
      await output(sandbox, 'cat built /etc/built-by /tmp/started'),
      'user /home/user/app a "build" value\nroot\nuser a "build" value',
    )
    assert.equal(
      await output(sandbox, 'echo "$(whoami) $PWD ${STAGE-unset} $(tool)"'),
      'user /home/user/app unset the tool',
    )
    assert.deepEqual(
      (await output(sandbox, "find site texts ! -type d -printf '%p %y %u\\n' | sort")).split('\n'),
      [
        'site/deep/a b.txt f user',
        'site/index.html f user',
        'site/link l user',
        'texts/one.txt f user',
        'texts/two.txt f user',
      ],
    )
    assert.deepEqual(pick(await sandbox.files.getInfo('/usr/local/bin/tool'), 'owner', 'mode'), {
      owner: 'root',
      mode: 0o755,
    })
  })

  test('gains and loses tags', async (t) => {
    const tags = async () =>
      (await Template.getTags(built.templateId)).map(({ tag, buildId }) => [tag, buildId]).sort()
    assert.deepEqual(await Template.assignTags(`${name}:v1`, ['stable', 'v1.0']), {
      buildId: built.buildId,
      tags: ['stable', 'v1.0'],
    })
    await Template.removeTags(name, ['v1', 'v1.0'])
    assert.deepEqual(await tags(), [
      ['default', built.buildId],
      ['stable', built.buildId],
    ])
    assert.equal(await (await create(t, { template: `${name}:stable` })).files.exists('/etc/built-by'), true)
    await assert.rejects(Sandbox.create(`${name}:v1`), refusal(404))
    await assert.rejects(Template.assignTags('no-such-template:v1', 'stable'), TemplateError)
    await assert.rejects(Template.getTags('no-such-template'), refusal(404))
  })

  test('is built on in the background, without uploading the same files again', async (t) => {
    const said = []
    const template = Template({ fileContextPath })
      .fromTemplate(name)
      .setUser('root')
      .setWorkdir('/srv')
      .copy('tool.sh', '/usr/local/bin/tool')
      .makeDir('made/below', { mode: 0o700 })
      .rename('/etc/built-by', 'made/moved')
      .makeSymlink('made/moved', 'link')
      .remove('/home/user/app/texts', { recursive: true })
      .setReadyCmd(waitForFile('/srv/link'))
    const build = await Template.buildInBackground(template, `${derived}:v2`, {
      onBuildLogs: (entry) => said.push(entry.message),
    })
    const ended = await eventually(async () => {
      const found = await Template.getBuildStatus(build)
      return !['waiting', 'building'].includes(found.status) && found
    }, 'the build')
    assert.equal(ended.status, 'ready', ended.reason?.message)
    assert.match(said.join('\n'), /Skipping upload/)

    await assert.rejects(Sandbox.create(derived), refusal(404))
    const sandbox = await create(t, { template: `${derived}:v2` })
    assert.equal(
      await output(sandbox, 'echo $(whoami) $PWD $(cat link) $(stat -c %a made/below) $(ls /home/user/app)'),
      'root /srv root 700 built site',
    )
  })

  test('is not made by a build that fails, whose error points at the step', async () => {
    const [failing, said] = [unique('failing'), []]
    const brokenStep = (template) => template.runCmd('echo "reason $((6 * 7))" >&2; exit 3')
    const start = Template().fromBaseImage().setEnvs({ EARLIER: '1' }).skipCache()
    const onBuildLogs = (entry) => said.push(entry.message)
    await assert.rejects(
      Template.build(brokenStep(start).setEnvs({ LATER: '1' }), failing, { onBuildLogs }),
      {
        name: 'BuildError',
        message: /3/,
        stack: /brokenStep/,
      },
    )
    assert.match(said.join('\n'), /reason 42/)
    await assert.rejects(Sandbox.create(failing), refusal(404))
    assert.equal(await Template.exists(failing), false)
  })

  test("is refused a cloud registry's login, a missing parent and a bad name", async () => {
    const image = `${server.host}/image`
    const aws = Template().fromAWSRegistry(image, {
      accessKeyId: 'id',
      secretAccessKey: 'key',
      region: 'region',
    })
    await assert.rejects(Template.build(aws, unique('cloud')), refusal(400, /aws/i))
    await assert.rejects(
      Template.build(Template().fromGCPRegistry(image, { serviceAccountJSON: {} }), unique('cloud')),
      refusal(400, /fromImageRegistry/),
    )
    await assert.rejects(Template.build(Template().fromTemplate('no-such-template'), unique('orphan')), {
      name: 'BuildError',
      message: /no-such-template/,
    })
    await assert.rejects(Template.build(Template().fromBaseImage(), 'not a name'), refusal(400))
    await assert.rejects(
      Template.getBuildStatus({ templateId: name, buildId: crypto.randomUUID() }),
      refusal(404),
    )
  })
})
