"""HTTP requests to addresses that a user chose. Each goes to the very address that the policy allowed.

A proxy is given the name instead, which it resolves itself. The origin must then prove that name by TLS.
"""

import asyncio
import errno
import socket
import ssl
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from ipaddress import IPv4Address
from pathlib import Path

import httpx

from space.model.egress.decision import ConnectionTarget, decide
from space.model.egress.destinations import Destination
from space.model.egress.policy import Egress, Policy, PolicyLimits
from space.model.errors import FailedPrecondition, Forbidden
from space.model.proxies import Proxies, Proxy, describe_proxy_error
from space.model.text import printable

RESOLVE_WITHIN_S = 15
RESOLVE_BESIDE_PROXY_WITHIN_S = 3
CONNECT_WITHIN_S = 15
ANSWER_WITHIN_S = 60
MIN_BYTES_PER_S = 16 * 1024
MAX_ADDRESSES = 4

_PORTS = {"https": 443, "http": 80}
# What OpenSSL's releases make of an answer in plain HTTP.
_NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE", "UNKNOWN_PROTOCOL", "PACKET_LENGTH_TOO_LONG")
_CONNECTIVITY_HINT = "check the name, and that the server has a way out or a proxy (`https_proxy`)"


@dataclass(frozen=True)
class AllowedAddresses:
    """The operator's rules for which hosts a pull may connect to."""

    policy_limits: PolicyLimits
    trusted: Sequence[str]
    """Each HOST[:PORT] is not judged, and may use plain HTTP. With no port it stands for 443 and 80."""
    aliases: Mapping[str, str]
    """For a registry's name, the HOST[:PORT] to ask in its place."""
    ca_file: Path | None
    proxies: Proxies = field(default_factory=Proxies)
    mirror: httpx.URL | None = None
    """To ask in the registry's place. The operator named it, so it is not judged."""

    def trusts(self, url: httpx.URL) -> bool:
        _, host, port = origin(url)
        spellings = (f"{host}:{port}", host if port in _PORTS.values() else None)
        return any(entry.lower() in spellings for entry in self.trusted)


class Transient(FailedPrecondition):
    """A fault that may be gone at the next attempt."""

    retry_after_s = 0
    advice = "try again later"


class SpeaksNoTls(Exception):
    """A trusted host has no TLS, so the request may be repeated in plain HTTP."""


def origin(url: httpx.URL) -> tuple[str, str, int]:
    port = _PORTS.get(url.scheme, 0) if url.port is None else url.port
    return url.scheme, url.raw_host.decode("ascii", "replace").lower(), port


def display_host(url: httpx.URL) -> str:
    """Returns the only part of a URL that a message may show, since the rest can hold a signature."""
    return printable(url.netloc.decode("ascii", "replace"), 260)


def refusal(
    policy_limits: PolicyLimits, host: str, port: int, address: IPv4Address | None, is_own: bool
) -> str | None:
    """Returns why a connection to `host` at `address` is denied, or None if it is allowed."""
    try:
        wanted = Destination.model_validate(f"{host}:{port}")
    except ValueError:
        return f"{printable(host, 260)} is not a valid host"
    target = ConnectionTarget(wanted.domain, port, address, is_this_host=is_own)
    decision = decide(Policy(egress=Egress(allow=[wanted])), policy_limits, target)
    return None if decision.is_allowed else decision.reason


