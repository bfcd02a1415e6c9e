"""The rules for one HTTP request and its response, the same in every version of the protocol."""

import math
from dataclasses import dataclass, replace

from space.gateway import masking
from space.gateway.masking import Mask
from space.gateway.sandbox import Denied, Flow, GatewaySandbox
from space.guest.protocol import HOST_ADDRESS
from space.model.egress.credentials import Binding, QueryBinding, is_bound_to, may_go_in, with_query
from space.model.egress.decision import ConnectionTarget, Decision, DecisionReason
from space.model.egress.names import split_authority
from space.model.proxies import Proxy

Headers = list[tuple[bytes, bytes]]

MAX_HEAD_BYTES = 64 * 1024

# With these, some servers would take the request for another site's, path's or method's.
_REROUTING = frozenset(
    (
        b"x-forwarded-host",
        b"x-host",
        b"x-original-host",
        b"x-forwarded-server",
        b"x-http-host-override",
        b"forwarded",
    )
)
_OVERRIDING = frozenset(
    (b"x-http-method-override", b"x-http-method", b"x-method-override", b"x-original-url", b"x-rewrite-url")
)
# With these, a response could be encoded in a way that hides an echoed secret.
_ENCODING = frozenset(
    (b"accept-encoding", b"accept-charset", b"grpc-accept-encoding", b"sec-websocket-extensions")
)


@dataclass(frozen=True)
class Approved:
    request_target: bytes
    headers: Headers
    mask: Mask | None


