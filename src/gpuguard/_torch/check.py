"""One check, from an operator's operands to an error: by the kernel if possible, else by plain torch."""

import functools
from collections.abc import Hashable, Sequence
from types import ModuleType
from typing import Any, Protocol

import torch

from .. import _cuda, _state
from .._checks import message
from .._checks.finding import Finding, Site
from .._errors import OutOfRangeError
from . import callsite, late, reference
from .private import DisableTorchFunction, argument_names
from .rules import Operand, Operands, Rule


class Origin(Protocol):
    """Whatever knows where a check came from. It is asked only when there is something to report."""

    asserts: bool

    def token(self, operands: Operands) -> tuple[int, Operands]:
        """The call site's number, for a check that nobody waits for, and the operands as passed."""

    def describe(self, operand: Operand, args: Sequence[Any]) -> tuple[Site, Operand, str]:
        """The call site, the operand as passed, and the text that lists the call's tensors."""


class Caller:
    """The origin of an eager call: the user's frame on the stack."""

    def __init__(self, name: str, rule: Rule, overload: Any = None) -> None:
        self.name, self.rule, self.asserts, self._overload = name, rule, rule.asserts, overload

    def token(self, operands: Operands) -> tuple[int, Operands]:
        stack = user, public = callsite.frames(own=4)
        code = user and user.f_code
        # By id, because hashing a code object hashes all of its contents.
        key: Hashable = (self.name, id(code), user and user.f_lasti, id(public and public.f_code))
        token = late.tokens.get(key)
        if token is None:
            op = callsite.op_name(self.name, operands[0], stack)
            # One line may run many modules, so naming the first would mislead.
            token = late.remember(key, callsite.site(op, user, with_module=False), code)
        if self.rule.reshaped:
            operands = [callsite.as_passed(operand, public) for operand in operands]
        return token, operands

    def describe(self, operand: Operand, args: Sequence[Any]) -> tuple[Site, Operand, str]:
        stack = user, public = callsite.frames()
        names = argument_names(self._overload) if self._overload else [operand[0].argument]
        return (
            callsite.site(callsite.op_name(self.name, operand, stack), user),
            callsite.as_passed(operand, public) if self.rule.reshaped else operand,
            callsite.describe_tensors(zip(names, args, strict=False), public),
        )


def diagnose(operands: Operands, origin: Origin, args: Sequence[Any]) -> Finding | None:
    with DisableTorchFunction():
        for operand in operands:
            if operand[1].layout is torch.strided and not reference.is_clean(operand):
                site, operand, tensors = origin.describe(operand, args)
                role, tensor, low, high, ignored = operand
                if found := reference.examine(operand):
                    value, position, survey = found
                    shape, tensors = tuple(tensor.shape), f"{tensors}, {tensor.device}"
                    return Finding(site, role, value, position, shape, low, high, ignored, tensors, survey)
    return None


@functools.cache
def kernel() -> ModuleType | None:
    """Imported at first use, since only a CUDA build of torch has the names it needs."""
    try:
        if torch.version.hip:
            raise ImportError("it is CUDA code, and this is a ROCm build of torch")
        from . import fused
    except ImportError as error:
        _cuda.give_up(error)
        return None
    return fused


def passes_kernel(operands: Operands, device: int) -> bool:
    fused = None if "kernel" in _state.failures else kernel()
    return fused is not None and bool(fused.screen(operands, device) == "pass")


def on_cuda(
    operands: Operands, device: int, origin: Origin, args: Sequence[Any], use_kernel: bool, record: bool
) -> OutOfRangeError | None:
    """The error to raise instead of running the operator, if there is one and it is known by now."""
    fused = kernel() if use_kernel and "kernel" not in _state.failures else None
    verdict = "unfit"
    if fused:
        verdict = "capturing" if record and origin.asserts else fused.screen(operands, device)
        if verdict == "capturing":
            token, passed = origin.token(operands)
            verdict = fused.screen(passed, device, token, origin.asserts)
        if verdict == "pass":
            return None
    if reference.is_capturing(device):
        _state.warn_once(
            "gpuguard skipped a check while a CUDA graph was captured, so that graph's replays are "
            "unchecked. Only the fused kernel can be captured, and only after its first use on the "
            "device: run one step before you capture."
        )
        return None
    if finding := diagnose(operands, origin, args):
        return message.to_error(finding, message.CUDA_SURVIVED)
    if verdict == "suspect":
        _cuda.give_up("it reported a bad value where torch finds none")
    return None


def with_torch(operands: Operands, origin: Origin, args: Sequence[Any]) -> OutOfRangeError | None:
    finding = diagnose(operands, origin, args)
    return finding and message.to_error(finding, message.NOT_RUN)
