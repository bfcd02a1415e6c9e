// No guest here sends anything out. tests/gateway/ shows what a policy does to traffic.

import assert from 'node:assert/strict'
import { after, before, test } from 'node:test'

import { ALL_TRAFFIC, Sandbox, Secret, SecretError, SecretNotFoundError } from 'e2b'

import { create, pages, pick, refusal, serveEcho, server, share, suite, unique, visit } from './support.mjs'

const withToken = (token) => ({ headers: { 'E2B-Traffic-Access-Token': token } })

async function echoed(...request) {
  const reply = await visit(...request)
  assert.equal(reply.status, 200, reply.body)
  return JSON.parse(reply.body)
}

function assertBadGateway(reply) {
  assert.equal(reply.status, 502)
  assert.match(reply.headers['content-type'], /^application\/json/)
  assert.equal(JSON.parse(reply.body).code, 502)
}

suite('a port', () => {
  let sandbox
  share((created) => serveEcho((sandbox = created), 8000))

  test('is public, under a name of its own', async () => {
    const host = new RegExp(`^8000-${sandbox.sandboxId}[.][0-9a-f]{32}[.]localhost:${server.port}$`)
    assert.match(sandbox.getHost(8000), host)
    assert.equal((await Sandbox.connect(sandbox.sandboxId)).getHost(8000), sandbox.getHost(8000))
    const request = { method: 'POST', path: '/a%20b?c=d+e', body: 'é' }
    const seen = await echoed(sandbox, 8000, { ...request, headers: { Authorization: 'Bearer theirs' } })
    assert.deepEqual(pick(seen, 'method', 'path', 'body'), request)
    assert.deepEqual(pick(seen.headers, 'host', 'authorization'), {
      host: sandbox.getHost(8000),
      authorization: 'Bearer theirs',
    })
  })

  test('has every path, even those that the API has too', async () => {
    for (const path of ['/health', '/files', '/v2/sandboxes', '/v1/sandboxes']) {
      assert.equal((await echoed(sandbox, 8000, { path })).path, path)
    }
  })

  test('is also found by the routing headers, with its token', async () => {
    const headers = { Host: server.host, 'E2b-Sandbox-Id': sandbox.sandboxId, 'E2b-Sandbox-Port': '8000' }
    assert.equal((await visit(sandbox, 8000, { headers })).status, 403)
    headers['E2B-Traffic-Access-Token'] = sandbox.trafficAccessToken
    assert.equal((await echoed(sandbox, 8000, { path: '/routed', headers })).path, '/routed')
  })

  test('that is closed is a bad gateway', async () => {
    assertBadGateway(await visit(sandbox, 8001))
  })

  test('of the interpreter is never public', async () => {
    await serveEcho(sandbox, 49999)
    assert.ok([401, 403].includes((await visit(sandbox, 49999)).status))
    const seen = await echoed(sandbox, 49999, { headers: { 'X-Access-Token': sandbox.envdAccessToken } })
    assert.equal(seen.method, 'GET')
  })

  test("that is private needs its sandbox's token, which the guest does not see", async (t) => {
    const network = { allowPublicTraffic: false }
    const [own, other] = await Promise.all([create(t, { network }), create(t, { network })])
    await serveEcho(own, 8000)
    assert.equal((await own.getInfo()).network.allowPublicTraffic, false)
    for (const request of [{}, withToken('wrong'), withToken(other.trafficAccessToken)]) {
      assert.equal((await visit(own, 8000, request)).status, 403)
    }
    const seen = await echoed(own, 8000, withToken(own.trafficAccessToken))
    assert.ok(!JSON.stringify(seen).includes(own.trafficAccessToken))

    await own.updateNetwork({})
    assert.equal((await visit(own, 8000)).status, 403)
    await echoed(own, 8000, withToken((await Sandbox.connect(own.sandboxId)).trafficAccessToken))
    await own.kill()
    assertBadGateway(await visit(own, 8000, withToken(own.trafficAccessToken)))
  })

  test('can see another Host, and speak TLS', async (t) => {
    const network = { maskRequestHost: 'inside.test:${PORT}', httpsPorts: [8443] }
    const own = await create(t, { network })
    assert.deepEqual(pick((await own.getInfo()).network, ...Object.keys(network)), network)
    await own.commands.run('openssl req -x509 -newkey ed25519 -nodes -subj /CN=inside -keyout - >both.pem')
    await Promise.all([serveEcho(own, 8000), serveEcho(own, 8443, 'both.pem')])
    assert.equal((await echoed(own, 8000)).headers.host, 'inside.test:8000')
    assert.equal((await echoed(own, 8443)).headers.host, 'inside.test:8443')
  })
})

