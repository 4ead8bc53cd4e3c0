"""Inputs that must be refused and inputs that must pass, as source text, so that each runs on any device."""

import math
from typing import NamedTuple

import torch

import gpuguard


class Bad(NamedTuple):
    code: str
    op: str
    value: float
    position: tuple
    hint: str | None = None  # a part of it
    asserts: bool = True  # whether stock CUDA does


def evaluate(code, device, wrap=lambda function: function):
    def on_device(function):
        return lambda *args, **kwargs: function(*args, **kwargs, device=device)

    makers = {"T": on_device(torch.tensor), "Z": on_device(torch.zeros), "R": on_device(torch.arange)}
    names = {"gpuguard": gpuguard, "torch": torch, "F": torch.nn.functional, "nan": math.nan, "inf": math.inf}
    return wrap(eval(f"lambda: {code}", names | makers))()


CE, BCE = "cross_entropy", "binary_cross_entropy"
CTC = "F.ctc_loss(Z(6,2,4).log_softmax(-1), {}, [6,6], {})"

DEFAULT_GROUPS = [
    Bad("F.cross_entropy(Z(3,7), T([2,-100,5]), ignore_index=-1)", CE, -100, (1,), "ignore_index=-100"),
    Bad("F.cross_entropy(Z(3,6), T([4,-1,0]))", CE, -1, (1,), "ignore_index=-1,"),
    Bad("F.cross_entropy(Z(3,5), T([1,44,0]))", CE, 44, (1,), "or they are corrupt"),
    Bad("F.cross_entropy(Z(3,4), T([0,6,9]))", CE, 6, (1,), "needs 10 outputs"),
    Bad("F.cross_entropy(Z(3,11), T([0,5,11]))", CE, 11, (2,), "one short"),
    Bad("F.cross_entropy(Z(1,2,1,3), T([[[0,131,255]]]))", CE, 131, (0, 0, 1), "interpolation"),
    Bad("F.cross_entropy(Z(1,4,1,2), T([[[3,5]]]), reduction='none')", CE, 5, (0, 0, 1), "needs 6 outputs"),
    Bad("F.cross_entropy(Z(4), T(4))", CE, 4, ()),
    Bad("F.cross_entropy(Z(2,3,2), T([[0,1],[7,0]]), reduction='sum')", CE, 7, (1, 0)),
    Bad("F.cross_entropy(Z(1,3,2,1,2), T([[[[0,1]],[[2,9]]]]))", CE, 9, (0, 1, 0, 1)),
    Bad("F.cross_entropy(Z(2,3,2), T([[0,1],[7,0]]).t())", CE, 7, (0, 1)),
    Bad("F.cross_entropy(Z(2,3), T([0,156], dtype=torch.uint8))", CE, 156, (1,)),
    Bad("F.cross_entropy(Z(2,3), T([0,2**32]), label_smoothing=0.1)", CE, 2**32, (1,), "uninitialised"),
    Bad("torch.nn.NLLLoss(Z(3) + 1)(Z(2,3), T([3,0]))", "nll_loss", 3, (0,)),
    Bad("F.embedding(T([[3,57]]), Z(40,2))", "embedding", 57, (0, 1), "tokenizer"),
    Bad("F.embedding(R(9), Z(8,2))", "embedding", 8, (8,), "position table"),
    Bad("F.embedding(R(13).repeat(2,1), Z(10,2))", "embedding", 10, (0, 10), "position table"),
    Bad("F.embedding(T([[7,2,-100]]), Z(40,2))", "embedding", -100, (0, 2), "masked labels"),
    Bad("F.embedding(T([0,-1], dtype=torch.int32), Z(4,2), padding_idx=-1)", "embedding", -1, (1,), "padding_idx"),
    Bad("F.embedding(T([[0],[9]]), Z(4,2), max_norm=1.0)", "embedding", 9, (1, 0)),
    Bad("F.embedding_bag(T([[0,1],[9,2]]), Z(4,2))", "embedding_bag", 9, (1, 0)),
    Bad("F.embedding_bag(T([0,1,9]), Z(4,2, requires_grad=True), T([0,1]), mode='max')", "embedding_bag", 9, (2,)),
    Bad("F.embedding_bag(T([0,1,2]), Z(4,2), T([0,5]))", "embedding_bag", 5, (1,)),
    Bad("F.embedding_bag(T([0,1,2]), Z(4,2), T([1,2]))", "embedding_bag", 1, (0,), asserts=False),
    Bad("F.embedding_bag(T([0,1,2]), Z(4,2), T([0,2,1]))", "embedding_bag", 1, (2,)),
    Bad("F.embedding_bag(T([0,9], dtype=torch.int16), Z(4,2), T([0,1]))", "embedding_bag", 9, (1,)),
    Bad("F.embedding_bag(T([0,1]), Z(4,2), T([0,7], dtype=torch.uint8))", "embedding_bag", 7, (1,)),
    Bad("F.embedding(T([0,-1]), Z(4,2), max_norm=1.0)", "embedding", -1, (1,)),
    Bad("torch.embedding_renorm_(Z(4,2), T([-1,-5]), 1., 2.)", "embedding_renorm_", -5, (1,)),
    Bad("F.one_hot(T([[1,255,0]]), 3)", "one_hot", 255, (0, 1), "no ignore_index"),
    Bad("F.one_hot(T([0,5]), 5)", "one_hot", 5, (1,), "num_classes=6"),
    Bad("F.binary_cross_entropy(T([.2,nan]), T([0.,1.]))", BCE, math.nan, (1,), "clamping"),
    Bad("F.binary_cross_entropy(T([-.7,3.1]), T([0.,1.]))", BCE, -0.7, (0,), "with_logits"),
    Bad("F.binary_cross_entropy(T([.5,.5]), T([0.,255.]))", BCE, 255, (1,), "Divide"),
    Bad("F.binary_cross_entropy(T([.5,1.5]).half(), Z(2).half())", BCE, 1.5, (1,)),
    Bad("F.binary_cross_entropy(T([.5,-2]).bfloat16(), Z(2).bfloat16())", BCE, -2, (1,)),
    Bad("F.multi_margin_loss(Z(2,3), T([0,-100]))", "multi_margin_loss", -100, (1,), "no ignore_index"),
    Bad("F.multilabel_margin_loss(Z(1,3), T([[0,7,-1]]))", "multilabel_margin_loss", 7, (0, 1), asserts=False),
    Bad(CTC.format("T([[1,2],[4,1]])", "[2,2]"), "ctc_loss", 4, (1, 0), asserts=False),
    Bad(CTC.format("T([1,2,-1])", "[2,1]"), "ctc_loss", -1, (2,), asserts=False),
]

