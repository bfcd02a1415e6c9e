"""The few calls that Space makes to Kubernetes, with its errors turned into ours."""

import json
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self, cast

import httpx2
from lightkube import ApiError, AsyncClient, ConfigError, KubeConfig
from lightkube.config import client_adapter
from lightkube.models.authentication_v1 import TokenReviewSpec
from lightkube.models.meta_v1 import ObjectMeta, Status
from lightkube.resources import core_v1
from lightkube.resources.authentication_v1 import TokenReview
from lightkube.types import PatchType

from space.control.scheduler.kubernetes.pods import OURS, Pod
from space.model.errors import (
    CapacityUnavailable,
    Conflict,
    HostError,
    NotFound,
    ServiceUnavailable,
    Unauthorized,
)
from space.model.text import printable
from space.settings import Settings

_AUDIENCE = "space"
_NODE_OF_TOKEN = "authentication.kubernetes.io/node-name"
_PAGE = 500
_ANSWER_WITHIN_S = 10


@dataclass(frozen=True)
class PodEvent:
    version: str
    """To watch on from."""
    pod: Pod | None
    """A bookmark has none."""
    exists: bool


class Kubernetes:
    def __init__(self, client: AsyncClient, http: httpx2.AsyncClient, worker_account: str | None) -> None:
        self._client = client
        self._http = http
        self._worker_account = worker_account

    @classmethod
    @asynccontextmanager
    async def open(cls, settings: Settings) -> AsyncIterator[Self]:
        """Connects to the sandboxes' namespace, or by default to this process's own."""
        try:
            client = AsyncClient(KubeConfig.from_env(), settings.kubernetes_namespace, trust_env=False)
            # For watches, since lightkube's own cannot ask for bookmarks. `client_adapter` is not in its
            # documentation, but nothing else turns a kubeconfig into TLS and renewing credentials.
            http = client_adapter.AsyncClient(client.config, client_adapter.ConnectionParams(trust_env=False))
        except ConfigError as error:
            raise HostError(f"cannot find a way to Kubernetes: {error}") from None
        try:
            yield cls(client, http, settings.kubernetes_worker_account)
        finally:
            await client.close()
            await http.aclose()

    async def create(self, manifest: dict[str, Any]) -> Pod:
        with _translated():
            metadata = manifest["metadata"] | {"ownerReferences": [await self._owner()]}
            wanted = cast(core_v1.Pod, core_v1.Pod.from_dict(manifest | {"metadata": metadata}))
            return Pod.of((await self._client.create(wanted)).to_dict())

    async def adopt(self, pod: Pod) -> None:
        with suppress(Conflict, NotFound), _translated():
            metadata = {"resourceVersion": pod.version, "ownerReferences": [await self._owner()]}
            await self._client.patch(
                core_v1.Pod, pod.name, {"metadata": metadata}, patch_type=PatchType.MERGE
            )

    async def find(self, name: str) -> Pod | None:
        with suppress(NotFound), _translated():
            return Pod.of((await self._client.get(core_v1.Pod, name)).to_dict())
        return None

    async def relabel(self, pod: Pod, labels: dict[str, str | None]) -> bool:
        """Returns False if the Pod has changed since it was read, so only one of two concurrent calls
        succeeds.
        """
        patch = {"metadata": {"resourceVersion": pod.version, "labels": labels}}
        with suppress(Conflict, NotFound), _translated():
            await self._client.patch(core_v1.Pod, pod.name, patch, patch_type=PatchType.MERGE)
            return True
        return False

    async def delete(self, name: str) -> None:
        """Deletes with no grace period, since the shim would wait all of it out."""
        with suppress(NotFound), _translated():
            await self._client.delete(core_v1.Pod, name, grace_period=0)

    async def every_pod(self) -> tuple[list[Pod], str]:
        """Returns the sandboxes' Pods, and the resource version to watch from."""
        with _translated():
            listing = self._client.list(core_v1.Pod, labels=dict(OURS), chunk_size=_PAGE)
            return [Pod.of(each.to_dict()) async for each in listing], listing.resourceVersion

    async def changes(self, version: str, for_s: int) -> AsyncIterator[PodEvent]:
        """Ends after `for_s`. Kubernetes sends a bookmark just before that."""
        query = {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "labelSelector": ",".join(f"{name}={value}" for name, value in OURS.items()),
            "resourceVersion": version,
            "timeoutSeconds": str(for_s),
        }
        path = f"api/v1/namespaces/{self._client.namespace}/pods"
        # A watch whose connection has died says nothing, just as a quiet one does.
        timeout = httpx2.Timeout(_ANSWER_WITHIN_S, read=for_s + _ANSWER_WITHIN_S)
        with _translated():
            async with self._http.stream("GET", path, params=query, timeout=timeout) as reply:
                if not reply.is_success:
                    await reply.aread()
                    raise ApiError(request=reply.request, response=reply)
                async for line in _lines(reply):
                    event = json.loads(line)
                    kind, subject = event["type"], event["object"]
                    if kind == "ERROR":
                        raise ApiError(status=cast(Status, Status.from_dict(subject)))
                    pod = None if kind == "BOOKMARK" else Pod.of(subject)
                    yield PodEvent(subject["metadata"]["resourceVersion"], pod, kind != "DELETED")

    async def node_of_token(self, token: str) -> str:
        with _translated():
            review = TokenReview(spec=TokenReviewSpec(audiences=[_AUDIENCE], token=token))
            status = (await self._client.create(review)).to_dict().get("status", {})
        user = status.get("user", {})
        is_ours = status.get("authenticated") and _AUDIENCE in status.get("audiences", ())
        if not is_ours or user.get("username") != f"system:serviceaccount:{self._worker_account}":
            raise Unauthorized("the token is not a worker's")
        if not (names := user.get("extra", {}).get(_NODE_OF_TOKEN)):
            raise Unauthorized("the token names no node; Space needs Kubernetes 1.30 or later")
        return str(names[0])

    async def add_secret(self, name: str, values: dict[str, str], *, is_trial: bool = False) -> bool:
        """Returns False if the Secret exists."""
        secret = core_v1.Secret(metadata=ObjectMeta(name=name), stringData=values)
        with suppress(Conflict), _translated():
            await self._client.create(secret, dry_run=is_trial)
            return True
        return False

    async def _owner(self) -> dict[str, Any]:
        """A drain refuses a Pod with no controller. The namespace is the one owner that cannot go first."""
        # Read each time: with the uid of an earlier one, the Pod would be collected as garbage.
        found = (await self._client.get(core_v1.Namespace, self._client.namespace)).to_dict()["metadata"]
        identity = {"apiVersion": "v1", "kind": "Namespace", "name": found["name"], "uid": found["uid"]}
        return identity | {"controller": True}


async def _lines(reply: httpx2.Response) -> AsyncIterator[bytes]:
    """`aiter_lines` would also cut at characters that JSON leaves as they are, such as U+0085."""
    rest = b""
    async for data in reply.aiter_bytes():
        *whole, rest = (rest + data).split(b"\n")
        for line in whole:
            yield line


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        code, message = error.status.code or 500, printable(error.status.message or "")
        if code == 403 and "exceeded quota" in message:
            raise CapacityUnavailable(f"the namespace is full: {message}", resource="quota") from None
        if code in (410, 429) or code >= 500:
            raise ServiceUnavailable(f"Kubernetes is unavailable: {message}") from None
        raise {404: NotFound, 409: Conflict}.get(code, HostError)(f"Kubernetes refused: {message}") from None
    except httpx2.HTTPError as error:
        raise ServiceUnavailable(f"Kubernetes is not answering ({type(error).__name__})") from None