suite('egress options', () => {
  const [one, two] = [unique('one'), unique('two')]
  before(() => Promise.all([one, two].map((name) => Secret.create(name, 'a secret value'))))
  after(() => Promise.all([one, two].map((name) => Secret.destroy(name))))

  const rule = (headers, host = 'api.example.test') => ({ rules: { [host]: [{ transform: { headers } }] } })

  test('are given back, and replaced as a whole', async (t) => {
    const lists = { allowOut: ['*.example.test', 'other.test'], denyOut: [ALL_TRAFFIC] }
    const sandbox = await create(t, { network: lists })
    const current = async () => {
      const { allowOut = [], denyOut = [] } = (await sandbox.getInfo()).network ?? {}
      return { allowOut, denyOut }
    }
    assert.deepEqual(await current(), lists)
    await sandbox.updateNetwork({ denyOut: ['192.0.2.0/24'] })
    assert.deepEqual(await current(), { allowOut: [], denyOut: ['192.0.2.0/24'] })
    await assert.rejects(sandbox.updateNetwork({ denyOut: ['192.0.2.0/99'] }), refusal(400))
    await assert.rejects(sandbox.updateNetwork({ allowOut: ['192.0.2.1'] }), refusal(403, /reserved/))
    assert.deepEqual(await current(), { allowOut: [], denyOut: ['192.0.2.0/24'] })
    await Sandbox.updateNetwork(sandbox.sandboxId, { allowInternetAccess: false })
    assert.equal((await sandbox.getInfo()).allowInternetAccess, false)
  })

  test('add headers whose values neither getInfo nor the guest has', async (t) => {
    const headers = { 'X-Literal': 'a literal value', Authorization: `Bearer ${Secret.fill(one)}` }
    const network = { ...rule(headers), allowOut: ({ rules }) => [...rules.keys()] }
    const sandbox = await create(t, { allowInternetAccess: false, network })
    const info = await sandbox.getInfo()
    assert.equal(info.allowInternetAccess, false)
    assert.deepEqual(info.network.allowOut, ['api.example.test'])
    assert.deepEqual(Object.keys(info.network.rules), ['api.example.test'])
    assert.doesNotMatch(JSON.stringify([info, await sandbox.commands.run('env')]), /a (literal|secret) value/)
    await sandbox.updateNetwork({})
    assert.deepEqual((await sandbox.getInfo()).network?.rules ?? {}, {})
  })

  for (const [what, network, naming] of [
    ['a proxy', { egressProxy: { address: server.host } }, /egressProxy/],
    ['an identity token', rule({ Authorization: '${e2b.identity.tokens.cloud}' }), /identity/i],
    [
      'a rule for a wildcard',
      rule({ 'X-Key': 'a literal value' }, '*.example.test'),
      /wildcard|\*\.example/i,
    ],
    ['two secrets in a header', rule({ 'X-Key': Secret.fill(one) + Secret.fill(two) }), /secret/i],
    ['a destination that is none', { allowOut: ['not a host'] }, /not a host/],
  ]) {
    test(`cannot hold ${what}`, () => assert.rejects(Sandbox.create({ network }), refusal(400, naming)))
  }
})

suite('a secret', () => {
  async function made(t, options) {
    const secret = await Secret.create(unique('secret'), 'the first value', options)
    t.after(() => Secret.destroy(secret.secretId))
    return secret
  }

  test('is found by its name or its id', async (t) => {
    const secret = await made(t, { metadata: { team: 'a' } })
    assert.deepEqual(pick(secret, 'version', 'metadata'), { version: 1, metadata: { team: 'a' } })
    assert.ok(secret.createdAt <= secret.updatedAt && secret.updatedAt <= new Date())
    assert.deepEqual(await Secret.getInfo(secret.name), secret)
    assert.deepEqual(await Secret.getInfo(secret.secretId), secret)
    await assert.rejects(Secret.create(secret.name, 'another value'), refusal(409))
  })

  test('has versions, and keeps its metadata unless that is replaced', async (t) => {
    const secret = await made(t, { metadata: { team: 'a' } })
    const second = await Secret.update(secret.name, 'the second value')
    assert.deepEqual(second, { ...secret, version: 2, updatedAt: second.updatedAt })
    assert.ok(second.updatedAt > secret.updatedAt)
    const third = await Secret.update(secret.secretId, 'the third value', { metadata: { other: 'b' } })
    assert.deepEqual(pick(third, 'version', 'metadata'), { version: 3, metadata: { other: 'b' } })
  })

  test('is listed once, in pages', async (t) => {
    const secrets = [await made(t), await made(t), await made(t)]
    const found = await pages(Secret.list({ limit: 2 }))
    assert.ok(found.every((page) => page.length <= 2))
    for (const secret of secrets)
      assert.deepEqual(
        found.flat().filter(({ name }) => name === secret.name),
        [secret],
      )
  })

  test('is gone once destroyed', async (t) => {
    const { name } = await made(t)
    assert.equal(await Secret.exists(name), true)
    assert.equal(await Secret.destroy(name), true)
    assert.equal(await Secret.destroy(name), false)
    assert.equal(await Secret.exists(name), false)
    await assert.rejects(Secret.update(name, 'another value'), SecretNotFoundError)
  })

  test('is 8 to 8192 printable ASCII characters, which no refusal repeats', async (t) => {
    const { name } = await made(t)
    for (const value of ['q'.repeat(8), '~'.repeat(8192)]) await Secret.update(name, value)
    for (const value of ['q'.repeat(7), 'q'.repeat(8193), 'qqqqqqq\nline', 'qqqqqqq é']) {
      await assert.rejects(Secret.update(name, value), (error) => {
        assert.doesNotMatch(error.message, /qqqqqqq/)
        return error instanceof SecretError && refusal(400)(error)
      })
    }
    assert.equal((await Secret.getInfo(name)).version, 3)
  })
})
