import asyncio
from types import SimpleNamespace

from space.gateway.audit import MAX_PENDING_PER_SANDBOX, AuditQueue
from space.gateway.sandbox import GatewaySandbox
from space.model.egress.decision import ConnectionTarget, Decision, DecisionReason
from space.model.egress.policy import PolicyLimits
from space.rpc.gateway import GatewayEvent, GrantedSecret, SandboxGrant


def test_a_sandbox_that_outruns_the_audit_log_waits_and_no_other_does():
    def event(number):
        return GatewayEvent("dns", False, DecisionReason.DEFAULT, "", None, f"n{number}.test", None, None)

    async def flood():
        audit = AuditQueue()
        for number in (0, *range(MAX_PENDING_PER_SANDBOX)):
            await audit.record("loud", event(number))
        waiting = asyncio.ensure_future(audit.record("loud", event(-1)))
        await audit.record("quiet", event(0))
        await asyncio.sleep(0)
        assert not waiting.done()
        first = audit.batch()
        assert (len(first.tallies), first.tallies[0].count) == (MAX_PENDING_PER_SANDBOX + 1, 2)
        audit.acknowledge(first.number)
        await waiting
        audit.batch()
        audit.acknowledge(first.number)  # From a second api, which read the same one.
        assert [tally.event for tally in audit.batch().tallies] == [event(-1)]

    asyncio.run(flood())


def test_only_the_first_use_of_a_secret_at_a_host_waits_for_its_commit():
    async def check():
        audit, grant = AuditQueue(), SandboxGrant("sbx", 0, None, {})
        sandbox = GatewaySandbox(grant, SimpleNamespace(audit=audit, policy_limits=PolicyLimits()), None)

        async def request(host, *secrets):
            target, decision = ConnectionTarget(host, 443), Decision(True, DecisionReason.DEFAULT, "")
            task = asyncio.ensure_future(sandbox.record("http", target, decision, "GET", "/", secrets))
            await asyncio.sleep(0)
            return task

        assert (await request("a.test")).done()
        earlier = audit.batch()
        first, beside = await request("a.test", "token"), await request("a.test", "token")
        audit.acknowledge(earlier.number)
        own = audit.batch()
        await asyncio.sleep(0)
        assert (first.done(), beside.done()) == (False, False)
        audit.acknowledge(own.number)
        await asyncio.gather(first, beside)

        assert (await request("a.test", "token")).done()
        assert not (await request("b.test", "token")).done()
        assert not (await request("a.test", "token", "other")).done()
        sandbox.update(grant)
        assert (await request("a.test", "token")).done()
        sandbox.update(SandboxGrant("sbx", 1, None, {"token": GrantedSecret("sec", "another value", None)}))
        assert not (await request("a.test", "token")).done()

    asyncio.run(check())
