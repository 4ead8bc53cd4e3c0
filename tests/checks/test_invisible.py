"""Torch's other machinery works as it does without gpuguard."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from helpers import caught_warnings
from torch.nn.functional import cross_entropy as imported_early
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import gpuguard
from gpuguard import OutOfRangeError


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = torch.nn.Embedding(9, 4), torch.nn.Linear(4, 5)

    def forward(self, ids, target):
        logits = self.head(F.dropout(self.table(ids), 0.25))
        return F.cross_entropy(logits, target) + logits.gather(1, target[:, None]).mean() + logits[target].sum()


class Subclass(torch.Tensor):
    pass


def with_gradients(model, loss):
    loss.backward()
    return loss.detach(), [parameter.grad for parameter in model.parameters()]


def compiled(model, ids, target):
    graphs = []
    torch.compiler.reset()
    function = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    return [function(ids, target) for _ in range(2)], graphs


def exported(model, *inputs):
    program = torch.export.export(model, inputs).run_decompositions()
    return program.module()(*inputs), program.graph_module.code


def scripted(model, *inputs):
    saved = io.BytesIO()
    torch.jit.save(torch.jit.script(model), saved)
    return torch.jit.load(io.BytesIO(saved.getvalue()))(*inputs)


def traced(model, *inputs):
    return [node.kind() for node in torch.jit.trace(model, inputs, check_trace=False).inlined_graph.nodes()]


def fake(model, *inputs):
    from torch._subclasses import FakeTensorMode

    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        return model(*map(mode.from_tensor, inputs)).shape


def autocast(model, *inputs):
    with torch.autocast(inputs[0].device.type, torch.bfloat16):
        loss = model(*inputs)
    return with_gradients(model, loss)


def seen_by(base, method):
    def use(model, *inputs):
        seen = []

        def record(self, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return function(*args, **kwargs or {})

        with type("Recorder", (base,), {method: record})():
            model(*inputs).backward()
        return seen

    return use


def jacobian(model, ids, target):
    return torch.func.jacrev(lambda table: F.cross_entropy(F.embedding(ids, table.repeat(1, 2)), target))(
        model.table.weight
    )


def sparse(model, ids, _):
    table = model.table.weight.detach().cpu().to_sparse()
    return table.index_select(0, ids.cpu() - 5).to_dense()


def nested(model, ids, _):
    return model.table(torch.nested.nested_tensor([ids, ids[:2]], layout=torch.jagged)).values()


USES = {
    "training": lambda model, *inputs: with_gradients(model, model(*inputs)),
    "compile": compiled,
    "aot_eager": lambda model, *inputs: with_gradients(model, torch.compile(model, backend="aot_eager")(*inputs)),
    "export": exported,
    "script": scripted,
    "trace": traced,
    "fx": lambda model, *inputs: torch.fx.symbolic_trace(model).code,
    "vmap": lambda model, *inputs: torch.vmap(model, randomness="same")(*(x.expand(2, -1) for x in inputs)),
    "jacrev": jacobian,
    "fake": fake,
    "meta": lambda model, *inputs: model.to("meta")(*(x.to("meta") for x in inputs)).shape,
    "subclass": lambda model, *inputs: repr(model(*(x.as_subclass(Subclass) for x in inputs))),
    "autocast": autocast,
    "checkpoint": lambda model, *inputs: with_gradients(model, checkpoint(model, *inputs, use_reentrant=False)),
    "inference": lambda model, *inputs: torch.inference_mode()(model)(*inputs),
    "pickle": lambda model, *inputs: pickle.loads(pickle.dumps((copy.deepcopy(model), F.nll_loss)))[0](*inputs),
    "dispatch mode": seen_by(TorchDispatchMode, "__torch_dispatch__"),
    "function mode": seen_by(TorchFunctionMode, "__torch_function__"),
    "sparse": sparse,
    "nested": nested,
}


def comparable(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.tolist()
    return [comparable(item) for item in value] if isinstance(value, list | tuple) else value


def in_this_torch(names):
    """torch 2.16 has no TorchScript."""
    return [name for name in names if hasattr(torch.jit, "trace") or name not in ("script", "trace")]


@pytest.mark.parametrize("use", in_this_torch(USES))
def test_the_result_is_that_of_stock_torch(use, device):
    def outcome():
        torch.manual_seed(0)
        inputs = torch.tensor([[0, 8, 3, 3, 1], [4, 0, 1, 2, 2]], device=device)
        with caught_warnings() as texts:
            result = USES[use](Model().to(device), *inputs)
        assert not any("gpuguard" in text for text in texts)
        return comparable([result, torch.get_rng_state(), torch.rand(1, device=device)])

    expected = outcome()
    for settings in ({"kernel": "torch"}, {}, {"mode": "record"}, {"mode": "deferred"}, {"tolerate": 1}):
        with gpuguard.guard(**settings):
            assert outcome() == expected


def test_opening_and_closing_a_scope_causes_no_recompile():
    graphs = []
    function = torch.compile(Model(), fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    inputs = torch.tensor([[0, 1], [1, 0]])
    for _ in range(2):
        function(*inputs)
        with gpuguard.guard():
            function(*inputs)
    assert len(graphs) == 1


def test_dynamo_does_not_compile_the_guard_after_a_graph_break(device):
    from torch._dynamo.utils import counters

    @torch.compile(backend="eager")
    def function(x, target):
        torch._dynamo.graph_break()
        return x.tolist() and F.cross_entropy(x, target)

    def frames():
        torch.compiler.reset()
        counters.clear()
        function(torch.zeros(1, 2, device=device), torch.tensor([1], device=device))
        return counters["frames"]["total"]

    expected = frames()
    with gpuguard.guard():
        assert frames() == expected


WAYS = {
    "imported early": lambda: imported_early,
    "script": lambda: torch.jit.script(torch.nn.CrossEntropyLoss()),
    "vmap": lambda: lambda x, target: torch.vmap(F.cross_entropy)(x, target),
    "grad": lambda: torch.func.grad(F.cross_entropy),
    "subclass": lambda: lambda x, target: F.cross_entropy(x.as_subclass(Subclass), target),
    "inference": lambda: torch.inference_mode()(F.cross_entropy),
}


@pytest.mark.parametrize("way", in_this_torch(WAYS))
def test_a_bad_value_is_still_refused(way, device):
    with caught_warnings():
        loss = WAYS[way]()
    gpuguard.install(**{"checks": "all"} if way == "vmap" else {})  # vmap turns the loss into a gather
    # TorchScript wraps every error in its own.
    with pytest.raises(RuntimeError if way == "script" else OutOfRangeError, match=r"got \w+ 77"):
        loss(torch.zeros(2, 3, device=device), torch.tensor([0, 77], device=device))


@gpuguard.guard()
def decorated(ids, table):
    return torch.embedding(table, ids)


def test_a_decorated_function_still_compiles():
    inputs = torch.tensor([1]), torch.eye(2)
    with caught_warnings():
        forms = [torch.compile(decorated, fullgraph=True, backend="eager")]
        forms += [torch.jit.script(decorated) for _ in in_this_torch(["script"])]
    assert all(form(*inputs).tolist() == [[0, 1]] for form in forms)
    with pytest.raises(OutOfRangeError):
        decorated(torch.tensor([2]), torch.eye(2))


@pytest.mark.skipif(not in_this_torch(["script"]), reason="needs TorchScript")
def test_a_subclass_does_not_see_the_check_when_torchscript_calls(device):
    class Closed(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            return NotImplemented

    unit = torch.jit.CompilationUnit("def lookup(table, ids):\n    return torch.embedding(table, ids)\n")
    inputs = torch.eye(2, device=device).as_subclass(Closed), torch.tensor([1], device=device)
    with gpuguard.guard():
        assert unit.lookup(*inputs).tolist() == [[0, 1]]
