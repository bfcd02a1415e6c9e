"""`RUN --mount`."""

import csv
import posixpath
import re

from space.model.dockerfile import paths
from space.model.dockerfile.scope import Scope
from space.model.dockerfile.steps import BindMount, CacheMount, Mount, SecretMount, TmpfsMount
from space.model.dockerfile.variables import check_variable
from space.model.dockerfile.words import UNKNOWN, boolean, check_size
from space.model.errors import InvalidRequest
from space.model.limits import MAX_PATH_BYTES
from space.model.text import printable

_SYNONYMS = {"src": "source", "dst": "target", "destination": "target", "readonly": "ro", "readwrite": "rw"}
_OF_ANY_TYPE = ("type", "target", "source", "from", "id", "ro", "env")
_OF_TYPE = {
    "bind": (),
    "cache": ("sharing", "mode", "uid", "gid"),
    "tmpfs": ("size",),
    "secret": ("required", "mode", "uid", "gid"),
    "ssh": ("required", "mode", "uid", "gid"),
}
_SIZE = re.compile(r"([0-9]{1,19}(?:\.[0-9]{1,19})?) ?(?:([kmgtp])(?:i?b)?|b)?", re.IGNORECASE | re.ASCII)

Options = dict[str, str]


def read_mounts(scope: Scope) -> tuple[list[Mount], list[str]]:
    """Returns a RUN's mounts, and notes about them for the log."""
    mounts, notes = [], []
    for text in scope.instruction.flags.get("mount", ()):
        options = _options(scope, text)
        if options["type"] != "ssh":
            mounts.append(_mount(scope, options))
        elif boolean("required", options.get("required", "false")):
            raise InvalidRequest("RUN --mount=type=ssh is not supported: use HTTPS, with a secret")
        else:
            notes.append("--mount=type=ssh is not supported, so RUN has no SSH agent")
    return mounts, notes


def _options(scope: Scope, text: str) -> Options:
    try:
        fields = next(csv.reader([text], strict=True))
    except csv.Error:
        raise InvalidRequest("--mount must be KEY=VALUE pairs with commas between them") from None
    options = {"type": "bind"}
    for field in fields:
        key, equals, value = field.partition("=")
        key = _SYNONYMS.get(key.lower(), key.lower())
        if not equals and key not in ("ro", "rw", "required"):
            raise InvalidRequest(f"in --mount, '{printable(field, 60)}' is not KEY=VALUE")
        value = "true" if not equals else value if key == "from" else scope.expand(value)
        check_size(value, f"a mount's {printable(key, 60)}", MAX_PATH_BYTES)
        if UNKNOWN in value and key not in ("target", "source", "id", "env"):
            if key == "type":
                return {"type": "tmpfs", "target": UNKNOWN}
        elif key == "rw":
            options["ro"] = str(not boolean(key, value))
        else:
            options[key] = value.lower() if key in ("type", "sharing") else value
    if (kind := options["type"]) not in _OF_TYPE:
        raise InvalidRequest(f"a mount's type is one of {', '.join(_OF_TYPE)}, not '{printable(kind, 60)}'")
    if unknown := sorted(options.keys() - {*_OF_ANY_TYPE, *_OF_TYPE[kind]}):
        raise InvalidRequest(f"a {kind} mount has no option '{printable(unknown[0], 60)}'")
    return options


def _mount(scope: Scope, options: Options) -> Mount:
    if (kind := options["type"]) == "secret":
        return _secret(scope, options)
    target = _target(scope, options.get("target", ""))
    is_read_only = boolean("ro", options.get("ro", str(kind == "bind")))
    if kind == "tmpfs":
        return TmpfsMount(target, _size_bytes(options.get("size", "0")), is_read_only)
    origin, source = scope.stages.origin(options.get("from", "")), paths.source(options.get("source") or ".")
    if kind == "bind":
        return BindMount(target, origin, source, is_read_only)
    # Each build works on a copy of its own, which satisfies all three.
    if options.get("sharing", "shared") not in ("shared", "private", "locked"):
        raise InvalidRequest("a cache's sharing is one of shared, private and locked")
    name = options.get("id") or posixpath.normpath(options.get("target", ""))
    return CacheMount(target, name, is_read_only, origin, source, *_access(options, 0o755))


def _secret(scope: Scope, options: Options) -> SecretMount:
    if options.get("from") or (options.get("source") and options.get("id")):
        raise InvalidRequest("a secret mount names its secret with id alone")
    target = options.get("target", "")
    if not (name := options.get("source") or options.get("id") or posixpath.basename(target)):
        raise InvalidRequest("a secret mount needs an id or a target")
    variable = options["env"] or name if "env" in options else None
    if variable:
        check_variable(variable, "")
    elif not target:
        target = f"/run/secrets/{posixpath.basename(name)}"
    is_required = boolean("required", options.get("required", "false"))
    path = _target(scope, target) if target else None
    return SecretMount(path, name, variable, is_required, *_access(options, 0o400))


def _target(scope: Scope, written: str) -> str:
    if (target := paths.absolute(written or ".", scope.cwd)) == "/":
        raise InvalidRequest("a mount needs a target other than /")
    return target


def _access(options: Options, default_mode: int) -> tuple[int, int, int]:
    """Returns the mode, uid and gid."""
    if not re.fullmatch("0{0,4}[0-7]{1,4}", mode := options.get("mode", f"{default_mode:o}")):
        raise InvalidRequest(f"a mount's mode must be octal, such as 0755, not '{printable(mode, 60)}'")
    uid, gid = options.get("uid", "0"), options.get("gid", "0")
    if not all(re.fullmatch("[0-9]{1,10}", each) and int(each) < 2**31 for each in (uid, gid)):
        raise InvalidRequest("a mount's uid and gid must be numbers")
    return int(mode, 8), int(uid), int(gid)


def _size_bytes(text: str) -> int:
    if not (size := _SIZE.fullmatch(text)):
        raise InvalidRequest(f"a mount's size is written like 100m or 1g, not '{printable(text, 60)}'")
    return int(float(size[1]) * 1024 ** " kmgtp".index((size[2] or " ").lower()))
