"""Remembers how the last steps went, so that a run of bad losses is one finding."""

from typing import NamedTuple

from torch import Tensor

from .._cuda.devices import syncs_allowed
from .._diagnose.nan.origin import LastStep
from .._torch.unobserved import unobserved
from .loss_reading import adds_to_bad_gradients, has_no_targets, last_parameter


class BadLoss(NamedTuple):
    #: Stands for the model. It is an id, because `module.to()` may refuse a parameter that has a weak reference.
    model: int | None
    #: Whether every target was ignored, which does the weights no harm.
    is_harmless: bool
    #: False if it is part of a run that has been reported.
    is_news: bool
    last_step: LastStep


class LossHistory:
    def __init__(self) -> None:
        self.last_step = LastStep.NONE
        #: The models whose losses are in the current run of bad ones. None stands for any.
        self._models_in_run: set[int | None] = set()
        self._has_seen_harmless = False

    def note_finite_loss(self, loss: Tensor) -> None:
        if self._models_in_run:
            with unobserved(), syncs_allowed(loss.device):
                if adds_to_bad_gradients(loss):
                    return
            self._models_in_run.clear()
        self.last_step = LastStep.LOSS_WAS_FINITE

    def note_unread_loss(self) -> None:
        if self.last_step in (LastStep.NONE, LastStep.GRADIENTS_WERE_FINITE):
            self.last_step = LastStep.LOSS_WAS_FINITE  # If it was not, we shall hear of it before the next search.

    def note_finite_gradients(self) -> None:
        self.last_step = LastStep.GRADIENTS_WERE_FINITE

    def judge(self, loss: Tensor) -> BadLoss:
        """Say what a bad loss is, before any search."""
        with unobserved(), syncs_allowed(loss.device):
            parameter = last_parameter(loss)
            is_harmless = has_no_targets(loss)
        model = None if parameter is None else id(parameter)
        is_in_run = bool(self._models_in_run & {model, None})
        # Batches without targets must not use up the few findings that a job prints.
        is_news = not is_in_run and not (is_harmless and self._has_seen_harmless)
        is_other_model = bool(self._models_in_run) and not is_in_run
        return BadLoss(model, is_harmless, is_news, LastStep.NONE if is_other_model else self.last_step)

    def note_finding(self, bad: BadLoss | None) -> None:
        """Begin a run. `bad` is None for a loss that was read too late for its graph to be seen."""
        if bad is not None and bad.is_harmless:
            self._has_seen_harmless = True
            return
        self._models_in_run.add(None if bad is None else bad.model)
        self.last_step = LastStep.AN_EARLIER_LOSS_WAS_BAD
