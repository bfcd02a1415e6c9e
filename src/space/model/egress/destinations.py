"""One entry of an allow or deny list."""

import re
from contextlib import suppress
from functools import cached_property
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from space.model.egress.addresses import Address, Network, unmapped
from space.model.egress.names import normal_name

WEB_PORTS = (80, 443)

Port = Annotated[int, Field(ge=1, le=65_535)]


class StrictModel(BaseModel):
    """A misspelt field of a policy would leave something open or shut unnoticed."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)


def _unless_empty(default: Any) -> Any:
    return Field(default, exclude_if=lambda value: not value)


def host_name(text: str) -> str:
    """Validates and normalizes a host name that a person typed."""
    if url := re.fullmatch(
        r"(?:[A-Za-z][\w+.-]*://(?:[^/]*@)?([^/?#@]*).*|([^/?#@]+)/.*)", text.strip(), re.DOTALL
    ):
        raise ValueError(f"give a host, not a URL: write {(url[1] or url[2] or 'example.com')[:300]!r}")
    if "*" in text:
        raise ValueError("a wildcard is written *.example.com, as a wildcard_domain")
    if ":" in text:
        raise ValueError("a port goes in its own field, not in the host's name")
    return normal_name(text.strip())


class Destination(StrictModel):
    """Also written as text: `example.com`, `*.example.com`, `192.0.2.1` or `10.0.0.0/8`, and then `:PORT`."""

    ip: str | None = _unless_empty(None)
    cidr: str | None = _unless_empty(None)
    domain: str | None = _unless_empty(None)
    wildcard_domain: str | None = _unless_empty(None)
    ports: Annotated[list[Port], Field(max_length=64)] = _unless_empty([])

    @cached_property
    def network(self) -> Network | None:
        return ip_network(text) if (text := self.ip or self.cidr) else None

    def has_name(self, name: str) -> bool:
        """A wildcard stands for one or more labels, so not for the name beneath it."""
        return name == self.domain or bool(self.wildcard_domain and name.endswith(self.wildcard_domain[1:]))

    def has_address(self, address: Address) -> bool:
        return self.network is not None and unmapped(address) in self.network

    def allows_port(self, port: int) -> bool:
        """With no ports, an address stands for all of them, and a name for the web's."""
        return port in (self.ports or WEB_PORTS) or (not self.ports and self.network is not None)

    def covers(self, other: "Destination") -> bool:
        """Whether this entry of an allow list allows all that `other` would."""
        if other.network:
            same = self.has_address(other.network[0]) and self.has_address(other.network[-1])
            return same and (not self.ports or (bool(other.ports) and set(other.ports) <= set(self.ports)))
        name = other.domain or other.wildcard_domain or ""
        return self.has_name(name) and all(map(self.allows_port, other.ports or WEB_PORTS))

    def __str__(self) -> str:
        host = self.ip or self.cidr or self.domain or self.wildcard_domain or ""
        host = f"[{host}]" if ":" in host and self.ports else host
        return f"{host}:{','.join(map(str, self.ports))}" if self.ports else host

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        host, ports = value.strip(), []
        if match := re.fullmatch(r"(?:\[(.*)\]|([^:]*)):([0-9]{1,5}(?:,[0-9]{1,5})*)", host):
            host, ports = match[1] or match[2] or "", [int(port) for port in match[3].split(",")]
        if re.fullmatch(r"[0-9.]+(/[0-9]*)?|[0-9a-fA-F.]*:[0-9a-fA-F.:]*(/[0-9]+)?", host):
            return {"cidr" if "/" in host else "ip": host, "ports": ports}
        return {"wildcard_domain" if host.startswith("*") else "domain": host, "ports": ports}

    @model_validator(mode="after")
    def _check_exactly_one(self) -> Self:
        if sum(text is not None for text in (self.ip, self.cidr, self.domain, self.wildcard_domain)) != 1:
            raise ValueError("give exactly one of ip, cidr, domain and wildcard_domain")
        return self

    @field_validator("ip")
    @classmethod
    def _ip(cls, text: str | None) -> str | None:
        with suppress(ValueError):
            if text is None or "%" not in text:
                return text if text is None else str(unmapped(ip_address(text.strip())))
        raise ValueError("is not an IP address")

    @field_validator("cidr")
    @classmethod
    def _cidr(cls, text: str | None) -> str | None:
        if text is None:
            return None
        try:
            network = ip_network(text.strip().replace("%", " "), strict=False)
        except ValueError:
            raise ValueError("is not a range, such as 203.0.113.0/24") from None
        if isinstance(network, IPv6Network) and (mapped := network.network_address.ipv4_mapped):
            network = IPv4Network((mapped, network.prefixlen - 96))
        return str(network)

    @field_validator("domain")
    @classmethod
    def _domain(cls, text: str | None) -> str | None:
        return text if text is None else host_name(text)

    @field_validator("wildcard_domain")
    @classmethod
    def _wildcard(cls, text: str | None) -> str | None:
        if text is None:
            return None
        if not text.strip().startswith("*."):
            raise ValueError("write it as *.example.com; for the whole internet, set default_action to allow")
        return f"*.{host_name(text.strip()[2:])}"
