"""Every private torch API that we use. If one is missing, checking refuses to start."""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial, reduce
from operator import methodcaller
from types import CellType
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

#: An autograd node. torch's stubs for these lack `variable`, and take `metadata` for a method.
Node: TypeAlias = Any
#: One of torch's or of the program's, whose arguments and result we only pass on.
Function: TypeAlias = Callable[..., Any]


def require(path: str, root: object = torch) -> Any:
    try:
        return reduce(getattr, path.split("."), root)
    except AttributeError:
        name = getattr(root, "__name__", root)
        raise RuntimeError(
            f"torchseterr cannot check torch {torch.__version__}, which lacks {name}.{path}"
        ) from None


# Modes
mode_count: Callable[[], int] = require("_C._len_torch_function_stack")
mode_at = require("_C._get_function_stack_at")
push_mode = require("_C._push_on_torch_function_stack")
pop_mode = require("_C._pop_torch_function_stack")
no_torch_function = require("_C.DisableTorchFunction")
dispatch_mode_count: Callable[[], int] = require("_C._len_torch_dispatch_stack")
TorchDispatchMode: Any = require("utils._python_dispatch.TorchDispatchMode")
_dispatch_mode = require("_C._get_dispatch_mode")
_MODE_KEYS = [require(f"_C._TorchDispatchModeKey.{key}") for key in ("FAKE", "PROXY")]
require("_should_skip_dynamo", TorchDispatchMode)  # which the microscope overrides
_no_dispatch_modes = require("utils._python_dispatch._disable_current_modes")
is_jit_tracing: Callable[[], bool] = require("_C._is_tracing")

# Sites
gather_traceback = require("_C._profiler.gather_traceback")
_symbolize = require("_C._profiler.symbolize_tracebacks")
MODULE_CALL = require("nn.Module._call_impl").__code__
MODULE_ENTRY = require("nn.Module._wrapped_call_impl").__code__
#: torch puts this wrapper around every optimizer's `step`.
OPTIMIZER_STEP = require("optim.Optimizer.profile_hook_step")(lambda: None).__code__

# Autograd
next_sequence_number: Callable[[], int] = require("autograd._get_sequence_nr")
running_node: Callable[[], Node] = require("_C._current_autograd_node")
graph_task: Callable[[], int] = require("_C._current_graph_task_id")
AccumulateGrad: Any = require("_C._functions.AccumulateGrad")
NODE_TYPES: Any = require("_C._functions")
PythonNode: Any = require("autograd.function.BackwardCFunction")
ENGINE_ENTRY = (torch.autograd, "_engine_run_backward")
saved_tensor_hooks = require("_C._autograd._top_saved_tensors_default_hooks")
forward_ad: Any = require("autograd.forward_ad")
require("autograd.forward_ad._current_level")
#: Negative outside forward-mode AD.
dual_level: Callable[[], int] = partial(getattr, forward_ad, "_current_level")
require("_C._autograd.SavedTensor.unpack_hook")

# Tensors
OpOverload: type = require("_ops.OpOverload")
OpOverloadPacket: type = require("_ops.OpOverloadPacket")
HigherOrderOperator: type = require("_ops.HigherOrderOperator")
storage_key: Callable[[Tensor], int] = require("_C._storage_address")
foreach_norm = require("_foreach_norm")
validate_coo = require("_validate_sparse_coo_tensor_args")
validate_compressed = require("_validate_sparse_compressed_tensor_args")
tree_leaves = require("utils._pytree.tree_leaves")
tree_flatten_with_path = require("utils._pytree.tree_flatten_with_path")
keystr = require("utils._pytree.keystr")
tree_map_only = require("utils._pytree.tree_map_only")
_functorch = require("_C._functorch")
_no_functorch = require("_C._DisableFuncTorch")
in_transform: Callable[[], bool] = require("_C._are_functorch_transforms_active")
is_transformed: Callable[[Tensor], bool] = require("_C._functorch.is_functorch_wrapped_tensor")
_is_legacy_batched = require("_C._functorch.is_legacy_batchedtensor")
_PLAIN_DISPATCH = require("_C._disabled_torch_dispatch_impl")

set_versions = require("_C._autograd._unsafe_set_version_counter")
no_autocast = require("_C._DisableAutocast")
flatten_tensors = require("_C._nn.flatten_dense_tensors")

# Optimizers
INIT_GROUP = "_init_group"

# Known by name elsewhere: the first is run unwatched, and the second counts as a library.
require("optim.Adam._init_group")
require("nn.init._no_grad_trunc_normal_")

# Dynamo
_eval_frame = require("_C._dynamo.eval_frame")
_SKIP = require("_FrameAction.SKIP", _eval_frame)
never_compiled = require("_disable_dynamo")
dynamo_callback: Callable[[], object] = require("get_eval_frame_callback", _eval_frame)
COMPILED_CHILD = "_orig_mod"
COMPILER_MODULE = "torch._dynamo.output_graph"


