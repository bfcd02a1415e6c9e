"""One host that serves a registry's API: logging in to it, following its redirects, and trying again."""

import asyncio
import base64
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager

import httpx
from pydantic import BaseModel, ValidationError

from space.builds.http_client import (
    AllowedAddresses,
    GuardedHttpClient,
    SpeaksNoTls,
    Transient,
    body,
    display_host,
    origin,
)
from space.model.documents import has_too_many_values
from space.model.errors import FailedPrecondition, InvalidRequest
from space.model.images import DOCKER_HUB, DOCKER_HUB_API, IDENTITY_TOKEN_USER, ImageName
from space.model.limits import MAX_BODY_VALUES

MAX_TOKEN_BYTES = 64 * 1024
MAX_CHALLENGE_CHARS = 4096
MAX_REDIRECTS = 5
MAX_ATTEMPTS = 5
MAX_MIRROR_ATTEMPTS = 2  # Another host is next in line.
FIRST_PAUSE_S = 0.5
MAX_PAUSE_S = 30

_CHALLENGE_PART = re.compile(r'([\w-]+)(?:\s*=\s*(?:"((?:\\.|[^"\\])*)"|([^\s,]*)))?')
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504, *range(520, 530))  # The last are Cloudflare's.


class _TokenResponse(BaseModel):
    token: str | None = None
    access_token: str | None = None


