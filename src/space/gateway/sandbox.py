"""The gateway's view of one sandbox: its policy, its secrets and its open connections."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Literal

from space.gateway.audit import AuditQueue
from space.gateway.certificates import Certificates
from space.gateway.egress_networks import EgressNetwork
from space.gateway.proxy import ProxyClient
from space.gateway.rate_limits import TokenBucket
from space.gateway.resolver import Resolver
from space.gateway.upstream import Upstream
from space.model.egress.credentials import CredentialRule
from space.model.egress.decision import ConnectionTarget, Decision, decide
from space.model.egress.policy import CLOSED, Policy, PolicyLimits
from space.model.proxies import Proxy
from space.model.text import printable
from space.rpc.gateway import GatewayEvent, GrantedSecret, SandboxGrant

Kind = Literal["dns", "tcp", "tls", "http"]

LOOKUPS_PER_S = 500
MAX_LOOKUPS = 128

_MAX_ANSWERS = 4096


@dataclass(frozen=True)
class SharedState:
    """The state that all the sandboxes of one gateway process share."""

    policy_limits: PolicyLimits
    audit: AuditQueue
    certificates: Certificates
    resolver: Resolver
    upstream: Upstream
    proxy: ProxyClient
    take_secret_token: Callable[[GrantedSecret], Awaitable[float]]
    """Counts a use of the secret, or returns the seconds until its rate limit allows one."""
    max_connections: int


class Denied(Exception):
    """Ends a connection or a request. The guest is told why, in the protocol that it speaks."""

    def __init__(
        self, decision: Decision, target: ConnectionTarget, status: int = 403, retry_after_s: float = 0
    ) -> None:
        self.decision = decision
        self.target = target
        self.status = status
        self.retry_after_s = retry_after_s
        self.request: tuple[str, str] | tuple[None, None] = None, None
        """The method and path of a request that was refused a secret."""


@dataclass(eq=False)
class Flow:
    """An open connection, and what must stay true for it to stay open."""

    target: ConnectionTarget | None = None
    conditions: list[Callable[[], bool]] = field(default_factory=list)
    secret_ids: set[str] = field(default_factory=set)
    """The secrets that it has carried, and below, the rules that added them."""
    rules: list[CredentialRule] = field(default_factory=list)
    forwarder: Proxy | None = None
    """The proxy that reads its requests, if they do not go through a tunnel."""
    task: "asyncio.Task[None] | None" = None


class GatewaySandbox:
    def __init__(self, grant: SandboxGrant, shared: SharedState, network: EgressNetwork) -> None:
        self.id = grant.sandbox_id
        self.network = network
        self.shared = shared
        self.policy = CLOSED
        self.secrets: dict[str, GrantedSecret] = {}
        self.flows: set[Flow] = set()
        self.denials: deque[str] = deque(maxlen=20)
        self.revision = -1
        # Over UDP and TCP together.
        self.lookup_rate_limit = TokenBucket(LOOKUPS_PER_S, LOOKUPS_PER_S)
        self.lookups = asyncio.Semaphore(MAX_LOOKUPS)
        self._answers: dict[tuple[object, str], None] = {}
        self._logged_uses: set[tuple[str, str | None]] = set()
        """The secrets, each with a host, that the log in the database shows a use of."""
        self.update(grant)

    def update(self, grant: SandboxGrant) -> None:
        """Applies a grant. Cuts the connections that it forbids, or that carried a secret that it revokes."""
        if grant.revision < self.revision:
            return
        self.revision = grant.revision
        policy_limits = self.shared.policy_limits.with_profiles(grant.profiles)
        self.policy = policy_limits.effective(Policy.model_validate(grant.policy)) if grant.policy else CLOSED
        if grant.secrets != self.secrets:
            self.secrets, self._logged_uses = grant.secrets, set()
        secret_ids, rules = (
            {secret.id for secret in grant.secrets.values()},
            self.policy.network_credential_rules,
        )
        for flow in self.flows:
            is_entitled = flow.secret_ids <= secret_ids and all(rule in rules for rule in flow.rules)
            is_allowed = not flow.target or self.decide(flow.target).is_allowed
            may_stay_open = is_allowed and is_entitled and all(condition() for condition in flow.conditions)
            if flow.task and not may_stay_open:
                flow.task.cancel()

    def decide(self, target: ConnectionTarget) -> Decision:
        return decide(self.policy, self.shared.policy_limits, target)

    def record_answer(self, name: str, address: object) -> None:
        """Records a DNS answer. It is only a hint of which name to resolve when the guest dials there."""
        self._answers.pop((address, name), None)
        self._answers[address, name] = None
        if len(self._answers) > _MAX_ANSWERS:
            del self._answers[next(iter(self._answers))]

    def names_for(self, address: object) -> list[str]:
        """Returns the names that were answered with this address, the latest first."""
        return [name for given, name in reversed(self._answers) if given == address]

    async def record(
        self,
        kind: Kind,
        target: ConnectionTarget,
        decision: Decision,
        method: str | None = None,
        path: str | None = None,
        secrets: tuple[str, ...] = (),
    ) -> None:
        """The first use of a secret at a host waits for its commit, so that no crash can hide the use."""
        reason = _ascii(decision.reason)
        if not decision.is_allowed and reason not in self.denials:
            self.denials.append(reason)
        event = GatewayEvent(
            kind,
            decision.is_allowed,
            decision.code,
            reason,
            decision.rule and decision.rule[:1024],
            target.name,
            str(target.address) if target.address else None,
            target.port,
        )
        if method:
            event = replace(event, method=_ascii(method)[:32], path=path and _ascii(path), secrets=secrets)
        logged, uses = self._logged_uses, {(name, target.name) for name in secrets}
        tally = await self.shared.audit.record(self.id, event)
        if not uses <= logged:
            await self.shared.audit.wait_written(tally)
            logged.update(uses)


def _ascii(text: str) -> str:
    return printable(text).encode("ascii", "backslashreplace").decode()[:1024]
