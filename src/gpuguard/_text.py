"""Makes text that comes from the user safe to show in a message."""

_ELLIPSIS = "..."


def printable(text: str, limit: int = 300) -> str:
    """Return the text as one printable line of at most `limit` characters.

    A path, an id or a module's name may hold anything. A newline would forge a row of the message, an escape code
    would act on the terminal, and a byte that is not UTF-8 would make `print` raise. Each is written as Python would
    escape it. A long text loses its middle, since a path is known by both of its ends.
    """
    if len(text) > 2 * limit:
        text = text[:limit] + text[-limit:]  # The middle would be cut anyway, so it need not be escaped.
    escaped = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
    if len(escaped) <= limit:
        return escaped
    kept = limit - len(_ELLIPSIS)
    return escaped[: kept // 2] + _ELLIPSIS + escaped[-(kept - kept // 2) :]
