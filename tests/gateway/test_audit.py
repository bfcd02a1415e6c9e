import asyncio

from space.gateway.audit import MAX_PENDING_PER_SANDBOX, AuditQueue
from space.model.egress.decision import DecisionReason
from space.rpc.gateway import GatewayEvent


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
