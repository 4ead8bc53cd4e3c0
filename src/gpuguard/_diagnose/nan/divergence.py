"""Guesses whether a run diverged, from the losses before the bad one."""

from collections.abc import Sequence

HINT = (
    "A loss that grows like this usually means that the learning rate is too high. Go back to an earlier checkpoint, "
    "and lower the learning rate, warm it up or clip the gradients."
)

#: A healthy loss is noisy, and may come close to 0, but it does not grow so many times over.
_GROWTH = 1000
_MOST_SHOWN = 5


def growing_losses(losses: Sequence[float]) -> tuple[float, ...]:
    """Return the last few losses if they are far above the earliest that are remembered, and else none."""
    if len(losses) < 2:
        return ()
    # Two models that train in turn may have losses of quite different sizes, so the baseline includes both.
    baseline = losses[: min(max(2, len(losses) // 4), len(losses) - 1)]
    has_grown = max(map(abs, losses[-2:])) > _GROWTH * max(1, *map(abs, baseline))
    return tuple(losses[-_MOST_SHOWN:]) if has_grown else ()
