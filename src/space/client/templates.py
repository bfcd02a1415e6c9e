"""The SDK's templates."""

import base64
import builtins
import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack

from space.client import build_log
from space.client.blocking import Blocking, blocking
from space.client.files import AnyPath, Progress, counted, parts_of
from space.client.http import Http, once, segment
from space.client.image_imports import DEFAULT_PARALLEL, ImageImport, ImportList, OnImport
from space.client.options import RESOURCES, Argv, Duration, duration, given, logins_of, to_argv
from space.client.sandboxes import all_pages
from space.client.urls import quoted
from space.installation import decode_text
from space.model.errors import InvalidRequest, NotFound, OperationFailed, SpaceError
from space.model.images import ImageName
from space.model.limits import MAX_BUILD_SECRET_BYTES, MIB
from space.model.template import NO_CONTEXT, Reference, names_image, tagged
from space.model.text import printable


class TemplateOptions(TypedDict, total=False):
    start_command: Argv | None
    """Already running in every new sandbox. By default the ENTRYPOINT and CMD; empty for none."""
    ready_command: Argv | None
    """Repeated until it succeeds, before the base snapshot is taken."""
    ready_port: int | None
    ready_timeout: Duration | None
    vcpu: int | None
    memory_mib: int | None
    disk_mib: int | None
    """These three are the defaults for its sandboxes."""
    default_network_policy: Mapping[str, Any] | None
    network_policy: Mapping[str, Any] | None
    """For RUN. By default, the package mirrors."""
    logins: Mapping[str, tuple[str, str]] | None
    """A user and a password for each registry."""
    runtime: str | None
    no_cache: bool | None
    replace: bool | None
    """If False, a name that is taken raises `Conflict`."""
    timeout: Duration | None
    on_log: build_log.OnLog | None
    on_progress: Progress | None
    """For what is uploaded."""


@dataclass(frozen=True)
class TemplateInfo:
    name: str
    tags: list[str]
    digest: str | None
    """None for a stock template that has not been used yet."""
    size_mib: int | None
    description: str | None
    created_at: datetime | None
    last_used_at: datetime | None = None
    """When it last had a sandbox, or got this name. None for the server's own templates."""
    user: str | None = None
    cwd: str | None = None
    start_command: list[str] | None = None
    architecture: str | None = None
    entrypoint: list[str] = field(default_factory=list)
    cmd: list[str] = field(default_factory=list)
    env: dict[str, str] | None = field(default=None, repr=False)
    """None for a `read-only` key."""


