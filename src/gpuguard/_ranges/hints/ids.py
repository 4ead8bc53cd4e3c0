"""Hints for the ids of an embedding table. Tokens, positions and categories need different cures."""

import re

from ..._report import kinds as roles
from ..._report.out_of_range import Finding
from ..._where import frames as places
from .common import Hint, all_bad_are, counts_up_from, has_run_clean, has_zero, is_one_past

# By the words of the table's name. The first that fits counts: token_type_embeddings holds no tokens.
_KINDS = {
    "types": re.compile(r"\b(token type|segment)s?\b"),
    "positions": re.compile(r"\b(wpe|pos|position(s|al)?)\b"),
    "tokens": re.compile(r"\b(wte|toks?|tokens?|words?|vocab|text)\b"),
}
_SAYS_NOTHING = re.compile(r"(\b(emb\w*|(en|de)coder|src|tgt|in|input|shared|table|layer|model|net|\d+)\b| )*")


def covers(found: Finding) -> bool:
    return found.role is roles.ID


def _words(code: str) -> str:
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", code)).lower()


def _kind(found: Finding) -> str | None:
    """What the table holds: a key of _KINDS, "other" if its name says something else, or None."""
    own_name = (found.site.module or "").rpartition(".")[2]
    name = _words(own_name)
    if kind := next((kind for kind, words in _KINDS.items() if words.search(name)), None):
        return kind
    if not own_name[:1].isupper() and not _SAYS_NOTHING.fullmatch(name):  # a class names the model, not the table
        return "other"
    # The line often names the table, but it may call several.
    called = re.findall(r"(\w+)\(", places.source(found.site.place))
    kinds = {next((kind for kind, words in _KINDS.items() if words.search(_words(each))), None) for each in called}
    return kinds.pop() if len(kinds) == 1 else None


def _may_be_text(found: Finding) -> bool:
    return _kind(found) is None and len(found.shape) >= 2 and found.shape[-1] > 1


def _are_just_past(found: Finding) -> bool:
    return found.bad[1] - found.size < max(4, found.size / 100)


def _are_positions(found: Finding) -> bool:
    """A table called `pos` may hold parts of speech, so its ids must also count up, if enough of them are known."""
    length = found.shape[-1] if found.shape else 1
    cannot_tell = length == 1 or (found.survey is None and length > found.size)  # generation looks up one at a time
    return _kind(found) == "positions" and (cannot_tell or counts_up_from(found) is not None)


HINTS = (
    Hint(
        "labels as input",
        lambda f: f.value == -100,
        "-100 marks masked labels. Were the labels passed as input, or masked in place on the input's tensor? Clone "
        "the ids before you mask them.",
    ),
    Hint(
        "negative padding",
        lambda f: f.value == -1,
        "Ids do not wrap around, even with padding_idx=-1. If -1 marks padding or an unknown category, give it a row "
        "of its own and use that row's number.",
    ),
    Hint(
        "negative id",
        lambda f: f.bad[0] < 0,
        "Ids count from 0. Look for an offset that was subtracted, or an integer type too small to hold them.",
    ),
    Hint(
        "token types",
        lambda f: _kind(f) == "types" or (_kind(f) is None and f.size == 1 and all_bad_are(f, 1)),
        "If this table holds token types, the model knows only {size}, and the input has more. Leave out "
        "token_type_ids, or use the model's own tokenizer.",
    ),
    Hint(
        "offset positions",
        lambda f: _kind(f) in ("positions", None) and counts_up_from(f) == 2,
        "These look like positions that start at 2, as RoBERTa's do, so the sequence is too long: the position table "
        "fits {usable} tokens. Truncate the input.",
    ),
    Hint(
        "positions",
        _are_positions,
        "The sequence is longer than this position table of {size} rows allows. Truncate the input, and count any "
        "tokens that are generated.",
    ),
    Hint(
        "perhaps positions",
        lambda f: _kind(f) == "positions",
        "If this table holds positions, the sequence is longer than its {size} rows allow: truncate the input. If it "
        "holds coordinates or tags, they must be scaled or mapped to 0..{high}.",
    ),
    Hint(
        "counting ids",
        lambda f: _kind(f) is None and counts_up_from(f) in (0, 1),
        "The ids seem to count up. If they are positions, the sequence is longer than the position table allows: "
        "truncate it to {column}. If they list every category, id {largest} needs {needed} rows.",
    ),
    Hint(
        "added tokens",
        lambda f: _kind(f) == "tokens" and _are_just_past(f),
        "Id {value} is just past the end. If tokens were added to the tokenizer, resize the table to match, as with "
        "model.resize_token_embeddings(len(tokenizer)). If not, check that it is this model's tokenizer.",
    ),
    Hint(
        "larger vocabulary",
        lambda f: _kind(f) == "tokens",
        "Id {largest} is far past the end, so check that the tokenizer belongs to this model. Resize the table only "
        "if you added these tokens yourself, or train from scratch.",
    ),
    Hint(
        "tokens or codes",
        _may_be_text,
        "If these are tokens, the tokenizer is larger than the table: it is another model's, or tokens were added "
        "and the table was not resized. If they are categories, they start above 0 or one is new.",
    ),
    Hint(
        "codes from 1",
        lambda f: is_one_past(f) and not has_zero(f),
        "Id {value} is one past the end. Either the codes start at 1, or this is a category that was unseen when the "
        "table was sized. A table of {needed} rows holds both.",
    ),
    Hint(
        "unseen category",
        lambda f: _are_just_past(f) or has_run_clean(f),
        "This may be a category that was unseen when the table was sized, or a corrupt id. If it is real, map unseen "
        "ones to a row that is kept for them, or size the table by the largest id plus 1.",
    ),
    Hint(
        "raw codes",
        lambda f: True,
        "Either the ids are codes with gaps, which must be mapped to 0..{high}, or the table was sized for a smaller "
        "vocabulary: id {largest} needs {needed} rows.",
    ),
)