class GuardedHttpClient:
    def __init__(self, allowed_addresses: AllowedAddresses) -> None:
        self._allowed = allowed_addresses
        self._tls: ssl.SSLContext | None = None
        self._transports: set[httpx.AsyncHTTPTransport] = set()
        self._answered: set[tuple[str, str, int]] = set()
        self._unresolved: set[str] = set()

    @asynccontextmanager
    async def request(
        self, url: httpx.URL, headers: Mapping[str, str], form: Mapping[str, str] | None = None
    ) -> AsyncIterator[httpx.Response]:
        """Sends a GET, or with `form` a POST, and follows no redirect. Read the response with `body`."""
        route = await self._route(url)
        self._tls = self._tls or await asyncio.to_thread(_tls_context, self._allowed.ca_file)
        proxy = None
        if isinstance(route, Proxy):
            proxy = httpx.Proxy(f"http://{route.host}:{route.port}", auth=route.login)
        # One for each request: a pool goes by address, and would reuse what was verified for another name.
        transport = httpx.AsyncHTTPTransport(verify=self._tls, trust_env=False, proxy=proxy)
        self._transports.add(transport)
        try:
            response = await self._send(transport, url, headers, form, route)
            self._answered.add(origin(url))
            yield response
        finally:
            self._transports.discard(transport)
            await transport.aclose()

    async def close(self) -> None:
        """Closes the responses that were left half read."""
        while self._transports:
            await self._transports.pop().aclose()

    async def _route(self, url: httpx.URL) -> list[IPv4Address] | Proxy:
        scheme, host, port = origin(url)
        if scheme not in _PORTS or not host or ":" in host or not 0 < port < 65_536:
            raise FailedPrecondition(
                "the registry points to a URL that is not HTTP to a name or IPv4 address"
            )
        mirror = self._allowed.mirror
        if self._allowed.trusts(url) or (mirror and origin(mirror) == origin(url)):
            found = await self._look_up(url)
            return self._proxy(url, found) or found
        if scheme != "https":
            raise _forbidden(url, f"{display_host(url)} would be asked in plain HTTP")
        policy_limits = self._allowed.policy_limits
        # A look-up carries data out too, so it is not made for a name that is denied at any address.
        has_only_names = not any(limit.network for limit in policy_limits.ceiling or ())
        if (
            has_only_names
            and not _is_address(host)
            and (reason := refusal(policy_limits, host, port, None, False))
        ):
            raise _forbidden(url, reason)
        found = await self._look_up(url)
        reasons = {
            address: refusal(policy_limits, host, port, address, _is_own(address)) for address in found
        }
        allowed = [address for address, reason in reasons.items() if reason is None]
        if found and not allowed:
            raise _forbidden(url, str(next(iter(reasons.values()))))
        if not (proxy := self._proxy(url, allowed)):
            return allowed
        # The proxy picks the address, so the name alone must be within the ceiling.
        if not _is_address(host) and (reason := refusal(policy_limits, host, port, None, False)):
            raise _forbidden(url, reason)
        return proxy

    async def _look_up(self, url: httpx.URL) -> list[IPv4Address]:
        """Returns the host's addresses, or none for a name that only the proxy can resolve."""
        host = origin(url)[1]
        if not self._proxy(url, []):
            return await _resolve(host)
        if host not in self._unresolved:
            with suppress(FailedPrecondition, TimeoutError):
                async with asyncio.timeout(RESOLVE_BESIDE_PROXY_WITHIN_S):
                    return await _resolve(host)
        self._unresolved.add(host)
        return []

    def _proxy(self, url: httpx.URL, found: list[IPv4Address]) -> Proxy | None:
        scheme, host, port = origin(url)
        address = IPv4Address(host) if _is_address(host) else next(iter(found), None)
        proxy = self._allowed.proxies.choose(host, port, address, is_plain_http=scheme == "http")
        return None if proxy and address and _is_own(address) else proxy

    async def _send(
        self,
        transport: httpx.AsyncHTTPTransport,
        url: httpx.URL,
        headers: Mapping[str, str],
        form: Mapping[str, str] | None,
        route: list[IPv4Address] | Proxy,
    ) -> httpx.Response:
        headers = {
            **headers,
            "Host": url.netloc.decode(),
            "User-Agent": "space",
            "Accept-Encoding": "identity",
        }
        extensions = {"sni_hostname": origin(url)[1], "timeout": {"connect": CONNECT_WITHIN_S}}
        causes: list[BaseException] = []
        is_proxied = isinstance(route, Proxy)
        for host in [origin(url)[1]] if isinstance(route, Proxy) else route[:MAX_ADDRESSES]:
            request_url = url.copy_with(host=str(host), userinfo=b"")
            method = "POST" if form else "GET"
            request = httpx.Request(method, request_url, headers=headers, data=form, extensions=extensions)
            try:
                async with asyncio.timeout(ANSWER_WITHIN_S):
                    response = await transport.handle_async_request(request)
                if is_proxied and response.status_code == 407:
                    raise httpx.ProxyError("407")
                return response
            except httpx.ProxyError as error:
                status = int(str(error)[:3])  # Its text starts with the status.
                kind = Transient if status >= 500 else FailedPrecondition
                raise kind(f"cannot reach {display_host(url)}: {describe_proxy_error(status)}") from None
            except (httpx.ConnectError, httpx.ConnectTimeout) as error:
                causes = list(_causes(error))
            except TimeoutError:
                raise Transient(f"{display_host(url)} did not answer within {ANSWER_WITHIN_S} s") from None
            except (httpx.TransportError, OSError):  # Its text can quote what was sent or received.
                raise Transient(f"{display_host(url)} hung up, or did not answer in HTTP") from None
        raise self._unreachable(url, causes, is_proxied)

    def _unreachable(self, url: httpx.URL, causes: list[BaseException], is_proxied: bool) -> Exception:
        reason = "the connection failed"
        tls = next(
            (cause for cause in causes if type(cause) in (ssl.SSLError, ssl.SSLCertVerificationError)), None
        )
        is_plain = getattr(tls, "reason", None) in _NOT_TLS
        is_closed = any(isinstance(cause, ConnectionRefusedError) for cause in causes)
        has_no_tls = is_plain or (is_closed and not url.port and not is_proxied)
        if url.scheme == "https" and self._allowed.trusts(url) and has_no_tls:
            if origin(url) in self._answered:
                return FailedPrecondition(f"cannot reach {display_host(url)}: it no longer answers in TLS")
            return SpeaksNoTls()
        if isinstance(tls, ssl.SSLCertVerificationError):
            reason = f"its certificate is not trusted ({printable(tls.verify_message)})"
            reason += "; the operator can add its authority to `egress_ca_file`"
        elif is_plain:
            reason = "it does not speak TLS; the operator can list it in `trusted_registries`"
        elif tls:
            reason = "the TLS handshake failed"
        elif is_closed:
            reason = "the connection was refused"
        elif isinstance(causes[0], httpx.ConnectTimeout):
            reason = f"no connection within {CONNECT_WITHIN_S} s"
        message = f"cannot reach {display_host(url)}{' through the proxy' if is_proxied else ''}: {reason}"
        if tls:
            return FailedPrecondition(message)
        # A host that has never taken a connection is more likely misnamed, or behind a firewall, than busy.
        if origin(url) in self._answered or not (is_closed or isinstance(causes[0], httpx.ConnectTimeout)):
            return Transient(message)
        return FailedPrecondition(f"{message}; {'check `https_proxy`' if is_proxied else _CONNECTIVITY_HINT}")


