"""Text from guests and users, made safe to log or print."""


def printable(text: str, max_chars: int = 500) -> str:
    """Returns one line, in which control characters show as escapes and cannot drive a terminal."""
    shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text[:max_chars])
    return shown + "..." if len(text) > max_chars else shown


def is_unicode(text: str) -> bool:
    """False if it has a lone surrogate, which is how Python keeps a byte that is not UTF-8."""
    return text.isascii() or not any("\ud800" <= char <= "\udfff" for char in text)
