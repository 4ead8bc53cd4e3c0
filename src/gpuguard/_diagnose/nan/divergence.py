"""Guesses whether a run diverged, from the losses before the bad one."""

from collections.abc import Iterable

from ..._findings.non_finite import NonFiniteFinding
from .origin import Step

_HINT = (
    "A loss that grows like this usually means that the learning rate is too high. Go back to an earlier checkpoint, "
    "and lower the learning rate, warm it up or clip the gradients."
)

#: A healthy loss is noisy, and may come close to 0, but it does not grow so many times over.
_GROWTH = 1000
_MOST_SHOWN = 5


def growing_losses(history: Iterable[float]) -> tuple[float, ...]:
    """Return the last few losses if they are far above the earliest that are remembered, and else none."""
    losses = tuple(history)
    if len(losses) < 2:
        return ()
    # Two models that train in turn may have losses of quite different sizes, so the baseline includes both.
    baseline = losses[: min(max(2, len(losses) // 4), len(losses) - 1)]
    latest = max(map(abs, losses[-2:]))
    has_grown = latest > _GROWTH * max(1, *map(abs, baseline))
    # A loss that jumped and then stayed level is that of another task, or of another model.
    is_growing = latest > 2 * max(map(abs, losses[-2 * _MOST_SHOWN : -_MOST_SHOWN]), default=0)
    return losses[-_MOST_SHOWN:] if has_grown and is_growing else ()


def with_divergence(finding: NonFiniteFinding, step: Step) -> NonFiniteFinding:
    """Whichever batch came next would have overflowed, so the finding loses its sample."""
    losses = ", ".join(f"{loss:.3g}" for loss in growing_losses(step.history.finite_losses))
    losses += " in the steps before, times GradScaler's scale" if step.loss.may_be_scaled else " in the steps before"
    began = " ".join(filter(None, ["The run diverged.", finding.began]))
    return finding._replace(began=began, losses=losses, position=None, sample=None, hint=_HINT)
