"""Text from guests and users, made safe to log or print."""


def printable(text: str, max_chars: int = 500) -> str:
    """Returns one line, in which control characters show as escapes and cannot drive a terminal."""
    shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text[:max_chars])
    return shown + "..." if len(text) > max_chars else shown