def without_importing_inductor(original: Callable[[str], object]) -> Callable[[str], object]:
    """For `torch.__getattr__`, which imports a submodule when it is first asked for.

    To read a traceback, torch asks if it has `_inductor`. That import takes seconds and hundreds of
    megabytes, and a worker that another thread forks in the middle of it would hang.
    """

    def lazy_attribute(name: str) -> object:
        if name == "_inductor" and sys._getframe(1).f_code is read_traceback.__code__:
            raise AttributeError(name)
        return original(name)

    return lazy_attribute


def read_traceback(captured: object) -> list[dict[str, Any]]:
    """The `filename`, `line` and `name` of each frame, innermost first."""
    frames: list[dict[str, Any]] = _symbolize([captured])[0]
    return frames


def function_modes() -> list[TorchFunctionMode]:
    """This thread's stack, bottom first."""
    return list(map(mode_at, range(mode_count())))


def set_function_modes(modes: list[TorchFunctionMode]) -> None:
    for _ in range(mode_count()):
        pop_mode()
    for mode in modes:
        push_mode(mode)


def is_default_device_mode(mode: TorchFunctionMode) -> bool:
    """`set_default_device` keeps its mode at the bottom; `with torch.device` just pushes one."""
    return type(mode).__module__ == "torch.utils._device" and hasattr(mode, "old_device")


def is_building_a_graph() -> bool:
    """Whether calls are being traced, so that a check of ours would end up in the graph."""
    return (
        is_jit_tracing()
        or torch.compiler.is_exporting()
        or (dispatch_mode_count() > 0 and any(_dispatch_mode(key) for key in _MODE_KEYS))
    )


def unobserved() -> AbstractContextManager[Any]:
    """Hides our own torch calls from modes, subclasses and transforms.

    Mostly this is one guard of torch's, written in C++, which Ctrl-C cannot leave half entered.
    """
    return _fully_hidden() if in_transform() or dispatch_mode_count() else no_torch_function()


@contextmanager
def _fully_hidden() -> Iterator[None]:
    with (
        no_torch_function(),
        _no_functorch() if in_transform() else nullcontext(),
        _no_dispatch_modes() if dispatch_mode_count() else nullcontext(),
    ):
        yield


def keep_from_dynamo(*functions: Callable[..., Any], callees: bool = True) -> None:
    """Stops Dynamo from compiling the functions, and their callees, as frames of their own."""
    below = _SKIP if callees else _eval_frame._FrameAction.DEFAULT
    for function in functions:
        _eval_frame.set_code_exec_strategy(
            function.__code__, _eval_frame._FrameExecStrategy(_SKIP, below)
        )


def compiler_entry() -> tuple[type, str]:
    return require("OutputGraph", sys.modules[COMPILER_MODULE]), "call_user_compiler"


def traced_modes_entry() -> tuple[type, str]:
    """The method by which Dynamo asks whether a mode is on."""
    home = sys.modules["torch._dynamo.variables.torch_function"]
    return require("SymbolicTorchFunctionState", home), "in_torch_function_mode"


def let_dynamo_skip_module_call(function: object) -> None:
    """Dynamo goes straight to a module's `forward` only if it knows `Module.__call__` as plain."""
    home = sys.modules["torch._dynamo.variables.nn_module"]
    require("unpatched_nn_module_call", home)
    vars(home)["unpatched_nn_module_call"] = function


def traced_mode_types(state: Any) -> list[type]:
    return [mode.python_type() for mode in state.mode_stack]


def dynamo_is_imported() -> bool:
    return "torch._dynamo" in sys.modules


def compiled_autograd_is_on() -> bool:
    return bool(
        getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", 0)
    )


def is_compiled_node(node: Node) -> bool:
    return hasattr(function_of(node), "_aot_id")


#: Nodes are numbered in the order that a thread makes them. A leaf's node has the highest number.
sequence_number: Callable[[Node], int] = methodcaller("_sequence_nr")


def saved_tensors(node: Node) -> dict[str, Tensor] | None:
    """What a built-in node saved; `None` if unpacking would run hooks, as under checkpointing."""
    found = {}
    for attribute in dir(node):
        if attribute.startswith("_raw_saved_"):
            raw = getattr(node, attribute)
            if any(each.unpack_hook for each in (raw if isinstance(raw, tuple) else [raw])):
                return None
            value = getattr(node, attribute.removeprefix("_raw"))
            if isinstance(value, Tensor):
                name = attribute.removeprefix("_raw_saved_")
                found[{"self": "input", "result": "output"}.get(name, name)] = value
    return found


