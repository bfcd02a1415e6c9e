"""Sandboxes' Pods: what we ask for, and what we read from them."""

import copy
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Self

from space.model.digests import digest_of, hex_of
from space.model.shape import Shape
from space.rpc.worker.messages import PodRef
from space.settings import Settings

OURS = {"app.kubernetes.io/component": "sandbox", "app.kubernetes.io/managed-by": "space"}
SANDBOX_LABEL = "space-sandbox/id"
POOL_LABEL = "space-sandbox/pool"
WARM_LABEL = "space-sandbox/warmed-by"
"""The incarnation of the worker that has a machine waiting in it."""

_EXCLUDED = "space-sandbox/not-on"
_SHIM_MIB = 16
# The runtime's own threads, as on a single host.
_EXTRA_CPUS = 0.5
_TYPICAL_EXTRA_CPUS = 0.1
_SUSPEND_WITHIN_S = 300
_NOBODY = 65_532


@dataclass(frozen=True)
class Pod:
    name: str
    version: str
    labels: dict[str, str]
    node: str | None
    pod_ref: PodRef | None
    """While its shim runs."""
    is_leaving: bool
    has_ended: bool
    problem: str | None
    """Why it does not run yet, or any more."""
    excluded: frozenset[str]
    """The nodes that it may not go to."""
    has_owner: bool

    @classmethod
    def of(cls, document: dict[str, Any]) -> Self:
        metadata, status = document["metadata"], document.get("status", {})
        container: dict[str, Any] = next(iter(status.get("containerStatuses", ())), {})
        state, conditions = container.get("state", {}), status.get("conditions", ())
        is_running = "running" in state and "containerID" in container
        is_disrupted = any(
            (each["type"], each["status"]) == ("DisruptionTarget", "True") for each in conditions
        )
        unscheduled = [
            each for each in conditions if (each["type"], each["status"]) == ("PodScheduled", "False")
        ]
        messages = (each.get("message") for each in (status, state.get("waiting", {}), *unscheduled))
        return cls(
            metadata["name"],
            metadata["resourceVersion"],
            metadata.get("labels", {}),
            document["spec"].get("nodeName"),
            PodRef(metadata["uid"], container["containerID"].rpartition("/")[2]) if is_running else None,
            is_leaving="deletionTimestamp" in metadata or is_disrupted,
            has_ended=status.get("phase") in ("Failed", "Succeeded"),
            problem=next(filter(None, messages), None),
            excluded=frozenset(metadata.get("annotations", {}).get(_EXCLUDED, "").split()),
            has_owner=bool(metadata.get("ownerReferences")),
        )

    @property
    def sandbox_id(self) -> str | None:
        return self.labels.get(SANDBOX_LABEL)

    @property
    def pool(self) -> str | None:
        return self.labels.get(POOL_LABEL)


def pool_key(template: str, runtime: str, shape: Shape) -> str:
    return hex_of(digest_of([template, runtime, repr(shape)]))[:32]


def manifest(
    settings: Settings,
    labels: dict[str, str],
    vcpu: int,
    memory_mib: int,
    *,
    overrun_mib: int = 0,
    required_node: str | None = None,
    excluded_nodes: Collection[str] = (),
    preferred_nodes: Sequence[str] = (),
) -> dict[str, Any]:
    """`memory_mib` includes the runtime's own. It passes the Pod Security Standard `restricted`."""
    memory = f"{memory_mib + _SHIM_MIB}Mi"
    share = (vcpu + _TYPICAL_EXTRA_CPUS) * settings.kubernetes_cpu_share
    shim = {
        "name": "shim",
        "image": settings.kubernetes_image,
        "imagePullPolicy": "IfNotPresent",  # The node's worker runs the same one.
        "command": ["space-shim"],
        "resources": {
            "requests": {"memory": memory, "cpu": f"{math.ceil(round(share * 1000, 3))}m"},
            "limits": {
                "memory": f"{memory_mib + _SHIM_MIB + overrun_mib}Mi",
                "cpu": f"{round((vcpu + _EXTRA_CPUS) * 1000)}m",
            },
        },
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    spec = {"terminationGracePeriodSeconds": _SUSPEND_WITHIN_S, **copy.deepcopy(settings.kubernetes_pod)}
    spec |= {
        "containers": [shim],
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _NOBODY,
            "runAsGroup": _NOBODY,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    # By exclusion, so that a node which the autoscaler has yet to make would do.
    required = (
        [_named("In", required_node)]
        if required_node
        else [_named("NotIn", name) for name in sorted(excluded_nodes)]
    )
    affinity = spec.setdefault("affinity", {}).setdefault("nodeAffinity", {})
    if required:
        selector = affinity.setdefault("requiredDuringSchedulingIgnoredDuringExecution", {})
        for term in selector.setdefault("nodeSelectorTerms", [{}]):
            term.setdefault("matchFields", []).extend(required)
    affinity.setdefault("preferredDuringSchedulingIgnoredDuringExecution", []).extend(
        {"weight": 100, "preference": {"matchFields": [_named("In", name)]}} for name in preferred_nodes
    )
    # Its eviction suspends the sandbox, so the autoscaler may empty a node.
    annotations = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "true"}
    if excluded_nodes and not required_node:
        annotations[_EXCLUDED] = " ".join(sorted(excluded_nodes))
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"generateName": "sandbox-", "labels": OURS | labels, "annotations": annotations},
        "spec": spec,
    }


def _named(operator: str, node: str) -> dict[str, Any]:
    return {"key": "metadata.name", "operator": operator, "values": [node]}
