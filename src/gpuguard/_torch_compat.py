"""Every private name of torch's that gpuguard uses.

A name is looked up when a guard imports it, so one that torch has removed stops that guard and no other. Importing this
module does not import torch.
"""

import functools
import importlib.util
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Collection
from types import FrameType, ModuleType
from typing import Any, NamedTuple, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

_NAMES = {
    # The dispatcher
    "DispatchKey": "_C:DispatchKey",
    "DispatchKeySet": "_C:DispatchKeySet",
    "DisableTorchFunction": "_C:DisableTorchFunction",
    "without_dispatch_modes": "_C:_DisableTorchDispatch",
    "all_operator_names": "_C:_dispatch_get_all_op_names",
    "has_kernel": "_C:_dispatch_has_kernel_for_dispatch_key",
    "keys_after": "_C:_dispatch_keyset_full_after",
    # torch.library.Library would unregister its kernels at exit, while other threads may still be calling them.
    "dispatch_library": "_C:_dispatch_library",
    # Autograd. `backward_id` returns -1 outside a backward pass.
    "Engine": "_C:_ImperativeEngine",
    "backward_id": "_C:_current_graph_task_id",
    "backward_uses_threads": "_C:_is_multithreading_enabled",
    "count_graph_nodes": "_C:_autograd._get_sequence_nr",
    "AccumulateGrad": "_C:_functions.AccumulateGrad",
    "running_node": "_C:_current_autograd_node",
    "node_hooks_module": "_C:_autograd",
    # Reading tensors
    "count_dispatch_modes": "_C:_len_torch_dispatch_stack",
    "dispatch_keys_of": "_C:_dispatch_keys",
    "is_jit_tracing": "_C:_is_tracing",
    "norms_of": "_C:_VariableFunctions._foreach_norm",
    "without_autocast": "_C:_DisableAutocast",
    # torch.func
    "functorch": "_C:_functorch",
    "without_functorch": "_C:_DisableFuncTorch",
    # CUDA builds only. The public current_stream().cuda_stream takes 50 times as long as `raw_stream`.
    "has_primary_context": "_C:_cuda_hasPrimaryContext",
    "raw_stream": "_C:_cuda_getCurrentRawStream",
    "when_cuda_starts": "cuda:_lazy_call",
    # torch.compile
    "HigherOrderOperator": "_ops:HigherOrderOperator",
    "compile_fx_module": "_inductor.compile_fx:",
    "proxy_tensor_module": "fx.experimental.proxy_tensor:",
    "tree_map_only": "utils._pytree:tree_map_only",
    "_eval_frame": "_C:_dynamo.eval_frame",
    "_inductor_state": "_inductor.virtualized:V",
}

#: The attribute of torch.autograd.Variable in which torch looks up the engine at every backward.
ENGINE_ATTRIBUTE = "_execution_engine"
#: The method that runs every nn.Module's forward. Its only variables are the module and its arguments.
MODULE_CALL = "_wrapped_call_impl"

#: A node shows what it saved as attributes. The raw form of a tensor is read without running an unpack hook.
SAVED_PREFIX = "_saved_"
RAW_SAVED_PREFIX = "_raw_saved_"
#: The functions behind torch.autograd.graph.node_creation_hook, which older versions of torch lack.
PUSH_NODE_HOOK = "_push_node_creation_hook"
POP_NODE_HOOK = "_pop_node_creation_hook"
#: A non-reentrant checkpoint calls this method of its frame as soon as it has recomputed its tensors.
AFTER_RECOMPUTE = "check_recomputed_tensors_match"

#: The module of torch's pipeline stages, and their method that runs a backward pass only to learn its shapes.
PIPELINE_STAGE_MODULE = "torch.distributed.pipelining.stage"
PIPELINE_SHAPE_INFERENCE = "_backward_metadata_inference"

#: The module that defines the chunked linear_cross_entropy in torch 2.13 and later, and its operators.
CHUNKED_LOSS_MODULE = "torch.nn.modules.linear_cross_entropy"
CHUNKED_LOSS_OPERATORS = (
    "torch_nn::_linear_cross_entropy_batch_chunked",
    "torch_nn::_linear_cross_entropy_batch_chunked_no_reduction",
)

#: Inductor's entry point, and its module, which is imported at the first compilation.
COMPILE_FUNCTION = "compile_fx"
COMPILE_MODULE = "torch._inductor.compile_fx"
#: The function of `proxy_tensor_module` that sees each traced operator before it is decomposed.
DECOMPOSE_FUNCTION = "maybe_handle_decomp"
#: The higher-order operators whose bodies become part of the enclosing graph.
INLINED_HIGHER_ORDER_OPERATORS = frozenset(
    {"tag_activation_checkpoint", "wrap_activation_checkpoint", "autograd_function_apply"}
)


