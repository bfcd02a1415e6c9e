"""The gateway's DNS client. It avoids the C library's, whose few threads one sandbox could block."""

from contextlib import suppress
from ipaddress import IPv4Address
from pathlib import Path
from typing import Self

import dns.asyncresolver
import dns.exception
import dns.name
import dns.nameserver
import dns.rdata
import dns.resolver
from dns.rdatatype import RdataType

_TIMEOUT_S = 8
_MAX_RECORDS = 32


class NoSuchName(Exception):
    pass


class LookupFailed(Exception):
    pass


class Resolver:
    def __init__(self, upstream: dns.asyncresolver.Resolver, hosts: dict[str, list[IPv4Address]]) -> None:
        upstream.cache = dns.resolver.LRUCache(4096)
        upstream.lifetime = _TIMEOUT_S
        self._upstream = upstream
        self._hosts = hosts

    @classmethod
    def of_host(cls, servers: list[str]) -> Self:
        """`servers` are `ADDRESS` or `ADDRESS:PORT`; with none, those of /etc/resolv.conf."""
        upstream = dns.asyncresolver.Resolver(configure=False)
        if servers:
            pairs = (server.partition(":") for server in servers)
            upstream.nameservers = [
                dns.nameserver.Do53Nameserver(host, int(port or 53)) for host, _, port in pairs
            ]
        else:
            with suppress(dns.resolver.NoResolverConfiguration):
                upstream.read_resolv_conf("/etc/resolv.conf")
        hosts: dict[str, list[IPv4Address]] = {}
        with suppress(OSError):
            for line in Path("/etc/hosts").read_text(errors="replace").lower().splitlines():
                with suppress(ValueError):
                    address, *names = line.partition("#")[0].split()
                    for name in names:
                        hosts[name] = [*hosts.get(name, ()), IPv4Address(address)]
        return cls(upstream, hosts)

    async def addresses(self, name: str) -> list[IPv4Address]:
        return self._hosts.get(name) or [
            IPv4Address(str(record)) for record in await self.records(name, RdataType.A)
        ]

    async def records(self, name: str, kind: RdataType) -> list[dns.rdata.Rdata]:
        """Builds a new query, so that only the name and the type come from the guest."""
        try:
            answer = await self._upstream.resolve(
                dns.name.from_text(name), kind, raise_on_no_answer=False, search=False
            )
        except dns.resolver.NXDOMAIN:
            raise NoSuchName(f"there is no such name as {name}") from None
        except (dns.exception.DNSException, OSError):
            raise LookupFailed(f"the host's resolver did not answer for {name}") from None
        return list(answer.rrset or ())[:_MAX_RECORDS]
