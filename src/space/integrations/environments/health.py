"""Health checks: Compose's `healthcheck`, and a Dockerfile's HEALTHCHECK, which templates do not keep."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from space.integrations.environments.values import Section
from space.model.dockerfile.syntax import read_instructions
from space.model.errors import InvalidRequest


@dataclass(frozen=True)
class HealthCheck:
    argv: list[str]
    interval_s: float
    timeout_s: float
    start_period_s: float
    start_interval_s: float
    retries: int

    @property
    def longest_s(self) -> float:
        """How long Docker can take to call a service unhealthy."""
        return self.start_period_s + (self.retries + 1) * (self.interval_s + self.timeout_s)


def read_health_check(service: Section, inherited: dict[str, Any]) -> HealthCheck | None:
    given = service.take("healthcheck") or {}
    section = service.adopt(inherited | given if isinstance(given, dict) else given, "healthcheck")
    test = section.take("test")
    kind, *words = ["CMD-SHELL", test] if isinstance(test, str) else section.words("test") or [""]
    check = HealthCheck(
        ["/bin/sh", "-c", " ".join(words)] if kind == "CMD-SHELL" else words,
        interval_s=section.seconds("interval") or 30,
        timeout_s=section.seconds("timeout") or 30,
        start_period_s=section.seconds("start_period") or 0,
        start_interval_s=section.seconds("start_interval") or 5,
        retries=int(section.number("retries") or 3),
    )
    if section.flag("disable") or kind == "NONE" or not (given or inherited):
        return None
    if not kind:
        service.refuse("healthcheck", "it needs a test, since Space does not keep an image's")
    elif kind not in ("CMD", "CMD-SHELL") or not words:
        raise section.invalid("test", "text, or a list that starts with CMD, CMD-SHELL or NONE")
    return check


def health_check_of(dockerfile: str, target: str | None) -> dict[str, Any]:
    """Returns the HEALTHCHECK that a build ends with, in Compose's form."""
    by_stage: dict[str, dict[str, Any]] = {}
    check: dict[str, Any] = {}
    with suppress(InvalidRequest):  # The build says what is wrong with the file.
        for instruction in read_instructions(dockerfile):
            kind, rest = [*instruction.rest.split(None, 1), "", ""][:2]
            if instruction.keyword == "FROM":
                check = dict(by_stage.get(kind.lower(), {}))
                by_stage[rest.lower().removeprefix("as").strip()] = check
            elif instruction.keyword == "HEALTHCHECK":
                check.clear()
                check |= {name.replace("-", "_"): instruction.flag(name) for name in instruction.flags}
                check["test"] = ["NONE"] if kind.upper() == "NONE" else _test_of(rest)
    return by_stage.get(target.lower(), {}) if target else check


def _test_of(command: str) -> list[str]:
    array = next((each.array for each in read_instructions(f"CMD {command}")), None)
    return ["CMD-SHELL", command] if array is None else ["CMD", *array]
