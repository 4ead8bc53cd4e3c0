"""compiled=True, with real Inductor on the CPU. The simulator cannot run Inductor's GPU code."""

import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from cases import BAD, LEGAL, evaluate
from helpers import QUICK, caught_warnings, notes, python, run, script

import gpuguard
from gpuguard import OutOfRangeError

pytestmark = pytest.mark.slow

SUPPORTED = torch.__version__ >= "2.6"
supported = pytest.mark.skipif(not SUPPORTED, reason="needs torch 2.6")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))


def start(**settings):
    exec(QUICK)
    gpuguard.install(compiled=True, **settings)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 5))

    def forward(self, ids, target):
        return F.cross_entropy(self.layers(ids), target)


LINE = Model.forward.__code__.co_firstlineno + 1
T = torch.tensor


@supported
def test_one_dynamic_graph_trains_and_names_value_line_and_module():
    from torch._dynamo.utils import counters

    start()
    model = Model()
    function = torch.compile(model, fullgraph=True, dynamic=True)
    for size in (3, 6):
        inputs = torch.arange(size), torch.arange(size) % 5
        torch.testing.assert_close(
            *(torch.autograd.grad(forward(*inputs), [*model.parameters()]) for forward in (function, model))
        )
    with pytest.raises(OutOfRangeError, match="has 5 classes") as caught:
        function(T([0, 1]), T([0, 5]))
    error = caught.value
    assert (error.op, error.value, error.position) == ("cross_entropy", 5, (1,))
    assert (error.filename, error.lineno) == (__file__, LINE)
    with pytest.raises(OutOfRangeError, match=r"(?s)embedding got id 9.*module +layers\.0\n"):
        function(T([0, 9]), T([0, 1]))
    assert counters["stats"]["unique_graphs"] == 1
    assert gpuguard.status().guards["compiled"].state == "active"


@supported
def test_an_ignore_index_that_follows_the_shape_adds_no_graph():
    from torch._dynamo.utils import counters

    def loss(logits, target):
        return F.cross_entropy(logits, target, ignore_index=logits.size(1))

    start()
    torch._dynamo.config.assume_static_by_default = False
    function = without_code_generation(loss)
    for length in (4, 5, 6):
        inputs = torch.randn(3, length), T([0, length, 2])
        torch.testing.assert_close(function(*inputs), loss(*inputs))
    with pytest.raises(OutOfRangeError, match="ignore_index=7"):
        function(torch.randn(3, 7), T([0, 8, 2]))
    assert counters["stats"]["unique_graphs"] == 1


def without_code_generation(function):
    """Inductor's tracing and passes, but not its code generation, which takes seconds a graph."""
    from torch._inductor import compile_fx

    def inner(graph, inputs, **_):
        with compile_fx.V.set_fake_mode(torch._guards.detect_fake_mode(inputs)):
            compile_fx._recursive_post_grad_passes(graph, is_inference=True)
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    torch.compiler.reset()
    torch._inductor.config.force_disable_caches = True
    torch._dynamo.config.capture_dynamic_output_shape_ops = True
    torch._inductor.config.shape_padding = False  # it times matmuls
    return torch.compile(function, backend=lambda *graph: compile_fx.compile_fx(*graph, inner_compile=inner))


@supported
def test_the_same_rules_hold():
    start(checks="all")
    for case in BAD:
        if not re.search("uint8|int16|__setitem__", case.code):  # stock cannot compile them; dead code
            with pytest.raises(OutOfRangeError) as caught, caught_warnings():
                evaluate(case.code, "cpu", without_code_generation)
            assert caught.value.value == pytest.approx(case.value, nan_ok=True), case.code


@supported
def test_legal_input_gives_the_same_result():
    def outcome(code):
        torch.manual_seed(0)
        try:
            with caught_warnings():
                return repr(evaluate(code, "cpu", without_code_generation))
        except Exception as error:
            return type(error)

    expected = {code: outcome(code) for code in LEGAL}
    start(checks="all")
    assert {code: outcome(code) for code in LEGAL} == expected
    assert sum(isinstance(result, str) for result in expected.values()) > len(LEGAL) - 4


@supported
@pytest.mark.parametrize("wrapper", ["checkpoint", "cond", "vmap"])
def test_higher_order_operators_still_compile(wrapper):
    def function(table, ids):
        if wrapper == "checkpoint":
            return torch.utils.checkpoint.checkpoint(F.embedding, ids, table, use_reentrant=False)
        if wrapper == "cond":
            return torch.cond(ids.sum() > 0, lambda: table[ids] * 2, lambda: table[ids] * 3)
        return torch.vmap(lambda row: row[ids])(table.t())

    start(checks="all")
    table, ids = torch.randn(3, 2, requires_grad=True), T([0, 2])
    with caught_warnings():
        results = [f(table, ids) for f in (function, without_code_generation(function))]
        torch.testing.assert_close(*((result, torch.autograd.grad(result.sum(), table)) for result in results))


