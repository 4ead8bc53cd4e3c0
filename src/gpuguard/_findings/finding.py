"""What gpuguard hands to programs: one finding, as plain data."""

import dataclasses
import math
from time import time as now
from typing import Any, Literal, Self

from .._torch.ranks import rank_number

FindingKind = Literal["out_of_range", "non_finite", "bad_sample", "error"]
Outcome = Literal["raised", "reported", "tolerated", "skipped"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Finding:
    """Something that gpuguard found. Apart from `message` and `hint`, each field holds a fact or None.

    Attributes:
        kind: "out_of_range", "non_finite", "bad_sample" (from `skip_bad`), or "error" for one that was explained.
        outcome: "raised", "reported" (printed, and the job went on), "tolerated" or "skipped".
        message: The text that a person is shown.
        hint: The likely cause, which is best effort.
        op: The function that got the value, or in which the NaN began.
        value: The bad value.
        module: The name in the model of the module that ran it.
        filename, lineno: The innermost line outside torch.
        step: The number of the backward pass, from 1.
        sample: The index in the loader's dataset, or for a skip in the dataset that `skip_bad` was given.
        source: That sample's file.
        dataset: The dataset's class and length, as text.
        candidates: The indices that may be at fault, where `sample` is None.
        rank: The process's rank in a distributed job.
        time: Seconds since the epoch.
    """

    __module__ = "gpuguard"

    kind: FindingKind
    outcome: Outcome
    message: str
    hint: str | None = None
    op: str | None = None
    value: float | None = None
    module: str | None = None
    filename: str | None = None
    lineno: int | None = None
    step: int | None = None
    sample: int | None = None
    source: str | None = None
    dataset: str | None = None
    candidates: tuple[int, ...] | None = None
    rank: int | None = dataclasses.field(default_factory=rank_number)
    time: float = dataclasses.field(default_factory=now)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields in a form that strict JSON accepts. A `value` that is not finite becomes text, as "nan"."""
        fields = dict(vars(self))
        if self.value is not None and not math.isfinite(self.value):
            fields["value"] = str(self.value)
        if self.candidates is not None:
            fields["candidates"] = list(self.candidates)
        return fields

    @classmethod
    def _from_dict(cls, fields: dict[str, Any]) -> Self:
        """Undo `to_dict`. Unknown fields are left out, so that a later release may add some to the same format."""
        known = {name: value for name, value in fields.items() if name in cls.__dataclass_fields__}
        if isinstance(known.get("value"), str):
            known["value"] = float(known["value"])
        if known.get("candidates") is not None:
            known["candidates"] = tuple(known["candidates"])
        known.setdefault("rank", None)
        return cls(**known)