class AsyncTemplates:
    def __init__(self, http: Http) -> None:
        self._http = http

    async def build(
        self,
        name: str,
        context: AnyPath = ".",
        *,
        dockerfile: AnyPath | None = None,
        args: Mapping[str, str] | None = None,
        target: str | None = None,
        platform: str | None = None,
        secrets: Mapping[str, str | bytes] | None = None,
        **options: Unpack[TemplateOptions],
    ) -> str:
        """Builds a Dockerfile, by default the one in `context`. `secrets` are for `RUN --mount`."""
        from space.client.build_context import pack_context

        body, directory = _body(name, options), Path(context)
        path, text = read_dockerfile(directory, dockerfile)
        body |= {"dockerfile": text, "build_args": dict(args or {}), "target": target, "platform": platform}
        body["build_secrets"] = [_secret(*item) for item in (secrets or {}).items()]
        if not re.search(r"(?im)^\s*(copy|add)\b|--mount", text.replace("\r", "\n")):
            try:
                return await self._run(body, options)
            except OperationFailed as error:
                if not error.message.endswith(NO_CONTEXT):  # An ONBUILD of its base copies from there.
                    raise
        body["context"] = await self._upload(lambda: pack_context(directory, path), None, options)
        return await self._run(body, options)

    async def pull(self, name: str, image: str, **options: Unpack[TemplateOptions]) -> str:
        """Makes a template from an image in a registry."""
        return await self._run(_body(name, options) | {"image": image}, options)

    async def import_images(
        self,
        images: Iterable[str],
        *,
        parallel: int = DEFAULT_PARALLEL,
        pull: Literal["missing", "always"] = "missing",
        logins: Mapping[str, tuple[str, str]] | None = None,
        on_change: OnImport | None = None,
    ) -> builtins.list[ImageImport]:
        """Imports images for `create(image=...)`, and returns a result for each distinct name, in order.

        One that fails has an `error`, and does not stop the rest. An interruption cancels those under way.
        """
        body = {"pull": pull, "logins": logins_of(logins or {})}
        return await ImportList(self._http, images, body, on_change or (lambda _: None)).run(parallel)

    async def load(self, name: str, archive: AnyPath, **options: Unpack[TemplateOptions]) -> str:
        """Makes a template from an image's archive or directory, or from a tar of a root filesystem."""
        body, path = _body(name, options), Path(archive)
        if path.is_dir():
            from space.client.archives import pack

            upload = await self._upload(lambda: pack(path), None, options)
        else:
            upload = await self._upload(lambda: parts_of(path), path.stat().st_size or None, options)
        return await self._run(body | {"archive": upload}, options)

    async def save(self, name: str, sandbox_id: str, **options: Unpack[TemplateOptions]) -> str:
        """Makes a template from a sandbox's files, without its processes, variables and volumes."""
        return await self._run(_body(name, options) | {"sandbox_id": sandbox_id}, options)

    async def list(self) -> builtins.list[TemplateInfo]:
        return [each for named in await all_pages(self._http, "/v1/templates") for each in _variants(named)]

    async def get(self, template: str) -> TemplateInfo:
        """Describes `NAME`, `NAME:TAG`, `NAME@DIGEST`, or an imported image by its full name."""
        if names_image(template):
            image = ImageName.parse(template)
            path, tag, digest = quoted(template), image.digest or image.tag, None
        else:
            reference = Reference.parse(template)
            path, tag, digest = segment(reference.name), reference.tag, reference.digest_prefix
        for each in _variants(await self._http.call("GET", f"/v1/templates/{path}")):
            if (each.digest or "").startswith(digest) if digest else tag in each.tags:
                return each
        raise NotFound(f"there is no template {template}")

    async def tag(self, template: str, name: str) -> None:
        """Gives a template one more name."""
        await self._http.call("POST", "/v1/templates:tag", {"template": template, "to": name})

    async def delete(self, template: str) -> None:
        """Removes `NAME:TAG`, `NAME@DIGEST`, or all of `NAME`. Sandboxes and snapshots keep what they use."""
        await self._http.delete(
            f"/v1/templates/{quoted(template) if names_image(template) else segment(template)}",
            # A missing tag or digest is an InvalidRequest, as a malformed one is.
            lambda error: error.message.startswith("there is no template "),
        )

    async def prune(self, *, unused_for: Duration | None = None) -> builtins.list[str]:
        """Removes the variants that have no tag, and the build cache.

        With `unused_for`, also removes and returns the imported images that have been unused that long.
        """
        query = "" if unused_for is None else f"?unused_for={quoted(duration(unused_for))}"
        return list((await self._http.call("POST", f"/v1/templates:prune{query}")).get("images", ()))

    async def _upload(
        self, parts: Callable[[], Iterable[bytes]], total: int | None, options: TemplateOptions
    ) -> str:
        url = f"{self._http.address.url}/v1/template-uploads"
        sent = await self._http.send(
            "POST", url, lambda: counted(parts(), total, options.get("on_progress")), retry=False
        )
        return str(sent["digest"])

    async def _run(self, body: dict[str, Any], options: TemplateOptions) -> str:
        """Starts a build and waits for it. If this is interrupted, the build is canceled."""
        request = self._http.call("POST", "/v1/template-builds", body, once())
        build = await self._http.transport.acquire(request, self._cancel)
        try:
            ended = await build_log.follow(
                self._http, build["id"], options.get("on_log") or build_log.to_stderr
            )
        except BaseException:
            await self._cancel(build)
            raise
        return build_log.digest_of(ended)

    async def _cancel(self, build: dict[str, Any]) -> None:
        with self._http.transport.shield(), suppress(SpaceError):
            await self._http.call("POST", f"/v1/template-builds/{build['id']}:cancel", retry=False)


