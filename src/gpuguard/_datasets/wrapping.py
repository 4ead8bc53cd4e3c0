"""Chooses the wrapper that checks a dataset's samples as they are read."""

from collections.abc import Sized
from typing import Any

from torch.utils.data import IterDataPipe

from .._diagnose.files.introspect import is_a
from .limits import SkipRules
from .reading import is_map_style
from .refilling import SkipBadDataset
from .streams import SkipBadSizedStream, SkipBadStream


def wrap(dataset: Any, rules: SkipRules) -> Any:
    if is_map_style(dataset, "skip_bad"):
        return SkipBadDataset(dataset, rules, wrap)
    if isinstance(dataset, IterDataPipe):
        raise TypeError(
            "skip_bad cannot wrap an IterDataPipe, since the DataLoader would no longer shard and seed it. Wrap what "
            "the pipe reads instead: IterableWrapper(gpuguard.skip_bad(samples, ...), deepcopy=False)."
        )
    if is_a(dataset, "webdataset.pipeline", "DataPipeline"):
        # As a stage of the pipeline, the check stays where it is when `to_tuple` or `batched` is chained after it.
        return dataset.compose(SkipBadStream(dataset, rules, wrap)._check)
    # A stream that leaves samples out no longer knows its length, and trainers cut their predictions to that length.
    knows_length = rules.training and isinstance(dataset, Sized)
    return (SkipBadSizedStream if knows_length else SkipBadStream)(dataset, rules, wrap)
