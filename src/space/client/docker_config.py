"""The logins that `docker login` has stored, found as Docker's own client finds them."""

import base64
import logging
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from space.client.programs import on_path
from space.installation import decode_text
from space.model.errors import InvalidRequest
from space.model.images import DOCKER_HUB, IDENTITY_TOKEN_USER, ImageName, registry_of
from space.model.limits import MIB
from space.model.text import printable

MAX_FILE_BYTES = 4 * MIB
HELPER_TIMEOUT_S = 120  # One may ask for a passphrase.

_HUB_KEY = "https://index.docker.io/v1/"
# A login through the browser keeps these beside the Hub's own entry. They are for Docker's website.
_NOT_LOGINS = (f"{_HUB_KEY}access-token", f"{_HUB_KEY}refresh-token")
_HELPER_HAS_NONE = b"credentials not found"

logger = logging.getLogger(__name__)


class _UnusableLogin(Exception):
    """A stored login cannot be used. The message quotes nothing that could be a password."""


class _Entry(BaseModel):
    auth: str | None = None
    username: str | None = None
    password: str | None = None
    identitytoken: str | None = None


class _Config(BaseModel):
    auths: dict[str, _Entry] | None = None
    store: str | None = Field(None, alias="credsStore")
    helpers: dict[str, str] | None = Field(None, alias="credHelpers")


class _HelperResponse(BaseModel):
    username: str = Field("", alias="Username")
    secret: str = Field("", alias="Secret")


@dataclass(frozen=True)
class _Source:
    name: str
    config: _Config
    run_as: dict[str, Any] = field(default_factory=dict)
    """Options for `subprocess.run`, if its credential helpers run as another user."""


def logins_for(images: Iterable[str]) -> dict[str, tuple[str, str]]:
    """Returns the stored user and password for each registry that these images are in.

    What cannot be read is a warning and no more, since a public image needs no login.
    """
    registries = set()
    for image in images:
        with suppress(InvalidRequest):  # The server says what is wrong with it.
            registries.add(ImageName.parse(image).registry)
    logins: dict[str, tuple[str, str]] = {}
    for source in _sources() if registries else ():
        for registry in sorted(registries - logins.keys()):
            try:
                if login := _login(source, registry):
                    logins[registry] = login
            except _UnusableLogin as problem:
                logger.warning("Not using the login for %s in %s: %s", registry, source.name, problem)
    return logins


def _sources() -> Iterator[_Source]:
    """Yields Docker's configurations, in order of precedence."""
    if text := os.environ.get("DOCKER_AUTH_CONFIG"):
        yield _Source(
            "DOCKER_AUTH_CONFIG", _Config(auths=_parse("DOCKER_AUTH_CONFIG", os.fsencode(text)).auths)
        )
    for directory, run_as in _directories().items():
        path = directory / "config.json"
        try:
            with path.open("rb") as file:
                raw = file.read(MAX_FILE_BYTES + 1)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            logger.warning("Not using the logins in %s: %s", path, error.strerror)
            continue
        yield _Source(str(path), _parse(str(path), raw), run_as)


def _directories() -> dict[Path, dict[str, Any]]:
    """Returns root's and the sudo user's directories, since `docker login` often runs without sudo."""
    if named := os.environ.get("DOCKER_CONFIG"):
        return {Path(named): {}}
    directories: dict[Path, dict[str, Any]] = {}
    with suppress(RuntimeError):  # An account with no home.
        directories[Path.home() / ".docker"] = {}
    with suppress(KeyError):
        if run_as := _as_sudo_user():
            directories[Path(run_as["env"]["HOME"], ".docker")] = run_as
    return directories


def _parse(name: str, raw: bytes) -> _Config:
    if len(raw) > MAX_FILE_BYTES:
        logger.warning("Not using the logins in %s: it exceeds %d bytes", name, MAX_FILE_BYTES)
        return _Config()
    try:
        return _Config.model_validate_json(decode_text(raw).strip() or "{}")
    except ValueError:
        logger.warning("Not using the logins in %s: it is not JSON as Docker writes it", name)
        return _Config()


def _login(source: _Source, registry: str) -> tuple[str, str] | None:
    """A helper for the registry comes first, then the store for all. With either, `auths` has no password."""
    config, usual = source.config, _HUB_KEY if registry == DOCKER_HUB else registry
    helpers, auths = config.helpers or {}, config.auths or {}
    helper_key, stored = _key(helpers, registry, usual), _key(auths, registry, usual)
    if helper := helpers[helper_key] if helper_key else config.store:
        return _run_helper(helper, helper_key or stored or usual, source.run_as)
    if not stored:
        return None
    entry = auths[stored]
    if entry.identitytoken:
        return IDENTITY_TOKEN_USER, entry.identitytoken
    username, password = entry.username, entry.password
    if entry.auth:
        try:
            username, password = base64.b64decode(entry.auth).decode().split(":", 1)
        except ValueError:
            raise _UnusableLogin("its auth is not USER:PASSWORD in Base64") from None
    return (username, password.strip("\0")) if username and password else None


def _key(keys: Iterable[str], registry: str, usual: str) -> str | None:
    """Finds a registry's key. Older Docker clients wrote it as a URL."""
    found = [key for key in keys if registry_of(key) == registry and key not in _NOT_LOGINS]
    return usual if usual in found else next(iter(found), None)


def _run_helper(helper: str, key: str, run_as: dict[str, Any]) -> tuple[str, str] | None:
    program = f"docker-credential-{helper}"
    shown = printable(program)
    if {"/", os.sep, "\0"} & set(helper):
        raise _UnusableLogin(f"{shown} is not a program's name")
    try:
        done = subprocess.run(
            [on_path(program), "get"],
            input=key.encode(),
            capture_output=True,
            timeout=HELPER_TIMEOUT_S,
            **run_as,
        )
    except OSError as error:
        raise _UnusableLogin(f"cannot run {shown}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise _UnusableLogin(f"{shown} did not answer within {HELPER_TIMEOUT_S} s") from None
    if done.returncode:
        if _HELPER_HAS_NONE in done.stdout + done.stderr:
            return None
        raise _UnusableLogin(f"{shown} failed with exit code {done.returncode}")
    try:
        answer = _HelperResponse.model_validate_json(done.stdout)
    except ValidationError:
        raise _UnusableLogin(f"{shown} did not answer in JSON") from None
    return (answer.username, answer.secret) if answer.username and answer.secret else None


def _as_sudo_user() -> dict[str, Any]:
    """Returns options to run a helper that the sudo user's file names: with their keyring, never as root."""
    if sys.platform == "win32" or os.geteuid() != 0:
        return {}
    import pwd

    user = pwd.getpwnam(os.environ["SUDO_USER"])
    runtime_dir = f"/run/user/{user.pw_uid}"
    env = {name: os.environ[name] for name in ("LANG", "TERM", "DISPLAY") if name in os.environ} | {
        "HOME": user.pw_dir,
        "USER": user.pw_name,
        "LOGNAME": user.pw_name,
        "PATH": os.pathsep.join([*os.get_exec_path(), f"{user.pw_dir}/.local/bin", f"{user.pw_dir}/bin"]),
        "XDG_RUNTIME_DIR": runtime_dir,
        "DBUS_SESSION_BUS_ADDRESS": f"unix:path={runtime_dir}/bus",
    }
    groups = os.getgrouplist(user.pw_name, user.pw_gid)
    return {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": groups, "env": env, "cwd": "/"}
