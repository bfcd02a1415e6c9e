"""What the words of one instruction can refer to."""

import re
from dataclasses import dataclass

from space.model.dockerfile.syntax import Instruction
from space.model.dockerfile.variables import Variables
from space.model.dockerfile.words import check_size
from space.model.errors import InvalidRequest
from space.model.text import printable

MAX_IMAGE_BYTES = 1024


@dataclass(frozen=True)
class StageNames:
    """The names of the stages, as one stage sees them."""

    names: list[str | None]  # Of all stages, in lower case.
    index: int

    def base(self, name: str) -> int | str:
        """Resolves a FROM: the latest earlier stage of that name, or else an image."""
        check_size(name, "an image's name", MAX_IMAGE_BYTES)
        earlier = [at for at in range(self.index) if self.names[at] == name.lower()]
        return earlier[-1] if earlier else name

    def origin(self, name: str) -> int | str | None:
        """Resolves the value of `--from`, or of a mount's `from`."""
        if "$" in name:
            raise InvalidRequest(
                "`from` cannot hold a variable: name a stage that starts with FROM $VARIABLE"
            )
        origin = int(name) if re.fullmatch("-?[0-9]{1,9}", name) else self.base(name)
        is_usable = 0 <= origin < self.index if isinstance(origin, int) else name.lower() not in self.names
        if not is_usable:
            raise InvalidRequest(f"from={printable(name)} is not an earlier stage")
        return origin if name else None


@dataclass(frozen=True)
class Scope:
    instruction: Instruction
    variables: Variables
    stages: StageNames
    cwd: str

    def expand(self, word: str) -> str:
        return self.variables.expand(word, self.instruction.escape)
