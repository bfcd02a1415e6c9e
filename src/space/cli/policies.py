"""Makes a network policy from the values of its options."""

import json
import re
import sys
from pathlib import Path
from typing import Any

from space.cli.values import bad_value
from space.installation import decode_text
from space.model import limits
from space.model.lists import split_at_commas


def policy_from(
    allow: list[str] | None,
    deny: list[str] | None,
    profile: list[str] | None,
    secret: list[str] | None,
    file: Path | None,
) -> dict[str, Any] | None:
    if not (allow or deny or profile or secret):
        return read(file, "--policy") if file else None
    if file:
        raise bad_value("it cannot go with --allow, --deny, --profile or --secret", "--policy")
    from space.client.egress import policy

    rules = [_credential(text) for text in secret or ()]
    return policy(split(allow), deny=split(deny), profiles=split(profile), credentials=rules)


def split(given: list[str] | None) -> list[str]:
    return [entry for text in given or () for entry in split_at_commas(text) if entry]


def _credential(text: str) -> dict[str, Any]:
    from space.client.egress import credential

    match = re.fullmatch(
        r"([^@]+)@(?:https://)?([^/=:?]+)(?::([0-9]{1,5}))?(/[^=?]*)?(?:=([^:]+)(?::(.*))?|\?([^=]+)=?)?",
        text.strip(),
    )
    if not match:
        raise bad_value(
            "write it as NAME@api.example.com, NAME@api.example.com/v1=X-Api-Key or NAME@api.example.com?key",
            "--secret",
        )
    name, host, port, path, header, form, parameter = match.groups()
    return credential(
        name,
        host,
        port=int(port or 443),
        path_prefix=path,
        header=header or "Authorization",
        format=form and form.strip(),
        query_parameter=parameter,
    )


def read(file: Path, option: str) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(fields := dict(pairs)) < len(pairs):
            names = [name for name, _ in pairs]
            raise ValueError(f"{max(fields, key=names.count)!r} is given twice, and the first would be lost")
        return fields

    try:
        with sys.stdin.buffer if str(file) == "-" else file.open("rb") as opened:
            raw = opened.read(limits.MAX_BODY_BYTES + 1)
        if len(raw) > limits.MAX_BODY_BYTES:
            raise ValueError(f"it exceeds {limits.MAX_BODY_BYTES} bytes")
        if not isinstance(found := json.loads(decode_text(raw), object_pairs_hook=without_repeats), dict):
            raise ValueError("it must be an object")
    except (ValueError, RecursionError) as error:
        raise bad_value(f"{file} is not a policy in JSON: {error}", option) from None
    return found
