"""S3 buckets and prefixes."""

import re
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Bucket:
    name: str
    prefix: tuple[str, ...]

    @classmethod
    def parse(cls, url: str) -> Self:
        match = re.fullmatch(
            r"(?i)s3://([a-z0-9][a-z0-9.-]{1,61}[a-z0-9])((?:/[\w.=-]+)*)/?", url.strip(), re.ASCII
        )
        prefix = tuple(match[2].split("/")[1:]) if match else ()
        if not match or {".", ".."} & set(prefix):
            raise ValueError("must look like s3://BUCKET or s3://BUCKET/PREFIX")
        return cls(match[1].lower(), prefix)

    def holds(self, other: "Bucket") -> bool:
        return self.name == other.name and other.prefix[: len(self.prefix)] == self.prefix

    def __str__(self) -> str:
        return "/".join((f"s3://{self.name}", *self.prefix))