def _look_up(name: str) -> Any:
    try:
        return pkgutil.resolve_name(f"torch.{_NAMES[name]}")
    except (AttributeError, ImportError):
        version = getattr(sys.modules.get("torch"), "__version__", "")
        raise ImportError(f"torch {version} has no torch.{_NAMES[name]}") from None


def __getattr__(name: str) -> Any:
    if name not in _NAMES:
        raise AttributeError(name)
    return _look_up(name)


# The dispatcher


def argument_names(op: Any) -> list[str]:
    """Return the names of an operator overload's arguments."""
    return [argument.name for argument in op._schema.arguments]


def redispatcher(op: Any) -> Callable[..., Any]:
    """Return `op.redispatch` without its Python frame, which would add a tenth to a hook's cost."""
    return getattr(op._handle, "redispatch_boxed", None) or op.redispatch  # type: ignore[no-any-return]


def existing_kernel(op: Any, dispatch_key: Any) -> Callable[..., Any]:
    """Return the kernel that is registered now. It takes the dispatch keys first, and needs torch 2.9."""
    return sys.modules["torch"].library.get_kernel(op, dispatch_key).call_boxed  # type: ignore[no-any-return]


def keyset_identity() -> Callable[[Any], object]:
    """Return a function that makes a set of dispatch keys hashable. torch 2.4 has no `raw_repr`."""
    return getattr(_look_up("DispatchKeySet"), "raw_repr", repr)


def name_of_next_key(keys: Any) -> str:
    """Return the name of the key to which a call with these dispatch keys would go, such as "CUDA"."""
    return keys.highestPriorityTypeId().name  # type: ignore[no-any-return]


# Tensors and autograd


def in_backward() -> bool:
    """Return whether this thread is running a backward pass."""
    return sys.modules["torch"]._C._current_graph_task_id() != -1  # type: ignore[no-any-return]


