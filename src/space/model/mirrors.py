"""Where packages come from: what a build may reach unless it is told otherwise."""

from contextlib import suppress
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field

from space.model.egress.destinations import Destination

# With no user and no query: these go into guests, and a password must not.
URL_PATTERN = r"^https?://[A-Za-z0-9.-]+(:[0-9]{1,5})?(/[A-Za-z0-9._~/%+-]*)?$"
Urls = Annotated[list[Annotated[str, Field(pattern=URL_PATTERN)]], Field(max_length=64)]


class Mirrors(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    pip: Urls = []
    npm: Urls = []
    others: Urls = []
    """Allowed, and named to no tool: apt's, and the hosts that indexes link to."""

    @property
    def destinations(self) -> list[Destination]:
        found = {}
        for parts in map(urlsplit, (*self.pip, *self.npm, *self.others)):
            with suppress(ValueError):
                entry = Destination.model_validate(parts.netloc)
                if not entry.network:  # Only the operator opens an address.
                    found[str(entry)] = entry
        return list(found.values())

    @property
    def variables(self) -> dict[str, str]:
        index, extra = "".join(self.pip[:1]), " ".join(self.pip[1:])
        plain = " ".join(urlsplit(url).netloc for url in self.pip if url.startswith("http:"))
        named = {"PIP_INDEX_URL": index, "PIP_EXTRA_INDEX_URL": extra, "PIP_TRUSTED_HOST": plain}
        named |= {"UV_DEFAULT_INDEX": index, "NPM_CONFIG_REGISTRY": "".join(self.npm[:1])}
        return {name: value for name, value in named.items() if value}
