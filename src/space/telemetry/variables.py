"""OpenTelemetry's standard variables. They are checked here, since its SDK logs any that it cannot use."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self
from urllib.parse import unquote

from space.model.errors import HostError

_PREFIX = "OTEL_"
_OTLP = "OTEL_EXPORTER_OTLP_"
_FILE = re.compile(rf"{_OTLP}(TRACES_|METRICS_)?(CERTIFICATE|CLIENT_CERTIFICATE|CLIENT_KEY)")
_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+[ \t]*=[^\\\";]*", re.ASCII)
_URL = re.compile(r"(?i)https?://([^/@\s]*@)?([\w.-]+|\[[0-9a-f:]+\])(:\d{1,5})?(/[!-~]*)?", re.ASCII)


@dataclass(frozen=True)
class Export:
    has_traces: bool = False
    has_metrics: bool = False
    variables: dict[str, str] = field(default_factory=dict, repr=False)
    """The variables to give to the services that export. Empty if nothing is exported."""

    @classmethod
    def of(cls, environment: Mapping[str, str] = os.environ) -> Self:
        given = {name: value.strip() for name, value in environment.items() if name.startswith(_PREFIX)}
        given = {name: value for name, value in given.items() if value}
        if given.get("OTEL_SDK_DISABLED", "").lower() == "true":
            return cls()
        enabled = _is_enabled(given, "TRACES"), _is_enabled(given, "METRICS")
        if not any(enabled):
            return cls()
        files = {name: _file(name, value) for name, value in given.items() if _FILE.fullmatch(name)}
        return cls(*enabled, given | files)

    @property
    def files(self) -> dict[str, Path]:
        return {name: Path(value) for name, value in self.variables.items() if _FILE.fullmatch(name)}


def unset_all() -> None:
    """Removes the variables, so that no child process inherits them."""
    for name in [name for name in os.environ if name.startswith(_PREFIX)]:
        del os.environ[name]


def _is_enabled(given: dict[str, str], signal: str) -> bool:
    def option(suffix: str) -> tuple[str, str]:
        name = own if (own := f"{_OTLP}{signal}_{suffix}") in given else _OTLP + suffix
        return name, given.get(name, "")

    name, endpoint = option("ENDPOINT")
    chosen = given.get(choice := f"OTEL_{signal}_EXPORTER", "otlp" if endpoint else "none")
    exporters = set(re.split(r"\s*,\s*", chosen.lower()))
    if not exporters <= {"otlp", "none", *(["prometheus"] if signal == "METRICS" else [])}:
        raise _invalid(choice, "must be otlp or none")
    if "otlp" not in exporters:
        return False
    if endpoint and not _URL.fullmatch(endpoint):
        raise _invalid(name, "must look like https://collector.example.com:4318")
    name, protocol = option("PROTOCOL")
    if protocol.lower() not in ("", "http/protobuf"):
        raise _invalid(name, "must be http/protobuf, which collectors usually take on port 4318")
    name, headers = option("HEADERS")
    for number, header in enumerate(filter(None, map(str.strip, headers.split(","))), 1):
        if not _HEADER.fullmatch(header) or not re.fullmatch("[ -~]*", unquote(header)):
            raise _invalid(name, f"entry {number} must be NAME=VALUE, in printable ASCII and URL-encoded")
    return True


def _file(name: str, text: str) -> str:
    if not os.path.isfile(path := os.path.realpath(text)):  # noqa: PTH113 - Path raises if it is too long.
        raise _invalid(name, "must be the path of a file")
    return path


def _invalid(name: str, rule: str) -> HostError:
    """The error never quotes the value, which may be a credential."""
    return HostError(f"variable {name}: {rule}", hint="OTEL_SDK_DISABLED=true turns export off.")