def gradients_are_off() -> bool:
    """Return True under no_grad or inference_mode, but not merely for being inside an autograd.Function.

    A Function's forward turns off forward-mode gradients too, and no_grad does not.
    """
    torch = sys.modules["torch"]
    return not torch.is_grad_enabled() and (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def base_of(tensor: Any) -> Any:
    """Return the tensor of which this one is a view, or None."""
    return tensor._base


def version_of(tensor: Any) -> int:
    """Return how often a tensor has been changed in place. An inference tensor keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


def pending_backward(caller: Any) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """Return the arguments that a frame is about to pass to the engine, or None unless it is torch's own function."""
    if caller.f_code.co_name != "_engine_run_backward" or caller.f_globals.get("__name__") != "torch.autograd.graph":
        return None
    variables = caller.f_locals
    try:
        return (variables["t_outputs"], *variables["args"]), variables["kwargs"]
    except KeyError:
        return None


# Reading an autograd graph


def creation_number(node: Any) -> int:
    """Return a number that grows with each autograd node that a thread makes."""
    return int(node._sequence_nr())


def output_metadata(node: Any) -> Any:
    """Return the shape and dtype of each of the operation's outputs. torch 2.4 does not show them."""
    return getattr(node, "_input_metadata", ())


def custom_function_of(node: Any) -> Any:
    """Return the torch.autograd.Function that made the node, or None for one of torch's operators."""
    return getattr(type(node), "_forward_cls", None)


def schema_of(overload: Any) -> Any:
    return overload._schema


def checkpoint_frame(packed: object, hook_variables: Callable[[], dict[str, Any]]) -> Any:
    """Return the non-reentrant checkpoint that left `packed` in a tensor's place, or None if something else did."""
    holder = getattr(sys.modules.get("torch.utils.checkpoint"), "_Holder", None)
    return hook_variables().get("frame") if type(packed) is holder else None


def checkpoint_handles(frame: Any) -> list[dict[Any, Any]]:
    """Return the dictionaries that keep a checkpoint's recomputed tensors alive. Unpacking one clears its entry."""
    holders = (reference() for reference in frame.weak_holders)
    return [holder.handles for holder in holders if holder is not None]


def local_shard(tensor: Any) -> Any:
    """Return this rank's part of a DTensor, or any other tensor as it is."""
    if type(tensor).__name__ == "DTensor":
        return tensor._local_tensor
    return tensor


def members_of(module: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a module's children, and its parameters and buffers, without calling a method that it may override."""
    attributes = object.__getattribute__(module, "__dict__").copy()
    # A scripted module keeps them in objects of its own, and one that is still being built has none.
    tables = {name: table for name, table in attributes.items() if issubclass(type(table), dict)}
    return dict(tables.get("_modules", {})), {**tables.get("_parameters", {}), **tables.get("_buffers", {})}


def fsdp_parameter_classes() -> list[type]:
    """Return the class in which FSDP2 keeps both forms of a parameter, if the program has imported it."""
    homes = ("torch.distributed.fsdp._fully_shard._fsdp_param", "torch.distributed._composable.fsdp._fsdp_param")
    return [sys.modules[home].FSDPParam for home in homes if hasattr(sys.modules.get(home), "FSDPParam")]


def fsdp_parameter_forms(record: Any) -> tuple[Any, Any]:
    """Return the whole parameter that forward uses, and the shard that the module holds between steps."""
    return getattr(record, "_unsharded_param", None), getattr(record, "sharded_param", None)


def inductor_graph(function: Any) -> tuple[str, slice] | None:
    """Return the text of a compiled function's forward graph, and which of its results are saved for backward."""
    text = getattr(inspect.unwrap(function.compiled_fw), "inductor_post_grad_graph_str", None)
    return (text, function.metadata.tensors_saved_for_backwards_slice) if text else None


def backward_graph_inputs(function: Any) -> list[Any]:
    """Return the FX nodes that stand for a compiled function's saved tensors. A cached function has none."""
    module = getattr(getattr(function, "_lazy_backward_info", None), "bw_module", None)
    inputs = [node for node in module.graph.nodes if node.op == "placeholder"] if module is not None else []
    return inputs[function.num_symints_saved_for_bw :]


def dynamo_graphs() -> list[list[Any]]:
    """Return the FX nodes of each graph that Dynamo has traced in this process and handed to AOTAutograd.

    Dynamo keeps a compiled function among its caller's globals, and AOTAutograd lends it the graph module's methods.
    """
    graph_module = sys.modules["torch.fx"].GraphModule

    def nodes_of(module: Any) -> list[Any]:
        # The bodies of checkpoint() and cond() are children.
        children = [child for child in members_of(module)[0].values() if isinstance(child, graph_module)]
        return [*module.graph.nodes, *(node for child in children for node in nodes_of(child))]

    owners = [
        getattr(getattr(function, "zero_grad", None), "__self__", None)
        for module in sys.modules.copy().values()
        if type(module) is ModuleType  # A subclass may import something as soon as it is touched.
        for name, function in vars(module).copy().items()
        if type(name) is str and name.startswith("__compiled_fn_")
    ]
    return [nodes_of(owner) for owner in owners if isinstance(owner, graph_module)]


# DataLoader, and torchdata's copy of it

#: The iterator classes whose NEXT_DATA delivers exactly the batch that one NEXT_INDEX asked for, by module.
LOADER_ITERATORS = {
    "torch.utils.data.dataloader": ("_SingleProcessDataLoaderIter", "_MultiProcessingDataLoaderIter"),
    "torchdata.stateful_dataloader.stateful_dataloader": (
        "_StatefulSingleProcessDataLoaderIter",
        "_StatefulMultiProcessingDataLoaderIter",
    ),
}
_LOADER_WORKERS = ("torch.utils.data._utils.worker", "torchdata.stateful_dataloader.worker")
#: A loader's method, two methods of its iterator, and two of the iterator's attributes.
GET_ITERATOR = "_get_iterator"
NEXT_INDEX = "_next_index"
NEXT_DATA = "_next_data"
COLLATE_FN = "_collate_fn"
DATASET = "_dataset"


class UnknownLoader(Exception):
    """This version of torch has a DataLoader that the recorder does not understand."""


class IteratorFacts(NamedTuple):
    dataset: object
    collate_fn: object
    #: False for `batch_size=None`, where the loader hands over what the dataset returns.
    collates: bool
    is_stream: bool
    has_workers: bool
    pins_memory: bool


def loader_classes() -> tuple[type, type]:
    """Return the iterators' base class and the class that reads a map-style dataset, or raise UnknownLoader."""
    data = sys.modules["torch"].utils.data
    try:
        base = data.dataloader._BaseDataLoaderIter
        fetcher = data._utils.fetch._MapDatasetFetcher
        methods = [(data.DataLoader, GET_ITERATOR), (base, NEXT_INDEX), (fetcher, "fetch")]
        methods += [(getattr(data.dataloader, name), NEXT_DATA) for name in LOADER_ITERATORS[base.__module__]]
        for owner, name in methods:
            getattr(owner, name)
    except (AttributeError, KeyError) as error:
        raise UnknownLoader(error) from None
    return base, fetcher


def iterator_facts(iterator: Any) -> IteratorFacts:
    try:
        return IteratorFacts(
            dataset=iterator._dataset,
            collate_fn=vars(iterator)[COLLATE_FN],
            collates=iterator._auto_collation,
            is_stream=iterator._dataset_kind == sys.modules["torch"].utils.data._DatasetKind.Iterable,
            has_workers=iterator._num_workers > 0,
            pins_memory=iterator._pin_memory,
        )
    except (AttributeError, KeyError) as error:
        raise UnknownLoader(error) from None


def overrides_next_index(iterator: object) -> bool:
    """Return True if another library's subclass can change the indices after the sampler has yielded them."""
    return any(NEXT_INDEX in vars(cls) and cls.__module__ not in LOADER_ITERATORS for cls in type(iterator).__mro__)


def worker_tasks(iterator: Any) -> tuple[int, Collection[int]]:
    """Return the number of the next task for the workers, and the tasks whose batches are not yet delivered."""
    try:
        return iterator._send_idx, iterator._task_info
    except AttributeError as error:
        raise UnknownLoader(error) from None


def batches_delivered(iterator: Any) -> int:
    """Return how many batches the iterator has delivered in this epoch."""
    try:
        return iterator._num_yielded  # type: ignore[no-any-return]
    except AttributeError as error:
        raise UnknownLoader(error) from None


def running_worker_task(frame: FrameType | None) -> int | None:
    """Return the number of the task that a worker's main loop is running, or None if this is another frame."""
    if frame is None or frame.f_code.co_name != "_worker_loop":
        return None
    task = frame.f_locals.get("idx") if frame.f_globals.get("__name__") in _LOADER_WORKERS else None
    return task if type(task) is int else None


def is_fetch(frame: FrameType | None) -> bool:
    """Return True if this frame runs a fetcher's `fetch` as torch has written it."""
    return frame is not None and frame.f_globals.get("__name__") == "torch.utils.data._utils.fetch"


def fetch_has_read_samples(frame: FrameType) -> bool:
    """Return True if this frame of a fetcher's `fetch` has got past the dataset, to the collate function."""
    return "data" in frame.f_locals


# torch.compile


def is_dynamo_tracing() -> bool:
    """Return whether Dynamo is tracing the caller. It imports neither Dynamo nor torch."""
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def compiled_graphs_ran() -> bool:
    """Return whether Inductor has compiled a graph in this process. It does not import torch."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return COMPILE_MODULE in sys.modules and bool(counters.get("stats", {}).get("unique_graphs"))


def can_check_compiled_code() -> bool:
    """Return False on a torch before 2.6, which has no setting to keep checked graphs apart in its compile caches."""
    return "torch.compiler" not in sys.modules or importlib.util.find_spec("torch.compiler.config") is not None


def compiled_autograd_enabled() -> bool:
    return bool(getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False))


def is_compiling_ahead_of_time() -> bool:
    """Return whether AOTInductor is compiling. While the flag is unset, some versions give a truthy placeholder."""
    return _look_up("_inductor_state").aot_compilation is True


def comes_from_dynamo(node: Any) -> bool:
    """Return whether Dynamo made this fx node from the user's code."""
    return "example_value" in node.meta


def module_path_of(node: Any) -> str:
    """Return the name in its model of the module in which Dynamo met a node, or ""."""
    sources = [source for source, _ in node.meta.get("nn_module_stack", {}).values()]
    # The source of encoder.layers.0 reads L['self']._modules['encoder'].layers[0].
    names = re.findall(r"\w+", sources[-1])[2:] if sources else []
    return ".".join(name for name in names if name != "_modules")


def skipped_by_dynamo(function: Function) -> Function:
    """Keep torch.compile from compiling a function, but not the functions that it calls."""
    eval_frame = _look_up("_eval_frame")
    if hasattr(eval_frame, "set_code_exec_strategy"):
        strategy = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT)
        eval_frame.set_code_exec_strategy(function.__code__, strategy)
    else:
        eval_frame.skip_code(function.__code__)
    return function


def hidden_from_dynamo(function: Function) -> Function:
    """Keep torch.compile from compiling a function and all that it calls, without importing Dynamo."""
    eval_frame = _look_up("_eval_frame")
    if hasattr(eval_frame, "set_code_exec_strategy"):
        skip = eval_frame._FrameAction.SKIP
        eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
        return function

    # Before torch 2.7, skipping a function does not skip its callees, so Dynamo is turned off around it.
    set_eval_frame = eval_frame.set_eval_frame

    @functools.wraps(function)
    def without_dynamo(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        callback = set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            set_eval_frame(callback)

    eval_frame.skip_code(without_dynamo.__code__)  # type: ignore[attr-defined]
    return cast(Function, without_dynamo)
