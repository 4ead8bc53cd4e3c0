"""Hints for the ids of an embedding table. Tokens, positions and categories need different cures."""

from ..._findings import kinds
from ..._findings.out_of_range import OutOfRangeFinding
from ..labels.hint import Hint, first_that_fits
from .common import are_just_past_the_end, counts_up_from, fields_of, holds_token_ids, is_one_past_the_end
from .earlier_batches import describe_clean_run, has_run_clean

KINDS = (kinds.ID,)

# A smaller table is no vocabulary, not even one of single characters.
_FEWEST_TOKENS = 28


def _may_be_text(finding: OutOfRangeFinding) -> bool:
    """Return True if a table that is large enough for a vocabulary got a batch of sequences."""
    is_batch_of_sequences = len(finding.shape) >= 2 and finding.shape[-1] > 1
    return holds_token_ids(finding) or (is_batch_of_sequences and finding.size >= _FEWEST_TOKENS)


def _may_be_generating(finding: OutOfRangeFinding) -> bool:
    """Return True if the table got one id for each sequence, which is the first that it lacks."""
    return finding.shape[-1:] == (1,) and is_one_past_the_end(finding)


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
        "one row",
        lambda finding: finding.size <= 1,
        "A table of fewer than two rows tells no ids apart, so its size is probably wrong. num_embeddings, the first "
        "argument of nn.Embedding, must be above the largest id. Only a table of token types has one row on purpose, "
        "and then you must leave out token_type_ids.",
    ),
    Hint(
        "offset positions",
        lambda finding: not holds_token_ids(finding) and counts_up_from(finding) == 2,
        "These look like positions that start at 2, as RoBERTa's do, so the sequence is too long: the position table "
        "fits {size_minus_2} tokens. Truncate the input.",
    ),
    Hint(
        "counting ids",
        lambda finding: not holds_token_ids(finding) and counts_up_from(finding) in (0, 1),
        "The ids seem to count up. If they are positions, the sequence is longer than the position table allows: "
        "truncate it to {column}. If they list every category, id {largest} needs {needed} rows.",
    ),
    Hint(
        "added tokens",
        lambda finding: _may_be_text(finding) and are_just_past_the_end(finding),
        "Id {value} is just past the end. If tokens were added to the tokenizer, resize the table to match, as with "
        "model.resize_token_embeddings(len(tokenizer)). If not, check that it is this model's tokenizer, or for "
        "categories, that the table has a row for each.",
    ),
    Hint(
        "larger vocabulary",
        holds_token_ids,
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
