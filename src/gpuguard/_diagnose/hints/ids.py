"""Hints for the ids of an embedding table. Tokens, positions and categories need different cures."""

from ..._findings.out_of_range import OutOfRangeFinding
from ..labels.hint import Hint
from .common import POSITIONS, are_just_past_the_end

HINTS: tuple[Hint[OutOfRangeFinding], ...] = (
    Hint(
        "labels as input",
        lambda finding: finding.value == -100,
        "-100 marks masked labels. Were the labels passed as input, or masked in place on the input's tensor? Clone "
        "the ids before you mask them.",
    ),
    Hint(
        "negative id",
        lambda finding: finding.bad[0] < 0,
        "Ids count from 0 and do not wrap around, even with padding_idx=-1. If {value} marks padding or an unknown "
        "category, give it a row of its own and use that row's number. If not, look for an offset that was "
        "subtracted, or an integer type too small to hold the ids. {skip_bad}",
    ),
    Hint(
        "one row",
        lambda finding: finding.size <= 1,
        "A table of fewer than two rows tells no ids apart, so its size is probably wrong. num_embeddings, the first "
        "argument of nn.Embedding, must be above the largest id. Only a table of token types has one row on purpose, "
        "and then you must leave out token_type_ids.",
    ),
    POSITIONS,
    Hint(
        "just past the end",
        are_just_past_the_end,
        "Id {value} is just past the end. If tokens were added to the tokenizer, resize the table to match, as with "
        "model.resize_token_embeddings(len(tokenizer)). If it is a real category, or the ids count from 1, size the "
        "table by the largest id plus 1. If it is a position, the sequence is too long for the table.",
    ),
    Hint(
        "far past the end",
        lambda finding: True,
        "Id {largest} is far past the end. If the ids are tokens, check that the tokenizer belongs to this model. If "
        "they are codes with gaps, map them to 0..{high}. Enlarge the table only if the id is not corrupt. {skip_bad}",
    ),
)
