"""Hints for the ids of an embedding table. Tokens, positions and categories need different cures."""

from ..._findings.out_of_range import OutOfRangeFinding
from ..labels.hint import Hint
from .common import POSITIONS, are_just_past_the_end, holds_token_ids


def _may_be_text(finding: OutOfRangeFinding) -> bool:
    """Return True if the table got a batch of sequences. One of two rows holds token types, and no vocabulary."""
    is_batch_of_sequences = len(finding.shape) >= 2 and finding.shape[-1] > 1
    return holds_token_ids(finding) or (is_batch_of_sequences and finding.size > 2)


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
    *POSITIONS,
    Hint(
        "added tokens",
        lambda finding: _may_be_text(finding) and are_just_past_the_end(finding),
        "Id {value} is just past the end. If tokens were added to the tokenizer, resize the table to match, as with "
        "model.resize_token_embeddings(len(tokenizer)). If not, check that it is this model's tokenizer, or for "
        "categories, that the table has a row for each.",
    ),
    Hint(
        "larger vocabulary",
        _may_be_text,
        "Id {largest} is far past the end. If the ids are tokens, check that the tokenizer belongs to this model. "
        "Resize the table only if you added these tokens yourself, or train from scratch. {skip_bad}",
    ),
    Hint(
        "unseen category",
        are_just_past_the_end,
        "Id {value} is just past the end. If it is a real category, or the ids count from 1, size the table by the "
        "largest id plus 1. If it is a position, the sequence has outgrown the table.",
    ),
    Hint(
        "raw codes",
        lambda finding: True,
        "Either the ids are codes with gaps, which must be mapped to 0..{high}, or id {largest} is corrupt, or it is "
        "real and needs {needed} rows. {skip_bad}",
    ),
)
