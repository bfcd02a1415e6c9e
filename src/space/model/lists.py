"""Lists as people write them in a flag or a variable."""

import re


def split_at_commas(text: str) -> list[str]:
    """Splits at commas, except between ports as in `example.com:80,443`. Empty entries are kept."""
    return [entry.strip() for entry in re.split(r",(?![0-9]+(?:,|$))", text.strip())]
