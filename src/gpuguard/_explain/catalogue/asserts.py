"""Device-side asserts, and what each of them means."""

import re
from typing import NamedTuple

from ..._notes import install_call as rerun
from ..error_evidence import Evidence
from .entry import Entry


class Assertion(NamedTuple):
    #: For the asserted expression alone, since a kernel's signature may hold any word.
    pattern: str
    #: The groups of checks whose operators run into it. None for Inductor's, which any of them may become.
    groups: str | None
    meaning: str


ASSERTIONS = (
    Assertion(r"n_classes|cur_target|target_k|target_idx", "losses", "a class label is out of range"),
    Assertion(r"input_val|target_val|^\*?input >= 0", "losses", "binary_cross_entropy got a value outside 0 to 1"),
    Assertion(r"num_weights|numrows|invalid_index|input\[emb\]", "embeddings", "an embedding id is out of range"),
    Assertion(r"^end >= begin", "embeddings", "the offsets of an embedding bag decrease"),
    Assertion(r"srcselectdimsize", "embeddings indexing", "an embedding id, or an index, is out of range"),
    Assertion(r"vectorized gather", "embeddings gather indexing", "an embedding id, or an index, is out of range"),
    Assertion(
        r"probability tensor|multinomial|\bp\d?(\.\w)? <= 1|\(val\b.*zero|^val >= zero|^sum > |\(sum, acczero|cumdist",
        "sampling",
        "a probability is NaN, infinite or out of range, or all of them are zero",
    ),
    Assertion(r"^lambda >= 0", "sampling", "a Poisson rate is negative or NaN"),
    Assertion(
        r"^idx_dim >= 0|^indexvalue >= 0|scatter add",
        "gather",
        "an index of gather or scatter, or a label of one_hot, is out of range",
    ),
    Assertion(
        r"sizes\[i\]|^dstindex(_\w+)? <|^idx\b.*\b(numel|self_dim_size|size)\b", "indexing", "an index is out of range"
    ),
    Assertion(r"srcsize", "indexing", "masked_scatter's source has fewer values than its mask selects"),
    Assertion(r"outputimagesize", "indexing", "an index of max_unpool is out of range"),
    Assertion(r"^repeat >= 0|cumsum_ptr", "indexing", "repeat_interleave got a negative count or a wrong output_size"),
    Assertion(r"^index out of bounds: ", None, "an id, label or index is out of range inside a compiled graph"),
)


def assertions(evidence: Evidence) -> list[Assertion]:
    """Those that fit: one, or none."""
    found = re.search(r"assertion (?:failed: )?`+(.*?)(`|' failed|$)", evidence.text)
    return [each for each in ASSERTIONS if found and re.search(each.pattern, found[1])]


def _cause(evidence: Evidence) -> str:
    general = "A GPU kernel was given a value that it cannot accept"
    for assertion in assertions(evidence):
        return f"{general}. Here {assertion.meaning}."
    return f"{general}: usually a label, index or probability out of range."


def _rerun(evidence: Evidence) -> str:
    for assertion in assertions(evidence):
        if assertion.groups is None:
            return rerun.to_name_the_value(evidence, compiled=True)
        return rerun.to_name_the_value(evidence, assertion.groups.split())
    return rerun.to_name_the_value(evidence)


ASSERT = Entry(
    "device-side assert",
    "device-side assert triggered|cudaerrorassert|cuda_error_assert",
    _cause,
    "",
    fatal=True,
    late=True,
    rerun=_rerun,
)
#: Each GPU thread prints one such line, often long before the error is raised.
ASSERTION_LINE = ASSERT._replace(
    spellings="assertion `|assertion failed: `",
    near=r"thread:? \[|` failed|device-side assertion `",
    printed=True,
    unless=r"`left \S+ right`|^(?!.*thread:? \[).*\.(cc|cpp|c):\d",  # Rust's, and the host's
)

ENTRIES = (ASSERT, ASSERTION_LINE)
