import assert from 'node:assert/strict'
import { test } from 'node:test'

import { CommandExitError, GitAuthError, GitUpstreamError } from 'e2b'

import { eventually, output, pick, share, suite, unique } from './support.mjs'

const AUTHOR = { authorName: 'An Author', authorEmail: 'author@example.test' }

// Serves the working directory's repositories, by git's plain protocol, to name:password alone.
const PRIVATE_SERVER = `
import socketserver
from base64 import b64encode
from http.server import SimpleHTTPRequestHandler

class Private(SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.headers["Authorization"] == "Basic " + b64encode(b"name:password").decode():
            return super().do_GET()
        self.send_response(401)
        self.send_header("WWW-Authenticate", "Basic realm=tests")
        self.end_headers()

server = socketserver.ThreadingTCPServer(("127.0.0.1", 8000), Private)
print("listening", flush=True)
server.serve_forever()
`

let sandbox, git, files

const place = () => `/home/user/${unique('repository')}`

async function commit(path, name, content) {
  await files.write(`${path}/${name}`, content)
  await git.add(path)
  await git.commit(path, `Write ${name}`, AUTHOR)
}

async function repository() {
  const path = place()
  await git.init(path, { initialBranch: 'main' })
  await commit(path, 'first', 'committed')
  return path
}

suite('git', () => {
  share((created) => ({ git, files } = sandbox = created))

  test('stages, restores and resets', async () => {
    const path = await repository()
    const changes = async () =>
      (await git.status(path)).fileStatus.map(({ name, status, staged }) => [name, status, staged])
    await files.write(['first', 'new'].map((name) => ({ path: `${path}/${name}`, data: 'changed' })))
    await git.add(path, { files: ['first'] })
    assert.deepEqual(await changes(), [
      ['first', 'modified', true],
      ['new', 'untracked', false],
    ])
    await git.restore(path, { paths: ['first'], staged: true })
    assert.deepEqual(await changes(), [
      ['first', 'modified', false],
      ['new', 'untracked', false],
    ])
    await git.reset(path, { mode: 'hard', target: 'HEAD' })
    assert.equal(
      await output(sandbox, "cat first; git log --format=' %an: %s'", { cwd: path }),
      'committed An Author: Write first',
    )
  })

  test('makes, changes and deletes branches', async () => {
    const path = await repository()
    await git.createBranch(path, 'topic')
    await git.commit(path, 'Diverge', { ...AUTHOR, allowEmpty: true })
    assert.deepEqual(await git.branches(path), { branches: ['main', 'topic'], currentBranch: 'topic' })
    await git.checkoutBranch(path, 'main')
    await assert.rejects(git.deleteBranch(path, 'topic'), CommandExitError)
    await git.deleteBranch(path, 'topic', { force: true })
    assert.deepEqual(await git.branches(path), { branches: ['main'], currentBranch: 'main' })
  })

  test('pushes to a remote, clones it and pulls', async () => {
    const [path, bare, clone] = [await repository(), place(), place()]
    await git.init(bare, { bare: true, initialBranch: 'main' })
    await git.remoteAdd(path, 'origin', bare)
    assert.equal(await git.remoteGet(path, 'origin'), bare)
    await assert.rejects(git.push(path), GitUpstreamError)
    await assert.rejects(git.pull(path), GitUpstreamError)
    await git.push(path, { remote: 'origin', branch: 'main' })
    await git.clone(`file://${bare}`, { path: clone, branch: 'main', depth: 1 })
    await commit(path, 'second', 'pulled')
    assert.deepEqual(pick(await git.status(path), 'upstream', 'ahead', 'isClean'), {
      upstream: 'origin/main',
      ahead: 1,
      isClean: true,
    })
    await git.push(path)
    await git.pull(clone)
    assert.equal(await files.read(`${clone}/second`), 'pulled')
  })

  test('is configured for a user or for a repository', async () => {
    const path = place()
    await git.init(path, { user: 'root' })
    const local = { scope: 'local', path, user: 'root' }
    await git.configureUser('Root', 'root@example.test', { user: 'root' })
    await git.setConfig('user.name', "it's local", local)
    assert.equal(await git.getConfig('user.name', local), "it's local")
    assert.equal(await git.getConfig('user.name', { user: 'root' }), 'Root')
    assert.equal(await git.getConfig('user.name'), undefined)
  })

  test('logs in with a password that is given, or stored', async () => {
    const path = await repository()
    const options = { background: true, cwd: path, envs: { PRIVATE_SERVER } }
    const serving = await sandbox.commands.run(
      'git update-server-info; exec python3 -c "$PRIVATE_SERVER"',
      options,
    )
    await eventually(() => serving.stdout, 'the git server')
    const [url, clone] = ['http://127.0.0.1:8000/.git', place()]
    const login = { username: 'name', password: 'password' }

    await assert.rejects(git.clone(url, { path: clone }), GitAuthError)
    await git.clone(url, { path: clone, ...login })
    assert.equal(await git.remoteGet(clone, 'origin'), url)
    await assert.rejects(git.pull(clone), GitAuthError)
    await git.dangerouslyAuthenticate({ ...login, host: '127.0.0.1:8000', protocol: 'http' })
    assert.match((await git.pull(clone)).stdout, /up to date/)
  })
})
