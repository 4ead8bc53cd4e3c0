"""A node is named as torch names its operator. A misspelt name would also miss the tables of operators."""

import torch
import torch.nn.functional as F
from helpers import needs_version

from gpuguard._nan import op_kinds
from gpuguard._nan.graph_nodes import op_name


def test_names_with_digits():
    x = torch.rand(1, 1, 2, 2, requires_grad=True)
    results = [
        F.smooth_l1_loss(x, x),
        F.grid_sample(x, x, align_corners=True),
        F.max_pool2d(x, 2),
        x.log1p(),
        x.log10(),
    ]
    names = [op_name(result.grad_fn) for result in results]
    assert names == ["smooth_l1_loss", "grid_sampler_2d", "max_pool2d_with_indices", "log1p", "log10"]


@needs_version("torch", "2.14")
def test_every_operator_in_the_tables_is_some_nodes_name():
    nodes = [type(name, (), {"name": lambda self: type(self).__name__})() for name in dir(torch._C._functions)]
    listed = set().union(*(table for table in vars(op_kinds).values() if isinstance(table, frozenset)))
    assert listed - set(map(op_name, nodes)) == set()
