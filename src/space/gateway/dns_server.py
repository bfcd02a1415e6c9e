"""Answers a guest's DNS queries, whichever server it meant them for."""

import asyncio
from contextlib import suppress
from ipaddress import IPv4Address

import dns.edns
import dns.exception
import dns.flags
import dns.message
import dns.rdata
import dns.rrset
from dns.opcode import Opcode
from dns.rcode import Rcode
from dns.rdataclass import RdataClass
from dns.rdatatype import RdataType

from space.gateway.byte_stream import ByteStream
from space.gateway.proxy import placeholder_for
from space.gateway.resolver import LookupFailed, NoSuchName
from space.gateway.sandbox import Denied, GatewaySandbox
from space.guest.protocol import HOST_ADDRESS
from space.model.egress.decision import ConnectionTarget, Decision, DecisionReason
from space.model.egress.names import normal_name

MAX_QUERY_BYTES = 1232

# Any other kind, AAAA among them, gets an empty answer: a guest has no IPv6.
_FORWARDED = (RdataType.MX, RdataType.SRV, RdataType.TXT)
_TTL_S = 30
_IDLE_S = 30


async def answer(sandbox: GatewaySandbox, query_bytes: bytes, *, by_datagram: bool) -> bytes | None:
    """Returns the reply to a query, or None if the bytes are not a query."""
    try:
        query = dns.message.from_wire(query_bytes)
        [question] = query.question
        reply = dns.message.make_response(query, recursion_available=True, our_payload=MAX_QUERY_BYTES)
    except (dns.exception.DNSException, ValueError):
        return None
    if query.opcode() != Opcode.QUERY or question.rdclass != RdataClass.IN:
        reply.set_rcode(Rcode.NOTIMP)
        return reply.to_wire()
    try:
        if records := await _look_up(sandbox, question.name.to_text(), question.rdtype):
            reply.answer.append(dns.rrset.from_rdata_list(question.name, _TTL_S, records))
    except Denied as denial:
        await sandbox.record("dns", denial.target, denial.decision)
        reply.set_rcode(Rcode.NXDOMAIN)
        if reply.edns >= 0:
            why = dns.edns.EDEOption(dns.edns.EDECode.BLOCKED, denial.decision.reason[:150])
            reply.use_edns(0, reply.ednsflags, MAX_QUERY_BYTES, options=[why])
    except NoSuchName:
        reply.set_rcode(Rcode.NXDOMAIN)
    except LookupFailed:
        reply.set_rcode(Rcode.SERVFAIL)
    max_size = min(max(query.payload, 512), MAX_QUERY_BYTES) if by_datagram else 65_535
    return reply.to_wire(max_size=max_size, prefer_truncation=True)


async def serve_stream(sandbox: GatewaySandbox, guest: ByteStream) -> None:
    received = b""
    with suppress(TimeoutError):
        while (size := int.from_bytes(received[:2].ljust(2, b"\0"))) <= MAX_QUERY_BYTES:
            if len(received) < 2 + size:
                async with asyncio.timeout(_IDLE_S):
                    if not (more := await guest.read()):
                        return
                received += more
                continue
            await sandbox.lookup_rate_limit.wait_token()
            async with sandbox.lookups:
                if not (reply := await answer(sandbox, received[2 : 2 + size], by_datagram=False)):
                    return
            await guest.write(len(reply).to_bytes(2) + reply)
            received = received[2 + size :]
            await asyncio.sleep(0)  # A denial never blocks, so yield to the other connections.


async def _look_up(sandbox: GatewaySandbox, text: str, kind: RdataType) -> list[dns.rdata.Rdata]:
    try:
        target = ConnectionTarget(normal_name(text), None)
    except ValueError:
        raise Denied(
            Decision(False, DecisionReason.PROTOCOL, "the query is not for a host name"),
            ConnectionTarget(None, None),
        ) from None
    assert target.name
    if not (decision := sandbox.decide(target)).is_allowed:
        raise Denied(decision, target)
    if kind != RdataType.A and kind not in _FORWARDED:
        return []
    await sandbox.record("dns", target, decision)
    if kind != RdataType.A:
        return await sandbox.shared.resolver.records(target.name, kind)

    found = await sandbox.shared.proxy.resolve(target.name, None)
    allowed = [
        each.address or placeholder_for(target.name) for each in found if sandbox.decide(each).is_allowed
    ]
    if found and not allowed:
        raise Denied(sandbox.decide(found[0]), found[0])
    # The guest's own loopback would never bring it to the gateway.
    answers = [IPv4Address(HOST_ADDRESS) if address.is_loopback else address for address in allowed]
    for address in answers:
        sandbox.record_answer(target.name, address)
    return [dns.rdata.from_text(RdataClass.IN, RdataType.A, str(address)) for address in answers]
