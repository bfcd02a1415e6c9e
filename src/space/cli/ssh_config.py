"""The entry in OpenSSH's configuration that leads `NAME.sandbox` to a sandbox."""

import codecs
import errno
import os
import re
import shlex
import shutil
import stat
import subprocess
import sys
import tempfile
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from space.client import saved_logins
from space.client.programs import on_path
from space.model.errors import FailedPrecondition, HostError
from space.model.text import printable

DEFAULT_SUFFIX = "sandbox"
DEFAULT_LOGIN = "space-default"
"""Stands for the template's user, since ssh always names one."""
PROXY_COMMAND = "ssh-proxy"

_INCLUDE = b"Include space.d/*.conf"
# Before 9.6, ssh gives a shell any user and host that a git submodule names. These could end a quote.
_NO_ESCAPES = r"!*'*,!*\*"
# They describe the locale and the terminal. Most systems send some of them to every host.
_HARMLESS_VARIABLES = re.compile(
    r"LANG|LANGUAGE|LC_\w+|XMODIFIERS|TZ|TERM|TERM_PROGRAM\w*|COLORTERM|NO_COLOR"
)
_SETTINGS = f"""\
User {DEFAULT_LOGIN}
# The API authenticates both ends, so there are no keys.
PreferredAuthentications none
PubkeyAuthentication no
StrictHostKeyChecking no
UserKnownHostsFile /dev/null
GlobalKnownHostsFile /dev/null
UpdateHostKeys no
VerifyHostKeyDNS no
LogLevel ERROR
# A sandbox is not trusted, whatever is set for other hosts.
IdentityAgent none
ForwardAgent no
ForwardX11 no
Tunnel no
# A shared connection would outlast a change of name.
ControlPath none
CanonicalizeHostname no
"""


def entry(suffix: str, root_options: list[str], proxy_options: list[str]) -> str:
    # -P, or Python would import from the directory that ssh is run in, such as one copied from a sandbox.
    words = [sys.executable, "-P", "-m", "space", *root_options, PROXY_COMMAND, *proxy_options]
    if any("\n" in word or "\r" in word for word in words):
        raise HostError("ssh's configuration cannot hold a path with a line break")
    join, quote = (subprocess.list2cmdline, '"') if os.name == "nt" else (shlex.join, "'")
    command = f"{join(words).replace('%', '%%')} -- {quote}%r{quote} {quote}%n{quote}"
    lines = [f"ProxyCommand {command}", *_SETTINGS.splitlines()]
    match = f'Match originalhost "*.{suffix},{_NO_ESCAPES}" user "*,{_NO_ESCAPES}"\n'
    return match + "".join(f"    {line}\n" for line in lines)


def server_options() -> list[str] | None:
    """Returns the options that name the present server, or None if it takes variables to reach it."""
    context = os.environ.get("SPACE_CONTEXT", "").strip().lower()
    if not context and (variable := saved_logins.overriding_variable()):
        if variable != "SPACE_DATA_DIR":
            return None
        context = saved_logins.LOCAL
    logins = saved_logins.Logins.read()
    is_local = logins.get(context := context or logins.current) is None
    data_dir = os.environ.get("SPACE_DATA_DIR") if is_local else None
    return ["--context", context, *(["--data-dir", str(Path(data_dir).resolve())] if data_dir else [])]


def install(suffix: str, text: str) -> Path:
    """Saves the entry in a file of its own, and includes that first, since ssh takes the first value."""
    directory = Path.home() / ".ssh"
    if sys.platform != "win32" and os.geteuid() == 0 and directory.parent.stat().st_uid != 0:
        raise HostError(
            f"{directory.parent} is another user's home, where root's files would shut that user out of ssh",
            hint="Run it without sudo.",
        )
    for each in (directory, directory / "space.d"):
        # On Windows, 0o700 gives an access list for which ssh refuses to read its configuration at all.
        each.mkdir(mode=0o777 if os.name == "nt" else 0o700, exist_ok=True)
    _replace(path := directory / "space.d" / f"{suffix}.conf", os.fsencode(text))
    config, old = (directory / "config").resolve(), b""
    with suppress(FileNotFoundError):
        old = config.read_bytes()
    if old.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise HostError(f"{config} is in UTF-16, which ssh cannot read", hint="Save it as UTF-8.")
    bom = codecs.BOM_UTF8 if old.startswith(codecs.BOM_UTF8) else b""
    lines = old.removeprefix(bom).splitlines(keepends=True)
    ending = b"\r\n" if b"\r\n" in old else b"\n"
    new = b"".join([bom, _INCLUDE, ending, *(line for line in lines if line.rstrip() != _INCLUDE)])
    if new != old:
        try:
            _require_replaceable(config)
            _replace(config, new)
        except OSError as error:
            raise HostError(
                f"{config} was left as it is: {error.strerror}",
                hint=f"Add this as its first line: {_INCLUDE.decode()}",
            ) from None
    return path


def refuse_inherited_settings(suffix: str) -> None:
    """`RemoteForward` and `SendEnv` add up over all the entries that match, so ours cannot turn them off."""
    probe = [on_path("ssh"), "-G", f"space-probe.{suffix}"]
    shown = subprocess.run(probe, stdin=subprocess.DEVNULL, capture_output=True, check=False).stdout
    settings = [line.partition(" ")[::2] for line in os.fsdecode(shown).splitlines()]

    def values(name: str) -> list[str]:
        return [value for key, value in settings if key == name.lower()]

    if PROXY_COMMAND not in "".join(values("ProxyCommand")):  # The entry is in a file given with -F.
        return
    hint = f"Add !*.{suffix} to that Host line."
    for name in ("RemoteForward", "ForwardAgent", "ForwardX11"):
        if set(values(name)) - {"no"}:
            raise FailedPrecondition(
                f"your ssh configuration sets {name} for every sandbox, which lets them into this machine",
                hint=hint,
            )
    # ssh has passed its own variables on to this process.
    sent = {name for pattern in values("SendEnv") for name in os.environ if fnmatchcase(name, pattern)}
    sent |= {value.partition("=")[0] for value in values("SetEnv")}
    if private := sorted(name for name in sent if not _HARMLESS_VARIABLES.fullmatch(name)):
        names = printable(", ".join(private))
        raise FailedPrecondition(
            f"SendEnv or SetEnv in your ssh configuration gives every sandbox {names}", hint=hint
        )


def _require_replaceable(path: Path) -> None:
    """A rename would override a read-only mode, and detach the file from its other names."""
    with suppress(FileNotFoundError):
        if not (status := path.stat()).st_mode & stat.S_IWUSR or not os.access(path, os.W_OK):
            raise OSError(errno.EACCES, "it is read-only")
        if status.st_nlink > 1:
            raise OSError(errno.EMLINK, "it has other hard links")


def _replace(path: Path, content: bytes) -> None:
    """It uses no temporary directory, whose access list on Windows would be that of 0o700."""
    fd, name = tempfile.mkstemp(dir=path.parent, prefix=".space-")
    try:
        with os.fdopen(fd, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(fd)
        with suppress(FileNotFoundError):
            shutil.copymode(path, name)
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)