OTHER_GROUPS = [
    Bad("torch.multinomial(T([2.,150.]).exp(), 1)", "multinomial", math.inf, (1,), "overflowed"),
    Bad("torch.multinomial(T([[1.,1.],[0.,0.]]), 1)", "multinomial", 0, (1,), "every choice"),
    Bad("torch.multinomial(T([1.,-1.]), 3, replacement=True)", "multinomial", -1, (1,), "logits"),
    Bad("torch.bernoulli(T([.5,1.5]))", "bernoulli", 1.5, (1,)),
    Bad("torch.bernoulli(T([.5,1.5]), out=Z(2))", "bernoulli", 1.5, (1,)),
    Bad("Z(2).bernoulli_(T([nan,.5]))", "bernoulli_", math.nan, (0,)),
    Bad("torch.poisson(T([1.,-3.]))", "poisson", -3, (1,)),
    Bad("Z(5,3)[:, T([1,3])]", "index", 3, (1,), "unless they count from 1"),
    Bad("Z(8,2)[T([0, 7_000_000_000_000])]", "index", 7_000_000_000_000, (1,), "corrupt"),
    Bad("Z(4,3)[T([0,1]), T([-3,-4])]", "index", -4, (1,)),
    Bad("Z(4)[[0,4]]", "index", 4, (1,)),
    Bad("Z(4).__setitem__(T([0,4]), Z(2))", "index_put_", 4, (1,)),
    Bad("Z(2,13,13).__setitem__((T([0,0,1]), T([6,4,9]), T([1,13,6])), 1)", "index_put_", 13, (1,), "far edge, as"),
    Bad("Z(4,19).scatter_(1, T([[0],[18],[255],[255]]), 1)", "scatter_", 255, (2, 0), "void"),
    Bad("Z(4).index_put((T([9]),), T([1.]), accumulate=True)", "index_put", 9, (0,)),
    Bad("T([.3,.7]).gather(0, T([0,4]))", "gather", 4, (1,), "needs 5 outputs"),
    Bad("Z(1,1,3).gather(1, T([[[0,1,1]]]))", "gather", 1, (0, 0, 1), "two output channels"),
    Bad("torch.gather(Z(3), 0, T([-1]), out=Z(1))", "gather", -1, (0,), "do not count from the end"),
    Bad("Z(3).scatter(0, T([3]), Z(1))", "scatter", 3, (0,)),
    Bad("Z(3).scatter_(0, T([3]), 2.)", "scatter_", 3, (0,)),
    Bad("Z(3).scatter_add_(0, T([0,5]), Z(2))", "scatter_add_", 5, (1,)),
    Bad("Z(3).scatter_reduce(0, T([5]), Z(1), 'amax')", "scatter_reduce", 5, (0,)),
    Bad("Z(3,2).index_select(-1, T([2]))", "index_select", 2, (0,)),
    Bad("Z(3).index_add(0, T([3]), Z(1))", "index_add", 3, (0,)),
    Bad("Z(1,4,2).index_copy_(1, T([4]), Z(1,1,2))", "index_copy_", 4, (0,), "outgrown"),
    Bad("Z(3).index_fill_(0, T([-4]), 1.)", "index_fill_", -4, (0,)),
    Bad("Z(3).index_reduce_(0, T([7]), Z(1), 'prod')", "index_reduce_", 7, (0,)),
    Bad("Z(2,2).take(T([4]))", "take", 4, (0,)),
    Bad("Z(2,2).put_(T([-5]), Z(1))", "put_", -5, (0,)),
    Bad("Z(3).masked_scatter_(T([True]*3), Z(2))", "masked_scatter_", 3, ()),
    Bad("F.max_unpool1d(Z(1,1,2), T([[[0,9]]]), 2)", "max_unpool1d", 9, (0, 0, 1)),
    Bad("F.max_unpool2d(Z(1,1,1,1), T([[[[4]]]]), 2)", "max_unpool2d", 4, (0, 0, 0, 0)),
    Bad("F.max_unpool3d(Z(1,1,1,1,1), T([[[[[8]]]]]), 2)", "max_unpool3d", 8, (0, 0, 0, 0, 0)),
    Bad("Z(2).repeat_interleave(T([3,-1]), output_size=2)", "repeat_interleave", -1, (1,)),
    Bad("Z(2).repeat_interleave(T([1,2]), output_size=5)", "repeat_interleave", 3, ()),
]

