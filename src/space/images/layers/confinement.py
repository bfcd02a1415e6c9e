"""Runs the archive tool in a jail, where a flaw in a parser gains nothing, and validates its output."""

import json
import os
import stat
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter

import space.model
from space.images.layers.tool.limits import MAX_DOCUMENT_BYTES, MIB
from space.linux.commands import PATH
from space.linux.jail import NOBODY, Jail, as_user
from space.model.errors import HostError, InvalidRequest
from space.model.text import printable

T = TypeVar("T")

TIMEOUT_S = 1800
MAX_MEMORY_BYTES = 2048 * MIB
# A configuration grows when it is written again with escapes.
MAX_RESPONSE_BYTES = 4 * MAX_DOCUMENT_BYTES

_TIMED_OUT = 124
_TOOL = Path(__file__).with_name("tool")
_MODEL = Path(space.model.__file__).parent
# All that the tool imports of Space. These need only the standard library.
_MODEL_MODULES = ("errors", "limits", "text", "dockerfile/ignore", "dockerfile/modes", "dockerfile/selectors")
_START = "import sys; sys.path.insert(0, '/code'); from tool.main import main; main()"


def run_tool(
    request: Mapping[str, object], inputs: Sequence[Path], target: Path, max_bytes: int, kind: type[T]
) -> T:
    with tempfile.TemporaryDirectory(prefix=".layers-", dir=target.absolute().parent) as name:
        private = Path(name)
        _prepare(private)
        jail = _jail(private)
        places = [f"/inputs/{index}" for index in range(len(inputs))]
        for path, place in zip(inputs, places, strict=True):
            jail.read(path.absolute(), place)
        _run(jail, {**request, "inputs": places, "max_bytes": max_bytes}, private, max_bytes)
        answer = _read_response(private / "answer", kind)
        _install_output(private / "scratch/output", target, max_bytes)
        return answer


def _prepare(private: Path) -> None:
    for name in (
        "scratch",
        "code",
        "code/tool",
        "code/space",
        "code/space/model",
        "code/space/model/dockerfile",
    ):
        (private / name).mkdir()
        (private / name).chmod(0o755)
    sources = {f"tool/{source.name}": source for source in _TOOL.glob("*.py")}
    sources |= {f"space/model/{name}.py": _MODEL / f"{name}.py" for name in _MODEL_MODULES}
    for name, source in sources.items():  # A checkout may be readable by root alone.
        copy = private / "code" / name
        copy.write_bytes(source.read_bytes())
        copy.chmod(0o644)
    # The tool can fill these two but make no other, so a limit on a file's size is one on the disk.
    for file in (private / "scratch/decompressed", private / "scratch/output"):
        file.touch()
        file.chmod(0o666)


def _jail(private: Path) -> Jail:
    jail = Jail().host_programs().host_python().own_processes()
    jail.options("--unshare-net", "--new-session", "--die-with-parent")
    return jail.read(private / "code", "/code").write(private / "scratch", "/scratch")


def _run(jail: Jail, request: Mapping[str, object], private: Path, max_bytes: int) -> None:
    python = [str(Path(sys.executable).resolve()), "-I", "-S", "-B", "-c", _START]
    limits = [f"--as={MAX_MEMORY_BYTES}", f"--fsize={max(max_bytes, MAX_RESPONSE_BYTES)}", "--core=0"]
    # As process 1, `timeout` takes every other with it. It stays root, out of the tool's reach.
    deadline = ["timeout", "--foreground", "--kill-after=1", str(TIMEOUT_S)]
    argv = jail.command([*deadline, *as_user(NOBODY, NOBODY, ["prlimit", *limits, "--", *python])])
    # Files, since a pipe would let the tool fill this process's memory.
    with (private / "answer").open("wb") as answer, (private / "log").open("w+b") as log:
        try:
            code = subprocess.run(
                argv,
                input=json.dumps(request).encode(),
                stdout=answer,
                stderr=log,
                env={"PATH": PATH, "LC_ALL": "C.UTF-8"},
                timeout=TIMEOUT_S + 60,
            ).returncode
        except FileNotFoundError:
            raise HostError("bwrap is not installed", hint="Run `space setup`.") from None
        except subprocess.TimeoutExpired:
            code = _TIMED_OUT
        if code == _TIMED_OUT:
            raise InvalidRequest(f"reading the archive took longer than the limit of {TIMEOUT_S} s")
        if code:
            log.seek(max(0, log.seek(0, os.SEEK_END) - 4096))
            last_line = log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise HostError(f"the archive reader failed with exit code {code}: {printable(last_line)}")


def _read_response(path: Path, kind: type[T]) -> T:
    with path.open("rb") as file:
        text = file.read(MAX_RESPONSE_BYTES)
    try:
        if text.startswith(b'"'):
            raise InvalidRequest(printable(TypeAdapter(str).validate_json(text), 1000))
        return TypeAdapter(kind).validate_json(text, strict=True)
    except ValueError:
        raise HostError("the archive reader's answer is malformed") from None


def _install_output(output: Path, target: Path, max_bytes: int) -> None:
    """Moves the output into place. No jailed process is left, so it cannot change after the check."""
    found = output.lstat()
    if not stat.S_ISREG(found.st_mode) or found.st_nlink != 1 or found.st_size > max_bytes:
        raise HostError("the archive reader's output is not a plain file within the limit")
    os.chown(output, 0, 0)
    output.chmod(0o644)
    output.replace(target)