BIG_LOOKUP = """
    import torch
    torch.set_num_threads(2)
    @torch.compile
    def lookup(ids, table):
        return torch.nn.functional.embedding(ids, table) * 2
    try:
        lookup(torch.arange(50_001), torch.zeros(50_000, 8))
    except RuntimeError as error:
        print(error)
"""
COMPILED = "import gpuguard; gpuguard.install(compiled=True)\n"


@supported
def test_it_comes_before_inductors_abort_and_shares_no_cache_entry_and_no_stale_line(tmp_path):
    def outcome(first_lines):
        return run(sys.executable, script(tmp_path, first_lines, QUICK, BIG_LOOKUP), status=None)

    assert "index out of bounds" in (stock := outcome("pass")).stdout + stock.stderr
    assert "train.py:7 in lookup" in outcome(COMPILED).stdout
    assert "train.py:8 in lookup" in outcome(COMPILED + "pass").stdout
    again = outcome("pass")
    assert (again.returncode, again.stdout) == (stock.returncode, stock.stdout)


@supported
def test_a_second_process_gets_a_cache_hit(tmp_path):
    hits = "print('hits', torch._dynamo.utils.counters['inductor']['fxgraph_cache_hit'])"
    path = script(tmp_path, COMPILED, QUICK, BIG_LOOKUP, hits)
    assert "hits 0" in run(sys.executable, path).stdout
    warm = run(sys.executable, path).stdout
    assert "hits 1" in warm
    assert "embedding got id 50000" in warm


@supported
def test_the_users_pass_still_runs_and_another_thread_may_compile():
    start()
    graphs = []
    options = {"post_grad_custom_post_pass": lambda graph: graphs.append(str(graph))}
    function = torch.compile(lambda ids: F.embedding(ids, torch.ones(3, 2)), options=options)
    with ThreadPoolExecutor(1) as pool, pytest.raises(OutOfRangeError):
        pool.submit(function, T([3])).result()
    assert len(graphs) == 1


@supported
def test_nothing_leaks_into_export_or_aotinductor():
    start()
    inputs, graphs = (T([0, 1]), T([0, 1])), []
    program = torch.export.export(Model(), inputs)

    def look(graph):
        graphs.append(str(graph))
        raise KeyboardInterrupt  # the C++ build would take minutes

    with pytest.raises(KeyboardInterrupt):
        torch._inductor.aot_compile(program.module(), inputs, options={"post_grad_custom_post_pass": look})
    texts = [program.graph_module.code, program.run_decompositions().graph_module.code, *graphs]
    assert [("embedding" in text, "gpuguard" in text) for text in texts] == [(True, False)] * 3


@supported
@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["strict", "record"])
def test_on_a_gpu_the_graphs_check_is_the_fused_kernel(mode):
    start()
    function = (without_code_generation if "SIMULATOR_LIBRARY" in os.environ else torch.compile)(Model().cuda())
    scope = gpuguard.guard(mode=mode, checks="losses")
    with pytest.raises(RuntimeError) as caught, scope, caught_warnings(), torch.no_grad():
        function(T([0, 1]).cuda(), T([0, 1]).cuda()).item()
        function(T([0, 1]).cuda(), T([0, 7]).cuda()).item()
    text = str(caught.value) if mode == "strict" else notes(caught.value)[0]
    assert "cross_entropy got target 7" in text
    assert f"test_compiled.py:{LINE} in forward" in text


def test_inductor_is_not_imported_before_the_program_imports_it():
    python(
        COMPILED,
        "import sys, torch; assert 'torch._inductor' not in sys.modules",
        "assert gpuguard.status().guards['compiled'].state == 'waiting'",
    )


def test_it_starts_when_inductor_is_imported_later():
    done = python(
        "import gpuguard; gpuguard.install(compiled=True)",
        "import torch._inductor.compile_fx; print(gpuguard.status().guards['compiled'].state)",
    )
    assert done.stdout == ("active\n" if SUPPORTED else "failed\n")


def test_on_a_torch_that_is_too_old_it_warns_once():
    import torch._inductor.compile_fx

    if SUPPORTED:
        del torch.compiler.config
    with caught_warnings() as texts:
        gpuguard.install(compiled=True)
        gpuguard.install(compiled=True, checks="all")
    assert len(texts) == 1
    assert "needs torch 2.6" in gpuguard.status().guards["compiled"].reason
