"""What `skip_bad` makes of a stream: a bad sample is left out, and for training its neighbour is repeated."""

import inspect
import itertools
import sys
from collections import deque
from collections.abc import Hashable, Iterator
from typing import Any, Self

from torch.utils.data import IterableDataset, get_worker_info

from .._text import without_secrets
from .account import Account, Unnamed
from .bad_sample import BadSample
from .channel import channel
from .fields import copy_sample
from .judge import Judgement, is_fault_of_the_process
from .reading import Judged, advise_on_ended_stream, name_by_sample, own_id
from .skipping import SkipBad, state_methods

_WAITING = "skip_bad_waiting"
_FAILED = object()  # It stands for a sample whose reading raised.


class SkipBadStream(SkipBad, IterableDataset[Any]):
    def __iter__(self) -> Iterator[Any]:
        return self._check(iter(self._dataset))

    def _check(self, samples: Iterator[Any]) -> Iterator[Any]:
        """Return the samples without the bad ones. This is also the stage that is added to a webdataset's pipeline."""
        is_resumable = state_methods(samples) or state_methods(self._dataset)
        return (_ResumableCursor if is_resumable else _Cursor)(iter(samples), self._own_account(is_stream=True))


class SkipBadSizedStream(SkipBadStream):
    """The same for a stream that knows its length. Trainers test for `__len__`, so the other must not have it."""

    def __len__(self) -> int:
        return len(self._dataset)


class _Cursor:
    """One pass over a stream."""

    def __init__(self, samples: Iterator[Any], account: Account) -> None:
        self._samples = samples
        self._account = account
        self._rules = account.rules
        self._positions = itertools.count()
        #: The samples that have been read and not yet delivered.
        self._waiting: deque[Any] = deque()
        #: A copy of the first good sample, which replaces the bad ones at the very end.
        self._spare: Any = None
        worker = get_worker_info()
        self._name = "the stream" if worker is None else f"worker {worker.id}'s stream"
        channel.call(account.tally.start_pass, 0 if worker is None else worker.id)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._waiting:
            return self._waiting.popleft()
        skipped = 0
        latest: Judged | None = None
        while judged := self._read(latest):
            latest = sample, judgement = judged
            bad = self._rules.fault(judgement)
            if bad is None:
                # It clears no earlier fault, since one id may serve all the chunks of a text or a video.
                self._account.add_good(judgement)
                if self._spare is None and self._rules.training:
                    self._spare = copy_sample(sample)
                if not skipped:
                    return sample
                self._waiting.append(sample)
                break
            skipped += 1
            self._add_bad(name_by_sample(bad, sample), sample, judgement)

        if latest is not None:
            self._make_up_for(skipped, latest[1])
        if not self._waiting:
            # No good samples can now follow and outweigh a cluster of bad ones.
            self._account.stop_if_too_many(Judgement(), length=0)
            raise StopIteration
        return self._waiting.popleft()

    def _make_up_for(self, skipped: int, latest: Judgement) -> None:
        """Repeat the good sample that is waiting, or the spare one at the end of the stream, if this is training."""
        has_wrong_key = latest.lacks_label and not self._account.tally.good_reads
        if has_wrong_key or (self._rules.training and self._spare is None):
            raise self._account.error("skip_bad found a bad sample, and no good one to give in its place", latest)
        if self._rules.training:
            neighbour = self._waiting[0] if self._waiting else self._spare
            self._waiting.extendleft([copy_sample(neighbour) for _ in range(skipped)])
        self._account.report()

    def _read(self, previous: Judged | None) -> Judged | None:
        """Return the next sample, or None at the end. An exception is a bad sample only if the stream goes on."""
        position = next(self._positions)
        try:
            sample = next(self._samples)
        except StopIteration:
            if previous is None or previous[0] is not _FAILED or previous[1].error is None:
                return None
        except Exception as error:
            if inspect.isgenerator(self._samples) and not is_fault_of_the_process(error):
                self._advise(error)
                raise
            return _FAILED, self._rules.judge.judge_error(position, error)
        else:
            return sample, self._rules.judge.judge(position, sample)
        self._advise(previous[1].error)
        raise previous[1].error  # It may have cut the stream short, which must not pass in silence.

    def _advise(self, error: Exception) -> None:
        note = f"skip_bad cannot skip what ends a stream. {advise_on_ended_stream(self._account.dataset)}"
        if note not in vars(error).setdefault("__notes__", []):
            vars(error)["__notes__"].append(note)

    def _add_bad(self, bad: BadSample, sample: Any, judgement: Judgement) -> None:
        identity: Hashable = Unnamed(bad.source, bad.value)
        if (sample_id := own_id(sample)) is not None:  # A webdataset's keys may repeat in each shard.
            identity = sample_id, without_secrets(str(sample.get("__url__")))
        self._account.add_bad(identity, bad, f"sample {bad.sample} of {self._name}", judgement, is_replacement=False)
        self._account.stop_if_too_many(judgement, length=sys.maxsize)


class _ResumableCursor(_Cursor):
    """StatefulDataLoader saves its state. That is the inner iterator's own, unless a sample is waiting."""

    _empty_state: dict[str, Any] | None = None

    def state_dict(self) -> Any:
        methods = state_methods(self._samples)
        state = methods["state_dict"]() if methods else self._empty_state
        if not self._waiting:
            return state
        self._empty_state = {}  # From a worker, None would mean that the state has not changed.
        return {_WAITING: list(map(copy_sample, self._waiting)), "iterator": state}

    def load_state_dict(self, state: Any) -> None:
        if isinstance(state, dict) and _WAITING in state:
            self._waiting.extend(map(copy_sample, state[_WAITING]))
            self._empty_state = {}
            state = state["iterator"]
        if methods := state_methods(self._samples):
            methods["load_state_dict"](state)
