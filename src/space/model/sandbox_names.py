"""Sandboxes' names. Wherever one is accepted an id is too, so no name may be an id."""

import re

from space.model import limits
from space.model.errors import InvalidRequest
from space.model.ids import UUID_PATTERN, IdKind

NAME_TAKEN = "name_taken"
"""The `reason` of a request for a name that another sandbox has."""
NO_SUCH_NAME = "no_such_name"
"""The `reason` of a lookup that finds nothing."""


def as_id(id_or_name: str) -> str | None:
    """Returns the id that the text is, or None if it is a name."""
    text = id_or_name.strip().lower()
    return text if re.fullmatch(f"{IdKind.SANDBOX}_{UUID_PATTERN}", text) else None


def check_name(name: str) -> None:
    if as_id(name):
        raise InvalidRequest("name: a sandbox's name must not have the form of an id", field="name")
    if len(name.encode()) > limits.MAX_NAME_BYTES:
        raise InvalidRequest(
            f"name: must be at most {limits.MAX_NAME_BYTES} bytes, with the number that is added to it",
            field="name",
        )


def names_for(name: str | None, count: int) -> list[str | None]:
    """Names new sandboxes. One gets the name itself, and several get NAME-1, NAME-2 and so on."""
    if not name:
        return [None] * count
    names = [name] if count == 1 else [f"{name}-{number + 1}" for number in range(count)]
    check_name(names[-1])
    return [*names]