def has_tensor_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def version(tensor: Tensor) -> int:
    try:
        return tensor._version
    except RuntimeError:  # made in inference mode
        return 0


def schemas(op: object) -> list[Any]:
    """The schemas of an operator, or of every overload of a packet."""
    if isinstance(op, OpOverloadPacket):
        return list(op._schemas.values())  # type: ignore[attr-defined]
    return [op._schema] if isinstance(op, OpOverload) else []  # type: ignore[attr-defined]


def is_zero_tensor(tensor: Tensor) -> bool:
    return tensor._is_zerotensor()


def coo_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Indices and values, which the public methods refuse to give before `coalesce`."""
    return tensor._indices(), tensor._values()


def has_own_dispatch(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH


def unwrap_transforms(tensor: Tensor) -> tuple[Tensor, list[int]]:
    """The tensor inside functorch's wrappers, with batch dims in front, and their vmap levels."""
    if _is_legacy_batched(tensor):  # from `is_grads_batched`
        return torch._remove_batch_dim(tensor, 1, 1, 0), [0]
    if torch._is_functional_tensor(tensor):
        torch._sync(tensor)
        return unwrap_transforms(torch._from_functional_tensor(tensor))
    if not is_transformed(tensor):
        return tensor, []
    inner, levels = unwrap_transforms(_functorch.get_unwrapped(tensor))
    if not _functorch.is_batchedtensor(tensor):
        return inner, levels
    moved = inner.movedim(len(levels) + _functorch.maybe_get_bdim(tensor), len(levels))
    return moved, [*levels, _functorch.maybe_get_level(tensor)]


def collectives_so_far(tensor: Tensor) -> int | None:
    """For a DTensor, how many collectives have run on its mesh."""
    mesh = getattr(tensor, "device_mesh", None)
    if mesh is None:
        return None
    try:
        return sum(group._get_sequence_number_for_group() for group in mesh.get_all_groups())
    except RuntimeError:  # a backend that does not count them
        return None


def has_fake_peers() -> bool:
    """Whether collectives are only simulated, so that what they give is never written."""
    distributed = torch.distributed
    return (
        distributed.is_available()
        and distributed.is_initialized()
        and distributed.get_backend() == "fake"
    )


def collectives_are_put_off() -> bool:
    """Whether a collective returns before it has written, as when it is being coalesced."""
    return bool(torch.distributed.distributed_c10d._world.pg_coalesce_state) or has_fake_peers()


def thread_target(thread: threading.Thread) -> object:
    return getattr(thread, "_target", None)


def compiled_original(module: torch.nn.Module) -> torch.nn.Module:
    """The module inside `torch.compile`'s wrapper, or else the module itself."""
    return getattr(module, COMPILED_CHILD, module)


def is_in_flight(tensor: Tensor) -> bool:
    """Whether this is the wrapper of a collective's result that has not arrived."""
    return type(tensor).__name__ == "AsyncCollectiveTensor" and not tensor.completed  # type: ignore[attr-defined]


def masked_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    return tensor._masked_data, tensor._masked_mask  # type: ignore[attr-defined]


def function_of(node: Node) -> type | None:
    """The `autograd.Function` of a Python node."""
    return getattr(node, "_forward_cls", None)


def scaler_snapshot(scaler: Any) -> Callable[[], None]:
    """How to put a `GradScaler` back. Its `state_dict` would wait for the device."""
    names = ("_scale", "_growth_tracker")
    saved = {name: None if (t := getattr(scaler, name)) is None else t.clone() for name in names}

    def restore() -> None:
        vars(scaler).update({name: None if t is None else t.clone() for name, t in saved.items()})
        scaler._per_optimizer_states.clear()

    return restore


def is_fsdp1(module: object) -> bool:
    return any(each.__name__ == "FullyShardedDataParallel" for each in type(module).__mro__)


def is_fsdp2(module: object) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def is_joining(module: object) -> bool:
    """Whether a DDP model is inside `join`."""
    return bool(getattr(getattr(module, "_join_config", None), "enable", False))


def is_replica(module: object) -> bool:
    """Whether `DataParallel` made the module, for one call."""
    return "_is_replica" in vars(module)


#: Keys of a module's `__dict__`.
CHILDREN, PARAMETERS, BUFFERS = "_modules", "_parameters", "_buffers"
FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")


def wrapped_step(optimizer_type: type) -> CellType | None:
    """The variable in which torch's wrapper keeps the class's own `step`."""
    step = inspect.unwrap(
        require("step", optimizer_type),
        stop=lambda each: getattr(each, "__code__", None) is OPTIMIZER_STEP,
    )
    is_wrapper = getattr(step, "__code__", None) is OPTIMIZER_STEP
    return step.__closure__[OPTIMIZER_STEP.co_freevars.index("func")] if is_wrapper else None