async def body(response: httpx.Response, sender: str) -> AsyncIterator[bytes]:
    """Yields the raw body, so nothing expands. Bytes extend the time allowed, so a trickle times out."""
    chunks = response.aiter_raw()
    budget_s: float = ANSWER_WITHIN_S
    while True:
        started = time.monotonic()
        try:
            async with asyncio.timeout(budget_s):
                chunk = await anext(chunks, None)
        except TimeoutError:
            raise Transient(f"{sender} stalled, or sent under {MIN_BYTES_PER_S} bytes a second") from None
        except (httpx.TransportError, OSError):
            raise Transient(f"{sender} broke off its answer") from None
        if chunk is None:
            return
        budget_s -= time.monotonic() - started
        budget_s = min(ANSWER_WITHIN_S, budget_s + len(chunk) / MIN_BYTES_PER_S)
        yield chunk


def _forbidden(url: httpx.URL, reason: str) -> Forbidden:
    return Forbidden(f"{reason}; the operator can list {display_host(url)} in `trusted_registries`")


def _tls_context(ca_file: Path | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_default_certs()
    if ca_file:
        try:
            context.load_verify_locations(ca_file)
        except OSError:
            raise FailedPrecondition(f"cannot read certificates for registries from {ca_file}") from None
    return context


async def _resolve(host: str) -> list[IPv4Address]:
    try:
        async with asyncio.timeout(RESOLVE_WITHIN_S):
            found = await asyncio.get_running_loop().getaddrinfo(
                host, None, family=socket.AF_INET, type=socket.SOCK_STREAM
            )
    except (OSError, UnicodeError) as error:
        message = f"cannot find an IPv4 address for {printable(host, 260)}"
        if isinstance(error, socket.gaierror) and error.errno == socket.EAI_AGAIN:
            fault = Transient(message)
            fault.advice = _CONNECTIVITY_HINT
            raise fault from None
        raise FailedPrecondition(f"{message}; {_CONNECTIVITY_HINT}") from None
    return list(dict.fromkeys(IPv4Address(info[4][0]) for info in found))


def _is_address(host: str) -> bool:
    with suppress(ValueError):
        IPv4Address(host)
        return True
    return False


def _is_own(address: IPv4Address) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind((str(address), 0))
        except OSError as error:
            return error.errno != errno.EADDRNOTAVAIL  # Any other failure proves nothing.
    return True


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__