class RegistryEndpoint:
    def __init__(self, name: ImageName, allowed: AllowedAddresses, login: tuple[str, str] | None) -> None:
        self._name = name
        self._http = GuardedHttpClient(allowed)
        self._is_mirror = allowed.mirror is not None
        hosts = {DOCKER_HUB: DOCKER_HUB_API, **allowed.aliases}
        try:
            self._base = allowed.mirror or httpx.URL(f"https://{hosts.get(name.registry, name.registry)}")
        except httpx.InvalidURL:
            raise InvalidRequest(f"{name.registry}, or its alias, is not a valid HOST[:PORT]") from None
        self._login = login
        self._authorization: str | None = None

    def __str__(self) -> str:
        return display_host(self._base)

    async def close(self) -> None:
        await self._http.close()

    async def document(
        self, path: str, what: str, headers: Mapping[str, str], max_bytes: int
    ) -> tuple[bytes, httpx.Headers]:
        failures = 0
        while True:
            try:
                async with self.get(path, what, headers) as response:
                    return await self._read(response, what, max_bytes), response.headers
            except Transient as fault:
                await self.back_off(fault, failures := failures + 1)

    async def back_off(self, fault: Transient, failures: int) -> None:
        """Waits before another attempt, or raises the fault if there is to be none."""
        pause_s = max(FIRST_PAUSE_S * 2 ** (failures - 1), fault.retry_after_s)
        if failures >= (MAX_MIRROR_ATTEMPTS if self._is_mirror else MAX_ATTEMPTS) or pause_s > MAX_PAUSE_S:
            raise FailedPrecondition(f"{fault.message}; {fault.advice}") from None
        await asyncio.sleep(pause_s)

    @asynccontextmanager
    async def get(self, path: str, what: str, headers: Mapping[str, str]) -> AsyncIterator[httpx.Response]:
        """Yields a successful response. Each request may log in once, which also renews an expired token."""
        async with AsyncExitStack() as stack:
            url, response = await self._request(stack, path, headers)
            # Only the registry itself may say where the login goes.
            if response.status_code == 401 and origin(url) == origin(self._base):
                await stack.aclose()
                self._authorization = await self._log_in(response)
                url, response = await self._request(stack, path, headers)
            status = response.status_code
            if status in (401, 403) and origin(url) == origin(self._base):
                raise self._denied()
            if status == 404:
                advice = "check its name and tag" if path.startswith("manifests/") else "push the image again"
                raise InvalidRequest(f"{what} does not exist; {advice}")
            if status != 200 and not (status == 206 and "Range" in headers):
                raise self._failed(url, response, what)
            yield response

    async def _read(self, response: httpx.Response, what: str, max_bytes: int) -> bytes:
        data = bytearray()
        async for chunk in body(response, str(self)):
            data += chunk
            if len(data) > max_bytes:
                raise InvalidRequest(f"the answer for {what} is larger than the limit of {max_bytes} bytes")
        if has_too_many_values(data):
            raise InvalidRequest(f"the answer for {what} holds more than {MAX_BODY_VALUES} values")
        return bytes(data)

    async def _request(
        self, stack: AsyncExitStack, path: str, headers: Mapping[str, str]
    ) -> tuple[httpx.URL, httpx.Response]:
        url = self._base.copy_with(path=f"{self._base.path.rstrip('/')}/v2/{self._name.repository}/{path}")
        return await self._follow(stack, url, headers, self._authorization)

    async def _follow(
        self,
        stack: AsyncExitStack,
        url: httpx.URL,
        headers: Mapping[str, str],
        authorization: str | None,
        form: Mapping[str, str] | None = None,
    ) -> tuple[httpx.URL, httpx.Response]:
        """Follows redirects, and returns the last URL and its response, open until `stack` closes."""
        for _ in range(MAX_REDIRECTS + 1):
            sent = {**headers, "Authorization": authorization} if authorization else headers
            try:
                response = await stack.enter_async_context(self._http.request(url, sent, form))
            except SpeaksNoTls:
                if origin(url) == origin(self._base):
                    self._base = self._base.copy_with(scheme="http")
                url = url.copy_with(scheme="http")
                response = await stack.enter_async_context(self._http.request(url, sent, form))
            if not response.has_redirect_location:
                return url, response
            await stack.aclose()
            previous, url = url, _joined(url, response.headers["Location"])
            if origin(url) != origin(previous):
                authorization = form = None
        raise FailedPrecondition(f"{self} redirects more than {MAX_REDIRECTS} times")

    @property
    def _basic(self) -> str | None:
        pair = ":".join(self._login or ()).encode(errors="replace")
        return f"Basic {base64.b64encode(pair).decode()}" if self._login else None

    async def _log_in(self, response: httpx.Response) -> str:
        challenges = _challenges(response.headers.get("WWW-Authenticate", "")[:MAX_CHALLENGE_CHARS])
        if realm := challenges.get("bearer", {}).get("realm"):
            return "Bearer " + await self._token(
                _joined(self._base, realm), challenges["bearer"].get("service")
            )
        if "basic" in challenges and self._basic:
            return self._basic
        raise self._denied()

    async def _token(self, realm: httpx.URL, service: str | None) -> str:
        # Not the challenge's scope, which could ask the realm for more than a pull.
        query = {"scope": f"repository:{self._name.repository}:pull"} | (
            {"service": service} if service else {}
        )
        what = f"the token for {self._name}"
        async with AsyncExitStack() as stack:
            if self._login and self._login[0] == IDENTITY_TOKEN_USER:
                form = {"grant_type": "refresh_token", "refresh_token": self._login[1], "client_id": "space"}
                url, response = await self._follow(stack, realm, {}, None, query | form)
            else:
                url, response = await self._follow(stack, realm.copy_merge_params(query), {}, self._basic)
            if response.status_code in (400, 401, 403, 404):
                raise self._denied()
            if response.status_code != 200:
                raise self._failed(url, response, what)
            try:
                issued = _TokenResponse.model_validate_json(await self._read(response, what, MAX_TOKEN_BYTES))
            except (ValidationError, InvalidRequest):
                issued = _TokenResponse()
        if not re.fullmatch(r"[!-~]+", token := issued.token or issued.access_token or ""):
            raise FailedPrecondition(
                f"{display_host(url)} gave no usable token of up to {MAX_TOKEN_BYTES} bytes"
            )
        return token

    @property
    def _how_to_log_in(self) -> str:
        registry = str(self) if self._is_mirror else self._name.registry
        option = f"--login USER@{registry}"
        if self._is_mirror:
            return f"log in with {option}"
        return f"log in with `docker login{'' if registry == DOCKER_HUB else f' {registry}'}` or {option}"

    def _denied(self) -> InvalidRequest:
        """Registries answer alike for a repository that is private and for one that is missing."""
        if self._login:
            problem = f"the login failed or may not pull {self._name}, or there is no such image"
            return InvalidRequest(f"{problem}; check the name, or {self._how_to_log_in} again")
        problem = f"pulling {self._name} needs a login, or there is no such image"
        return InvalidRequest(f"{problem}; check the name, or {self._how_to_log_in}")

    def _failed(self, url: httpx.URL, response: httpx.Response, what: str) -> FailedPrecondition:
        """Returns the error for a status. It omits the response's text, which may echo a credential."""
        status = response.status_code
        meaning = f"{status} {httpx.codes.get_reason_phrase(status)}".strip()
        message = f"{display_host(url)} answered {meaning} when asked for {what}"
        if status not in _TRANSIENT_STATUSES:
            return FailedPrecondition(message)
        fault = Transient(message)
        if re.fullmatch("[0-9]{1,9}", retry_after := response.headers.get("Retry-After", "")):
            fault.retry_after_s = int(retry_after)
        if status == 429 and not self._is_mirror:
            setting = "registry_mirrors" if self._name.registry == DOCKER_HUB else "registry_aliases"
            first = "try again later" if self._login else f"for a higher limit, {self._how_to_log_in}"
            fault.advice = f"{first}, or have the operator name a mirror in `{setting}`"
        return fault


def _joined(base: httpx.URL, reference: str) -> httpx.URL:
    try:
        url = base.join(reference)
        _ = url.host  # Decoding it fails on bad Punycode.
    except (httpx.InvalidURL, ValueError):
        raise FailedPrecondition(f"{display_host(base)} points to a malformed URL") from None
    return url


def _challenges(header: str) -> dict[str, dict[str, str]]:
    """Parses WWW-Authenticate into each scheme's parameters."""
    challenges: dict[str, dict[str, str]] = {}
    parameters: dict[str, str] = {}
    for part in _CHALLENGE_PART.finditer(header):
        if part[2] is None and part[3] is None:
            parameters = challenges[part[1].lower()] = {}
        else:
            parameters[part[1].lower()] = re.sub(r"\\(.)", r"\1", part[2] or part[3] or "")
    return challenges
