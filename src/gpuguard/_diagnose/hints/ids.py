"""Hints for the ids of an embedding table. Tokens, positions and categories need different cures."""

import re

from ..._findings import kinds
from ..._findings.out_of_range import OutOfRangeFinding
from ..labels.hint import Hint, first_that_fits
from .common import are_just_past_the_end, counts_up_from, fields_of, is_one_past_the_end, words_of
from .earlier_batches import describe_clean_run, has_run_clean

KINDS = (kinds.ID,)

# What a table holds, by the words of its name. The first match counts, since token_type_embeddings holds no tokens.
_CONTENTS = {
    "types": re.compile(r"\b(token type|segment)s?\b"),
    "positions": re.compile(r"\b(wpe|pos|position(s|al)?)\b"),
    "tokens": re.compile(r"\b(wte|toks?|tokens?|words?|vocab|text)\b"),
}
# A name such as encoder_embedding would suit any table.
_GENERIC_NAME = re.compile(r"(\b(emb\w*|(en|de)coder|src|tgt|in|input|shared|table|layer|model|net|\d+)\b| )*")


def _contents(finding: OutOfRangeFinding) -> str | None:
    """Return what the module's name says that the table holds: a key of `_CONTENTS`, "other", or None for no clue."""
    name = (finding.call.module or "").rpartition(".")[2]
    words = words_of(name)
    for contents, pattern in _CONTENTS.items():
        if pattern.search(words):
            return contents
    is_class_of_model = name[:1].isupper()
    return None if is_class_of_model or _GENERIC_NAME.fullmatch(words) else "other"


def _may_be_text(finding: OutOfRangeFinding) -> bool:
    """Return True if a table with no telling name got a batch of sequences."""
    return _contents(finding) is None and len(finding.shape) >= 2 and finding.shape[-1] > 1


def _may_be_generating(finding: OutOfRangeFinding) -> bool:
    """Return True if a table with no telling name got one id for each sequence, which is the first that it lacks."""
    return _contents(finding) is None and finding.shape[-1:] == (1,) and is_one_past_the_end(finding)


def _has_zero(finding: OutOfRangeFinding) -> bool:
    return finding.good is not None and finding.good[0] == 0


HINTS: tuple[Hint[OutOfRangeFinding], ...] = (
    Hint(
        "labels as input",
        lambda finding: finding.value == -100,
        "-100 marks masked labels. Were the labels passed as input, or masked in place on the input's tensor? Clone "
        "the ids before you mask them.",
    ),
    Hint(
        "negative padding",
        lambda finding: finding.value == -1,
        "Ids do not wrap around, even with padding_idx=-1. If -1 marks padding or an unknown category, give it a row "
        "of its own and use that row's number. {skip_bad}",
    ),
    Hint(
        "negative id",
        lambda finding: finding.bad[0] < 0,
        "Ids count from 0. Look for an offset that was subtracted, or an integer type too small to hold them. "
        "{skip_bad}",
    ),
    Hint(
        "token types",
        lambda finding: _contents(finding) == "types",
        "If this table holds token types, the model knows only {size}, and the input has more. Leave out "
        "token_type_ids, or use the model's own tokenizer.",
    ),
    Hint(
        "one row",
        lambda finding: finding.size <= 1,
        "A table of fewer than two rows tells no ids apart, so its size is probably wrong. num_embeddings, the first "
        "argument of nn.Embedding, must be above the largest id. Only a table of token types has one row on purpose, "
        "and then you must leave out token_type_ids.",
    ),
    Hint(
        "offset positions",
        lambda finding: _contents(finding) in ("positions", None) and counts_up_from(finding) == 2,
        "These look like positions that start at 2, as RoBERTa's do, so the sequence is too long: the position table "
        "fits {size_minus_2} tokens. Truncate the input.",
    ),
    Hint(
        "positions",
        lambda finding: _contents(finding) == "positions",
        "If these are positions in a sequence, it is longer than this position table of {size} rows allows. Truncate "
        "the input, and count any tokens that are generated. If they are coordinates or tags, scale or map them to "
        "0..{high}.",
    ),
    Hint(
        "counting ids",
        lambda finding: _contents(finding) is None and counts_up_from(finding) in (0, 1),
        "The ids seem to count up. If they are positions, the sequence is longer than the position table allows: "
        "truncate it to {column}. If they list every category, id {largest} needs {needed} rows.",
    ),
    Hint(
        "added tokens",
        lambda finding: _contents(finding) == "tokens" and are_just_past_the_end(finding),
        "Id {value} is just past the end. If tokens were added to the tokenizer, resize the table to match, as with "
        "model.resize_token_embeddings(len(tokenizer)). If not, check that it is this model's tokenizer.",
    ),
    Hint(
        "larger vocabulary",
        lambda finding: _contents(finding) == "tokens",
        "Id {largest} is far past the end, so check that the tokenizer belongs to this model. Resize the table only "
        "if you added these tokens yourself, or train from scratch. {skip_bad}",
    ),
    Hint(
        "corrupt id",
        lambda finding: has_run_clean(finding) and not are_just_past_the_end(finding),
        "Since {were_clean}, look at this batch's data first: id {value} may be corrupt, or come from another "
        "tokenizer or list of categories. Enlarge the table only if it is real. {skip_bad}",
    ),
    Hint(
        "tokens or codes",
        _may_be_text,
        "If these are tokens, the tokenizer is larger than the table: it is another model's, or tokens were added "
        "and the table was not resized. If they are categories, they start above 0 or one is new.",
    ),
    Hint(
        "one id at a time",
        _may_be_generating,
        "Id {value} is one past the end. If it is a position, generation has outrun the position table: generate fewer "
        "tokens. If it is a token that was added or a new category, the table needs {needed} rows.",
    ),
    Hint(
        "codes from 1",
        lambda finding: is_one_past_the_end(finding) and not _has_zero(finding) and not has_run_clean(finding),
        "Id {value} is one past the end. Either the codes start at 1, or this is a category that was unseen when the "
        "table was sized. A table of {needed} rows holds both.",
    ),
    Hint(
        "unseen category",
        are_just_past_the_end,
        "This may be a category that was unseen when the table was sized, or a corrupt id. If it is real, map unseen "
        "ones to a row that is kept for them, or size the table by the largest id plus 1. {skip_bad}",
    ),
    Hint(
        "raw codes",
        lambda finding: True,
        "Either the ids are codes with gaps, which must be mapped to 0..{high}, or the table was sized for a smaller "
        "vocabulary: id {largest} needs {needed} rows.",
    ),
)


def hint_for(finding: OutOfRangeFinding) -> str | None:
    """Return the hint for the ids of an embedding table."""
    column = finding.position[-1] if finding.position else 0
    fields = fields_of(finding) | {"column": column, "were_clean": describe_clean_run(finding)}
    return first_that_fits(HINTS, finding, fields)