BAD = DEFAULT_GROUPS + OTHER_GROUPS

LEGAL = [
    "F.cross_entropy(Z(4,3,requires_grad=True), T([1]).expand(4)).backward()",
    "F.cross_entropy(Z(2,3), T([[5.,-2,0],[1,0,0]]))",
    "F.cross_entropy(Z(2,300), T([0,200], dtype=torch.uint8))",
    "F.cross_entropy(Z(0,3), Z(0).long())",
    "F.cross_entropy(Z(2,3), T([-100,-100]))",
    "F.cross_entropy(Z(1,3,1,2), T([[[255,2]]]), ignore_index=255)",
    "F.cross_entropy(Z(2,3), T([1,2]), ignore_index=1, label_smoothing=0.1)",
    "F.cross_entropy(Z(2,3), T([-100,2]), label_smoothing=0.1)",
    "F.binary_cross_entropy(T([-0.,1.]), T([1.,0.]))",
    "F.binary_cross_entropy_with_logits(T([-7.]), T([255.]))",
    "F.multilabel_margin_loss(Z(1,3), T([[2,-1,0]]))",
    "F.one_hot(T([0,7]))",
    "torch.embedding_renorm_(Z(4,2) + 1, T([-1,3]), 1., 2.)",
    "F.embedding(Z(0).long(), Z(0,2))",
    "F.embedding_bag(T([0,1]), Z(4,2), T([0,0,2]))",
    "F.embedding_bag(T([0,1]), Z(4,2), T([0,1,2]), include_last_offset=True)",
    CTC.format("T([[1,99],[2,-1]])", "[1,1]"),
    "Z(4,3)[T([-4,3]), T([-1,0])]",
    "Z(4,3)[T([True,False,True,False]), T([2])]",
    "Z(4,3)[Z(4).bool(), T([7])]",
    "Z(4)[torch.tensor([-1])]",
    "Z(3).index_fill(0, T([-3]), 1.)",
    "Z(2,2).take(T([-4]))",
    "Z(2,2).put_(T([-1]), Z(1))",
    "Z(3).masked_scatter(T([True,False,False]), Z(9))",
    "Z(2).repeat_interleave(T([0,2]))",
    "torch.multinomial(T([0.,9.,0.]), 2)",
    "torch.bernoulli(T([0.,1.]))",
    "torch.bernoulli(T([7.]), 0.5)",
    "torch.poisson(T([0.]))",
]
