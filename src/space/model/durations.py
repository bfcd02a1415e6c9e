"""Durations as the API writes them: `30s`, `1.5m`, `2h`, `7d`."""

import re

from space.model.limits import MAX_DURATION_S

DURATION_PATTERN = r"^[0-9]+(\.[0-9]+)?[smhd]$"
_UNIT_S = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


def parse_duration(text: str, *, may_be_zero: bool = False) -> float:
    """Returns the duration in seconds."""
    if len(text) > 24 or not re.fullmatch(DURATION_PATTERN, text):
        raise ValueError("must be a number followed by s, m, h or d, such as 30s or 1.5m")
    seconds = float(text[:-1]) * _UNIT_S[text[-1]]
    if seconds > MAX_DURATION_S or not (seconds or may_be_zero):
        raise ValueError(
            f"must be {'' if may_be_zero else 'above zero and '}at most {MAX_DURATION_S // 86_400}d"
        )
    return seconds
