import assert from 'node:assert/strict'
import { after, before, describe, test } from 'node:test'

import { NotFoundError, Sandbox, TimeoutError } from '@e2b/code-interpreter'

import { pick } from './support.mjs'

describe('the code interpreter', () => {
  let sandbox
  before(async () => (sandbox = await Sandbox.create({ envs: { FIRST: 'sandbox' } })))
  after(() => sandbox?.kill())

  const value = async (code, options) => {
    const execution = await sandbox.runCode(code, options)
    assert.equal(execution.error, undefined)
    return execution.text
  }

  test('keeps state between runs, and across a pause', async () => {
    const first = await sandbox.runCode('kept = 6')
    assert.deepEqual(first.results, [])
    await sandbox.pause()
    await sandbox.connect()
    const second = await (await Sandbox.connect(sandbox.sandboxId)).runCode('kept * 7')
    assert.equal(second.text, '42')
    assert.equal(second.executionCount, first.executionCount + 1)
  })

  test('streams output, then results', async () => {
    const seen = []
    const code =
      'import sys\nprint("é世\\u2028", flush=True)\nprint("err", file=sys.stderr, flush=True)\n6 * 7'
    const { logs } = await sandbox.runCode(code, {
      onStdout: () => seen.push('stdout'),
      onStderr: () => seen.push('stderr'),
      onResult: () => seen.push('result'),
    })
    assert.deepEqual([logs.stdout.join(''), logs.stderr.join('')], ['é世\u2028\n', 'err\n'])
    assert.deepEqual([...new Set(seen)], ['stdout', 'stderr', 'result'])
  })

  test('reports an exception', async () => {
    const seen = []
    const { error } = await sandbox.runCode('raise ValueError("why")', {
      onError: (error) => seen.push(error),
    })
    assert.deepEqual(pick(error, 'name', 'value'), { name: 'ValueError', value: 'why' })
    assert.match(error.traceback, /raise ValueError/)
    assert.deepEqual(seen, [error])
  })

  test("gives a run its own variables over the sandbox's", async () => {
    const code = 'import os; os.environ["FIRST"]'
    assert.equal(await value(code, { envs: { FIRST: 'run' } }), 'run')
    assert.equal(await value(code), 'sandbox')
  })

  test('runs other languages', async () => {
    assert.equal(
      (await sandbox.runCode('echo $((6 * 7))', { language: 'bash' })).logs.stdout.join(''),
      '42\n',
    )
  })

  test('goes on after a timeout', async () => {
    await value('kept = 1')
    await assert.rejects(sandbox.runCode('import time; time.sleep(1000)', { timeoutMs: 1000 }), TimeoutError)
    assert.equal(await value('kept + 1'), '2')
  })

  test('has contexts that are apart, and can be restarted and removed', async () => {
    const context = await sandbox.createCodeContext({ cwd: '/tmp' })
    const listed = async () => (await sandbox.listCodeContexts()).filter(({ id }) => id === context.id)
    assert.deepEqual(await listed(), [{ id: context.id, language: 'python', cwd: '/tmp' }])
    assert.equal(await value('import os; own = 1; os.getcwd() == "/tmp"', { context }), 'True')
    assert.equal((await sandbox.runCode('own')).error.name, 'NameError')
    await sandbox.restartCodeContext(context)
    assert.equal((await sandbox.runCode('own', { context })).error.name, 'NameError')
    await sandbox.removeCodeContext(context.id)
    assert.deepEqual(await listed(), [])
    // After a refusal the SDK leaves its request timer running, which would keep Node from exiting.
    await assert.rejects(sandbox.runCode('1', { context, requestTimeoutMs: 0 }), NotFoundError)
  })
})
