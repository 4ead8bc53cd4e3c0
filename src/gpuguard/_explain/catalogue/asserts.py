"""Device-side asserts, and what each of them means."""

import re
from typing import NamedTuple

from ..error_evidence import Evidence
from .entry import Entry, Rerun


class Assertion(NamedTuple):
    #: It is matched against the asserted expression alone, since a kernel's signature may hold any word.
    pattern: str
    #: The groups of checks whose operators make this assertion. It is None for compiled code, where any of them can.
    groups: str | None
    meaning: str


ASSERTIONS = (
    Assertion(r"n_classes|cur_target|target_k|target_idx", "losses", "a class label is out of range"),
    Assertion(
        r"input_val|target_val|^\*?input >= 0", "losses", "binary_cross_entropy got a NaN, or a value outside 0 to 1"
    ),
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


def _is_assert_async(evidence: Evidence) -> bool:
    """Recognise its own kernel, or a kernel into which Inductor has compiled it beside its own checks of indices."""
    return bool(re.search(r"_assert_async|/c[a-z2-7]{51}\.py:\d(?!.*`index out of bounds: )", evidence.text))


def matching_assertions(evidence: Evidence) -> list[Assertion]:
    """Return the rows that fit the expression that the line asserts. A known expression fits exactly one."""
    expression = re.search(r"assertion (?:failed: )?`+(.*?)(`|' failed|$)", evidence.text)
    if expression is None:
        return []
    # The message of a program's own check may hold any word. Of torch's operators, only multinomial passes one.
    if _is_assert_async(evidence) and not re.match("probability tensor contains|invalid multinomial", expression[1]):
        return []
    return [assertion for assertion in ASSERTIONS if re.search(assertion.pattern, expression[1])]


def _cause(evidence: Evidence) -> str:
    assertions = matching_assertions(evidence)
    if assertions:
        return f"A GPU kernel was given a value that it cannot accept. Here {assertions[0].meaning}."
    if _is_assert_async(evidence):
        return (
            "A call of torch._assert_async found its condition false. That is a check which the program or one of its "
            "libraries makes on purpose, for example that the loss is finite."
        )
    return (
        "An assertion failed in a GPU kernel. Either an operator was given a value out of range, or a check that the "
        "program makes itself has failed. The kernel's Assertion line tells which."
    )


def _advice(evidence: Evidence) -> str:
    if not _is_assert_async(evidence) or matching_assertions(evidence):
        return ""
    if "input[0] != 0" in evidence.text:
        return (
            "It has no message, so search the code for _assert_async. If there is none, it was torch's own check of "
            "an index, in index_put_ with accumulate=True."
        )
    return "Search the code for the assertion's message, to see what was checked."


def _rerun(evidence: Evidence) -> Rerun:
    assertions = matching_assertions(evidence)
    if not assertions:
        return Rerun(names_the_value=not _is_assert_async(evidence))
    groups = assertions[0].groups
    if groups is None:
        return Rerun(names_the_value=True, compiled=True)
    return Rerun(names_the_value=True, groups=tuple(groups.split()))


ASSERT = Entry(
    "device-side assert",
    "device-side assert triggered|cudaerrorassert|cuda_error_assert",
    _cause,
    _advice,
    cupy_advice="CuPy's own indexing never asserts, so look at a RawKernel, an ElementwiseKernel or an extension.",
    fatal=True,
    asynchronous=True,
    rerun=_rerun,
)
#: Each GPU thread prints one such line, often long before the error is raised.
ASSERTION_LINE = ASSERT._replace(
    phrases="assertion `|assertion failed: `",
    must_match=r"thread:? \[|` failed|device-side assertion `",
    printed=True,
    # Rust's assertions, and those of C code on the host, look much the same.
    must_not_match=r"`left \S+ right`|^(?!.*thread:? \[).*\.(cc|cpp|c):\d",
)

#: Inductor's C++ kernels make the same check as its GPU kernels, and raise an ordinary exception.
_COMPILED_FOR_THE_CPU = Entry(
    "index out of bounds in compiled code",
    "index out of bounds:",
    "An id, label or index is out of range in code that torch.compile made for the CPU.",
    "",
    must_match=r"index out of bounds: (\S+ <= \S|[^:]{1,80} < \S)",
    must_not_match="assertion",
    rerun=lambda evidence: Rerun(names_the_value=True, compiled=True, on_the_cpu=True),
)

ENTRIES = (ASSERT, ASSERTION_LINE, _COMPILED_FOR_THE_CPU)
