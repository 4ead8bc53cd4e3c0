"""Remembers the call sites of checks that nobody waits for, and words what the GPU reports of them."""

import functools
import itertools
from collections.abc import Hashable

from .._checks import message, recorded
from .._checks.finding import Finding, Site
from .._checks.roles import ROLES
from .._cuda.launcher import Mailbox

_MOST_SITES = 10_000  # code that is generated without end must not grow the table without end
_UNKNOWN = Site("an operator")

#: The token that stands for each call site on the GPU, by the site's key.
tokens: dict[Hashable, int] = {}
_sites: dict[int, tuple[Site, object]] = {}
_numbers = itertools.count(1)
watched: set[Mailbox] = set()


def remember(key: Hashable, site: Site, keep_alive: object) -> int:
    """`keep_alive` is whatever the key holds the id of."""
    if len(_sites) >= _MOST_SITES:
        return 0
    token = next(_numbers)
    _sites[token], tokens[key] = (site, keep_alive), token
    return token


def watch(mailbox: Mailbox, device: int, fatal: bool) -> None:
    with recorded.paused():
        if mailbox not in watched:
            recorded.watch(functools.partial(_read, mailbox, device, fatal))
            watched.add(mailbox)


def _read(mailbox: Mailbox, device: int, fatal: bool) -> str | None:
    found = mailbox.read()
    if found is None:
        return None
    site, _ = _sites.get(found.token, (_UNKNOWN, None))
    role = ROLES[found.label]
    tensors = f"{role.argument} {found.dtype} {list(found.shape)}, cuda:{device}"
    finding = Finding(
        site,
        role,
        found.value,
        found.position,
        found.shape,
        found.low,
        found.high,
        found.ignored,
        tensors,
        None,
    )
    return "gpuguard: " + message.describe(finding, message.LATE_AND_FATAL if fatal else message.LATE_AND_SILENT)
