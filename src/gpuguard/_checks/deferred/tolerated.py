"""Remembers what this process has tolerated, for the summary at exit and for the note on an error that follows."""

import atexit
import collections
import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from ..._findings.format import print_to_stderr
from ..._findings.out_of_range import OutOfRangeFinding
from ..._findings.sample import Sample
from ..._patch import Patches
from ..call_sites import CallSite

_MAX_LISTED = 20
_ADVICE = "Other code still got the original labels. Correct the samples, or leave them out with gpuguard.skip_bad()."


def known_samples(finding: OutOfRangeFinding) -> dict[object, Sample]:
    """Return the samples that hold a finding's bad values, by a key that lasts over epochs, or {} if any is unknown."""
    first = finding.sample
    if first is None:
        return {}
    is_only_bad_value = finding.stats is not None and finding.stats.bad_count == 1
    samples = (first,) if is_only_bad_value and first.identity else first.all_bad
    if not all(sample.identity for sample in samples):
        return {}
    return {sample.identity: sample for sample in samples}


class _Latest(NamedTuple):
    finding: OutOfRangeFinding
    site: CallSite
    #: The site's number of calls, and the number of the newest batch, when the finding was tolerated.
    calls: int
    batch: int


class ToleratedFindings:
    """Unlike the budget, it covers the whole life of the process."""

    def __init__(self, newest_batch: Callable[[], int]) -> None:
        self._newest_batch = newest_batch
        self._patches = Patches()
        self._latest: _Latest | None = None
        self._clear_summary()
        atexit.register(self.print_summary)

    def _clear_summary(self) -> None:
        self._calls = 0
        self._rank: str | None = None
        #: For the first few samples and lines, their text in the summary and how many calls they were in.
        self._texts: dict[object, str] = {}
        self._counts: collections.Counter[object] = collections.Counter()
        self._has_more = False

    def after_fork(self) -> None:
        """Forget the parent's findings, which it reports itself."""
        self._latest = None
        self._clear_summary()

    def add(self, finding: OutOfRangeFinding, site: CallSite) -> None:
        self._latest = _Latest(finding, site, site.calls, self._newest_batch())
        self._calls += 1
        self._rank = finding.call.rank
        # This stays after uninstall(), since the summary is still owed then.
        self._patches.replace(os, "_exit", self._wrap_exit)

        where = finding.call.location() or finding.call.op
        texts = {key: f"{sample.text}, at {where}" for key, sample in known_samples(finding).items()}
        if not texts:
            text = f"target {finding.value} at {where}"
            texts[text] = text
        for key, text in texts.items():
            if key in self._texts or len(self._texts) < _MAX_LISTED:
                self._texts.setdefault(key, text)
                self._counts[key] += 1
            else:
                self._has_more = True

    def latest(self, max_steps: int) -> OutOfRangeFinding | None:
        """Return the latest finding, if training has gone on by no more than this many steps since."""
        latest = self._latest
        if latest is None:
            return None
        steps = self._newest_batch() - latest.batch
        # Where the labels came from a loader, that is the better clock, since one line may compute several losses.
        if latest.finding.sample is None:
            steps = max(steps, latest.site.calls - latest.calls)
        return latest.finding if steps <= max_steps else None

    def print_summary(self) -> None:
        """Print what has been tolerated since the last summary. No warning filter can hide this."""
        if not self._calls:
            return
        process = f"this process (rank {self._rank})" if self._rank else "this process"
        lines = [f"{process} tolerated bad labels in {_number_of_calls(self._calls)}, and ignored them there:"]
        lines += [f"  {text} ({_number_of_calls(self._counts[key])})" for key, text in self._texts.items()]
        if self._has_more:
            lines.append("  and more, which the warnings above name")
        self._clear_summary()
        print_to_stderr("\n".join([*lines, _ADVICE]))

    def _wrap_exit(self, real_exit: Callable[..., NoReturn]) -> Callable[..., NoReturn]:
        """Wrap os._exit, which runs no atexit handler. Every child that multiprocessing forks ends with it."""

        @functools.wraps(real_exit)
        def _exit(*args: Any, **kwargs: Any) -> NoReturn:
            try:
                self.print_summary()
            finally:
                real_exit(*args, **kwargs)

        return _exit


def _number_of_calls(count: int) -> str:
    return "1 call" if count == 1 else f"{count:,} calls"