class RequestFilter:
    """Checks and rewrites the requests of one connection, which is pinned to one host."""

    def __init__(
        self, sandbox: GatewaySandbox, flow: Flow, dialled: ConnectionTarget, *, is_verified: bool
    ) -> None:
        """`is_verified`: the origin has proved, by TLS, that it is the host."""
        self.name: str | None = None
        self.host = ""
        self._sandbox = sandbox
        self._flow = flow
        self._dialled = dialled
        self._is_verified = is_verified
        self._masked: set[bytes] = set()
        self._checked_bindings: set[Binding | QueryBinding] = set()

    @property
    def target(self) -> ConnectionTarget:
        return self._flow.target or replace(self._dialled, name=self.name)

    @property
    def denials(self) -> list[str] | None:
        """The sandbox's latest denials, if the request is addressed to the gateway itself."""
        return list(self._sandbox.denials) if self.host == HOST_ADDRESS else None

    @property
    def forwarder(self) -> Proxy | None:
        return self._flow.forwarder

    def pin(self, name: str | None) -> None:
        self.name, self.host = name, name or str(self._dialled.address)

    def check(self, method: bytes, authorities: list[bytes], request_target: bytes) -> None:
        """Requires every authority to be the connection's host. Without TLS, the first one sets that host."""
        if method.upper() == b"CONNECT":
            raise self.malformed("CONNECT is refused; connect to the host directly")
        if not request_target.startswith(b"/") and request_target != b"*":
            raise self.malformed(
                "the request's target must be a path; the gateway is not a proxy to configure"
            )
        if not authorities:
            raise self.malformed("the request names no host")
        for authority in authorities:
            try:
                host, port = split_authority(authority.decode("latin-1"))
            except ValueError:
                raise self.malformed("the request's host is not a host name") from None
            if not self.host:
                self.pin(None if host.replace(".", "").isdecimal() else host)
            if host != self.host or port not in (None, self._dialled.port):
                why = f"the connection is for {self.host}:{self._dialled.port}, "
                why += f"but a request named {authority.decode()}"
                raise Denied(Decision(False, DecisionReason.PROTOCOL, why), self.target)

    async def approve(self, method: bytes, request_target: bytes, headers: Headers) -> Approved:
        """Applies the policy and adds secrets. Call it after `check`, once the origin is connected."""
        sandbox, target = self._sandbox, self.target
        if not (decision := sandbox.decide(target)).is_allowed:
            raise Denied(decision, target)
        verb, path = method.decode("latin-1"), request_target.decode("latin-1")
        bindings = self._bindings(verb, path)
        # Some servers would take a parameter after `#` for part of the path.
        if any(isinstance(binding, QueryBinding) for binding in bindings) and ("#" in path or path == "*"):
            raise self.malformed("a request that carries a secret in its query needs a path, without #")
        names = tuple(dict.fromkeys(binding.credential_reference_id for binding in bindings))
        try:
            values = {name: await self._use_secret(name, bindings) for name in names}
        except Denied as denial:
            denial.request = verb, path.partition("?")[0]
            raise
        injected, parameters = {}, {}
        for binding in bindings:
            value = values[binding.credential_reference_id]
            if isinstance(binding, QueryBinding):
                parameters[binding.parameter_name] = value
            else:
                injected[binding.header_name.encode()] = binding.render(value).encode()
            self._masked |= {spelling.encode() for spelling in binding.spellings(value)}  # It may be new.
        # A query may hold the guest's own secrets, and paths would make every request a new row.
        await sandbox.record("http", target, decision, verb, path.partition("?")[0] if names else None, names)

        dropped = _REROUTING
        if self._masked:
            dropped = dropped | _ENCODING | _OVERRIDING | injected.keys()
            injected[b"accept-encoding"] = b"identity"
        # Some servers read an underscore as a hyphen.
        kept = [
            pair
            for pair in headers
            if pair[0].lower().replace(b"_", b"-") not in dropped and pair[0].lower() not in dropped
        ]
        if parameters:
            request_target = with_query(path, parameters).encode("latin-1")
        mask = Mask(self._masked) if self._masked else None
        return Approved(request_target, [*kept, *injected.items()], mask)

    async def record(self, denial: Denied) -> None:
        await self._sandbox.record("http", denial.target, denial.decision, *denial.request)

    def malformed(self, why: str) -> Denied:
        return Denied(Decision(False, DecisionReason.PROTOCOL, why), self.target, 400)

    def bad_origin(self, why: str) -> Denied:
        return Denied(Decision(False, DecisionReason.ORIGIN, f"{self.target} {why}"), self.target, 502)

    def mask_headers(self, headers: Headers, mask: Mask) -> tuple[Headers, bool]:
        """Returns a response's masked headers, and whether to inflate its body, as they then assume."""
        try:
            if any(name.lower() == b"grpc-encoding" and value != b"identity" for name, value in headers):
                raise masking.Unmaskable
            masking.require_ascii_charset(
                [value for name, value in headers if name.lower() == b"content-type"]
            )
            inflate = masking.is_compressed(
                [value for name, value in headers if name.lower() == b"content-encoding"]
            )
        except masking.Unmaskable:
            raise self.bad_origin("answered in an encoding in which secrets cannot be masked") from None
        dropped = (b"content-encoding", b"content-length") if inflate else ()
        return [
            (mask.apply(name), mask.apply(value)) for name, value in headers if name.lower() not in dropped
        ], inflate

    def _bindings(self, method: str, request_target: str) -> list[Binding | QueryBinding]:
        """The first rule wins for each place. All the host's secrets are masked, applied or not."""
        bindings: dict[str, Binding | QueryBinding] = {}
        for rule in self._sandbox.policy.network_credential_rules:
            if rule.destination.exact_host == self.host:
                applies = (
                    self._is_verified
                    and rule.is_for(self.host, self._dialled.port or 0)
                    and rule.applies_to(method, request_target)
                )
                if applies and rule not in self._flow.rules:
                    self._flow.rules.append(rule)
                for binding in rule.bindings:
                    self._mask(binding, rule.destination.port)
                    if applies:
                        bindings.setdefault(binding.place, binding)
        return list(bindings.values())

    def _is_bound(self, name: str, port: int) -> bool:
        secret = self._sandbox.secrets.get(name)
        return bool(secret and is_bound_to(secret.hosts, self.host or "", port))

    def _mask(self, binding: Binding | QueryBinding, port: int) -> None:
        # Any other host could test its guesses at the secret by what gets masked.
        if self._is_bound(name := binding.credential_reference_id, port):
            secret = self._sandbox.secrets[name]
            self._masked |= {spelling.encode() for spelling in binding.spellings(secret.value)}

    def _check_place(self, binding: Binding | QueryBinding) -> None:
        """Whoever wrote the policy could pick a header or a parameter that the host stores or shows."""
        name = binding.credential_reference_id

        def is_allowed() -> bool:
            if not (secret := self._sandbox.secrets.get(name)):
                return True
            if isinstance(binding, QueryBinding):
                return binding.parameter_name in secret.query_parameters
            return may_go_in(secret.headers, binding.header_name)

        if not is_allowed():
            why = f"the secret {name} may not go in {binding.place}; store it with {binding.option}"
            raise Denied(Decision(False, DecisionReason.SECRET, why), self.target)
        if binding not in self._checked_bindings:
            self._checked_bindings.add(binding)
            self._flow.conditions.append(is_allowed)

    async def _use_secret(self, name: str, bindings: list[Binding | QueryBinding]) -> str:
        if not (secret := self._sandbox.secrets.get(name)):
            why = f"the secret {name} does not exist or has been revoked"
            raise Denied(Decision(False, DecisionReason.SECRET, why), self.target)
        if not self._is_bound(name, port := self._dialled.port or 0):
            why = f"the secret {name} is not bound to {self.host}:{port}; `space secret ls` shows its hosts"
            raise Denied(Decision(False, DecisionReason.SECRET, why), self.target)
        for binding in bindings:
            if binding.credential_reference_id == name:
                self._check_place(binding)
        if secret.id not in self._flow.secret_ids:
            self._flow.conditions.append(lambda: self._is_bound(name, port))
        self._flow.secret_ids.add(secret.id)
        if secret.rate_limit_per_minute and (wait_s := await self._sandbox.shared.take_secret_token(secret)):
            why = f"the secret {name} may be used {secret.rate_limit_per_minute} times a minute"
            raise Denied(Decision(False, DecisionReason.LIMIT, why), self.target, 429, wait_s)
        return secret.value


def error_response(denial: Denied) -> tuple[Headers, bytes]:
    """Returns the headers and body that tell a guest why it was refused."""
    body = f"Space's egress gateway refused this request: {denial.decision.reason}.\n".encode()
    headers = [
        (b"content-type", b"text/plain; charset=utf-8"),
        (b"content-length", b"%d" % len(body)),
        (b"x-content-type-options", b"nosniff"),
        (b"x-space-egress", denial.decision.code.encode()),
    ]
    if denial.retry_after_s:
        headers.append((b"retry-after", b"%d" % math.ceil(denial.retry_after_s)))
    return headers, body
