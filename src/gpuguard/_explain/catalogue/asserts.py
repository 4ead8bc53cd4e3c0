"""Device-side asserts, and what each of them means."""

import re

from ..error_evidence import Evidence
from .entry import Entry

#: Each pattern is matched against the asserted expression alone, since a kernel's signature may hold any word.
_MEANINGS = {
    r"n_classes|cur_target|target_k|target_idx": "a class label is out of range",
    r"input_val|target_val|^\*?input >= 0": "binary_cross_entropy got a NaN, or a value outside 0 to 1",
    r"num_weights|numrows|invalid_index|input\[emb\]": "an embedding id is out of range",
    r"^end >= begin": "the offsets of an embedding bag decrease",
    r"srcselectdimsize|vectorized gather": "an embedding id, or an index, is out of range",
    r"probability tensor|multinomial|\bp\d?(\.\w)? <= 1|\(val\b.*zero|^val >= zero|^sum > |\(sum, acczero|cumdist": (
        "a probability is NaN, infinite or out of range, or all of them are zero"
    ),
    r"^lambda >= 0": "a Poisson rate is negative or NaN",
    r"^idx_dim >= 0|^indexvalue >= 0|scatter add": (
        "an index of gather or scatter, or a label of one_hot, is out of range"
    ),
    r"sizes\[i\]|^dstindex(_\w+)? <|^idx\b.*\b(numel|self_dim_size|size)\b": "an index is out of range",
    r"srcsize": "masked_scatter's source has fewer values than its mask selects",
    r"outputimagesize": "an index of max_unpool is out of range",
    r"^repeat >= 0|cumsum_ptr": "repeat_interleave got a negative count or a wrong output_size",
    r"^index out of bounds: ": "an id, label or index is out of range inside a compiled graph",
}
#: The kernel of torch._assert_async, or one into which Inductor has compiled it. A program's message may hold any word.
#: Only Inductor's checks of indices and multinomial are known to assert in these kernels too.
_ASSERT_ASYNC = (
    r"(_assert_async|/c[a-z2-7]{51}\.py:\d)"
    r"(?!.*`(index out of bounds: |probability tensor contains|invalid multinomial))"
)


def _cause(evidence: Evidence) -> str:
    expression = re.search(r"assertion (?:failed: )?`+(.*?)(`|' failed|$)", evidence.text)
    for pattern, meaning in _MEANINGS.items():
        if expression and re.search(pattern, expression[1]):
            return f"A GPU kernel was given a value that it cannot accept. Here {meaning}."
    return (
        "An assertion failed in a GPU kernel. Either an operator was given a value out of range, or a check that the "
        "program makes itself has failed. The kernel's Assertion line tells which."
    )


ASSERT = Entry(
    "device-side assert",
    "device-side assert triggered|cudaerrorassert|cuda_error_assert",
    _cause,
    "",
    cupy_advice="CuPy's own indexing never asserts, so look at a RawKernel, an ElementwiseKernel or an extension.",
    fatal=True,
    asynchronous=True,
    from_a_bad_value=True,
)
#: Each GPU thread prints one such line, often long before the error is raised.
_ASSERTION_LINE = ASSERT._replace(
    phrases="assertion `|assertion failed: `",
    must_match=r"thread:? \[|` failed|device-side assertion `",
    printed=True,
    # Rust's assertions, and those of C code on the host, look much the same.
    must_not_match=rf"`left \S+ right`|^(?!.*thread:? \[).*\.(cc|cpp|c):\d|{_ASSERT_ASYNC}",
)
_PROGRAMS_OWN = _ASSERTION_LINE._replace(
    cause="A call of torch._assert_async found its condition false. That is a check which the program or one of its "
    "libraries makes on purpose, for example that the loss is finite.",
    advice="Search the code for the assertion's message, or for _assert_async. If neither is there, it may be torch's "
    "own check of an index, in index_put_ with accumulate=True.",
    must_match=_ASSERT_ASYNC,
    must_not_match="",
    from_a_bad_value=False,
)

#: Inductor's C++ kernels make the same check as its GPU kernels, and raise an ordinary exception.
_COMPILED_FOR_THE_CPU = Entry(
    "index out of bounds in compiled code",
    "index out of bounds:",
    "An id, label or index is out of range in code that torch.compile made for the CPU.",
    "",
    must_match=r"index out of bounds: (\S+ <= \S|[^:]{1,80} < \S)",
    must_not_match="assertion",
    from_a_bad_value=True,
)

ENTRIES = (ASSERT, _ASSERTION_LINE, _PROGRAMS_OWN, _COMPILED_FOR_THE_CPU)
