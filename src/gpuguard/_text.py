"""Makes text that comes from the user safe to show in a message."""

import re

_ELLIPSIS = "..."

# pathlib leaves only one of the two slashes of a URL.
_SCHEME = r"(?:\w://|\b(?:https?|s?ftp|s3|gs):[/\\])"
_QUERY = r"""[?#;]\S*[^\s'")\]>,]"""  # The quote or the bracket that closes the URL stays.
# These are compiled at first use, which keeps `import gpuguard` fast.
_SECRETS = (
    # The user and the password. A password may hold a slash, but digits before a slash are a port.
    rf"({_SCHEME})(?:[^\s/?#]*@|[^\s/?#:\[]*:(?!\d*[/?#])[^\s@]{{0,256}}@(?:[^\s/?#]*@)?)",
    rf"((?:{_SCHEME}|\burl: /)[^\s?#;]{{0,2048}}+){_QUERY}",
    # A signed query is known by its keys, also where an HTTP library has quoted it without the scheme.
    rf"()(?=\?[^\s?]*?(?:sig|token|key|credential|passw|secret|auth)[\w-]{{0,32}}=){_QUERY}",
    # This is how urllib refuses a URL with a password.
    r"(nonnumeric port: ')\S{0,256}@",
)


def is_url(text: str) -> bool:
    return re.search(_SCHEME, text, re.IGNORECASE) is not None


def without_secrets(text: str) -> str:
    """Return the text without the credentials, the query and the fragment of any URL in it."""
    for secret in _SECRETS:
        text = re.sub(secret, r"\1", text, flags=re.IGNORECASE)
    return text


def printable(text: str, limit: int = 300) -> str:
    """Return the text as one printable line of at most `limit` characters.

    A path, an id or a module's name may hold anything. A newline would forge a row of the message, an escape code
    would act on the terminal, and a byte that is not UTF-8 would make `print` raise. Each is written as Python would
    escape it. A long text loses its middle, since a path is known by both of its ends. A URL loses its secrets.
    """
    if is_url(text):
        text = without_secrets(text)
    if len(text) > 2 * limit:
        text = text[:limit] + text[-limit:]  # The middle would be cut anyway, so it need not be escaped.
    escaped = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
    if len(escaped) <= limit:
        return escaped
    kept = limit - len(_ELLIPSIS)
    return escaped[: kept // 2] + _ELLIPSIS + escaped[-(kept - kept // 2) :]