class Templates(Blocking[AsyncTemplates]):
    """Templates. A method that makes one returns its digest, and logs to `on_log` or standard error."""

    build = blocking(AsyncTemplates.build)
    pull = blocking(AsyncTemplates.pull)
    import_images = blocking(AsyncTemplates.import_images)
    load = blocking(AsyncTemplates.load)
    save = blocking(AsyncTemplates.save)
    list = blocking(AsyncTemplates.list)
    get = blocking(AsyncTemplates.get)
    tag = blocking(AsyncTemplates.tag)
    delete = blocking(AsyncTemplates.delete)
    prune = blocking(AsyncTemplates.prune)


def _variants(named: dict[str, Any]) -> list[TemplateInfo]:
    name, description = named["name"], named["description"]
    same = ("user", "cwd", "start_command", "architecture", "entrypoint", "cmd", "env")
    return [
        TemplateInfo(
            name,
            each["tags"],
            each["content_hash"],
            each["size_mib"],
            description,
            datetime.fromisoformat(each["created_at"]),
            datetime.fromisoformat(used) if (used := each.get("last_used_at")) else None,
            **{key: each[key] for key in same if key in each},
        )
        for each in named["variants"]
    ] or [TemplateInfo(name, ["latest"], None, None, description, None)]


def _body(name: str, options: TemplateOptions) -> dict[str, Any]:
    body = given(options, TemplateOptions.__optional_keys__)
    made = {"template": tagged(name), "resources": {key: body.pop(key) for key in RESOURCES if key in body}}
    made |= {key: duration(body[key]) for key in ("ready_timeout", "timeout") if key in body}
    commands = {
        key: to_argv(body[key]) if body[key] else []
        for key in ("start_command", "ready_command")
        if key in body
    }
    sent = {key: value for key, value in body.items() if not key.startswith("on_")}
    return sent | made | commands | {"logins": logins_of(body.get("logins", {}))}


def _secret(name: str, value: str | bytes) -> dict[str, str]:
    data = os.fsencode(value)
    if len(data) > MAX_BUILD_SECRET_BYTES:
        raise InvalidRequest(f"the secret {printable(name)} exceeds {MAX_BUILD_SECRET_BYTES} bytes")
    return {"id": name, "data_base64": base64.b64encode(data).decode()}


def read_dockerfile(directory: Path, given: AnyPath | None) -> tuple[Path, str]:
    """Returns the Dockerfile's path and its text."""
    if not directory.is_dir():
        raise InvalidRequest(f"the context {directory} is not a directory")
    path = _find_dockerfile(directory) if given is None else Path(given)
    return path, read_text(path)


def _find_dockerfile(directory: Path) -> Path:
    for name in ("Dockerfile", "dockerfile", "Containerfile"):
        if (directory / name).is_file():
            return directory / name
    raise InvalidRequest(f"{directory} has no Dockerfile")


def read_text(path: Path) -> str:
    """Reads a Dockerfile or a Compose file."""
    try:
        with path.open("rb") as file:
            raw = file.read(MIB + 1)
        if len(raw) > MIB:
            raise InvalidRequest(f"{printable(str(path))} is longer than {MIB} bytes")
        return decode_text(raw)
    except OSError as error:
        raise InvalidRequest(f"cannot read {printable(str(path))}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"line {raw[: error.start].count(10) + 1}: {path} is not UTF-8 text") from None
