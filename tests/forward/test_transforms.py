"""Autograd's transforms, other people's modes, and tracing."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from support import assert_silent_and_unchanged, events, first_event, is_here
from torch import func, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from torchseterr import errstate, seterr


def root(x):
    return (x * 2).sqrt().sum()  # here


def backward_of(run):
    def program(x):
        x = x.clone().requires_grad_()
        run(x).backward()
        return x.grad

    return program


SELECTIVE = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mul.Tensor])
DIFFERENTIATING = {
    "checkpoint": backward_of(partial(checkpoint, root, use_reentrant=False)),
    "reentrant": backward_of(partial(checkpoint, root, use_reentrant=True)),
    "selective": backward_of(partial(checkpoint, root, use_reentrant=False, context_fn=SELECTIVE)),
    "grad": func.grad(root),
    "vmap_grad": func.vmap(func.grad(root)),
    "jacrev": func.jacrev(root),
    "jacfwd": func.jacfwd(root),
    "hessian": func.hessian(root),
    "vectorized": partial(torch.autograd.functional.jacobian, root, vectorize=True),
}
ALL = DIFFERENTIATING | {
    "vmap": func.vmap(root, in_dims=1),
    "nested_vmap": func.vmap(func.vmap(root)),
    "functionalize": func.functionalize(root),
    "inference_mode": torch.inference_mode()(root),
}


@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize("name", ALL)
def test_a_transform_is_unchanged_and_names_a_forward_fault(name, deferred):
    assert_silent_and_unchanged(lambda: ALL[name](torch.rand(2, 3) + 1), deferred=deferred)
    with events(deferred=deferred) as found:
        ALL[name](torch.tensor([[1.0, -1.0, 1.0]] * 2))
    assert [(event.category, event.phase, is_here(event)) for event in found] == [
        ("invalid", "forward", True)
    ]


@pytest.mark.parametrize("name", DIFFERENTIATING)
def test_a_transform_names_a_fault_in_a_derivative(name):
    event = first_event(lambda: DIFFERENTIATING[name](torch.zeros(1, 1)))
    assert (event.category, is_here(event)) == ("divide", True)


def test_vmap_is_judged_per_element():
    masked = torch.tensor([[-torch.inf, 1.0], [1.0, -3e38]])
    event = first_event(lambda: func.vmap(torch.mul, (1, None))(masked, torch.tensor([2.0, 2.0])))
    assert (event.category, event.count) == ("over", 1)


class FunctionLog(TorchFunctionMode):
    def __init__(self):
        self.calls = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.calls.append(func)
        return func(*args, **(kwargs or {}))


class DispatchLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append(func)
        return func(*args, **(kwargs or {}))


def small_step(value):
    x = nn.Parameter(torch.full((2,), value))
    root(x.half().float().add_(0) + (torch.arange(2) * 0)).backward()
    torch.optim.SGD([x]).step()


@pytest.mark.parametrize("mode", [FunctionLog, DispatchLog])
@pytest.mark.parametrize("ours_first", [False, True])
@pytest.mark.parametrize("value", [1.0, 0.0, -1.0])
def test_other_modes_see_the_same_calls_and_hide_no_fault(mode, ours_first, value):
    small_step(value)
    with mode() as alone:
        small_step(value)
    other, ours = mode(), events()
    with ours if ours_first else other as a, other if ours_first else ours as b:
        small_step(value)
    assert other.calls == alone.calls
    assert [is_here(event) for event in (a if ours_first else b)] == [True] * (value <= 0)


def test_seterr_outlives_the_mode_that_it_was_called_in():
    with errstate():
        with FunctionLog():
            seterr(all="raise")
        with pytest.raises(FloatingPointError):
            torch.zeros(1).log()


def test_set_default_device():
    def program():
        with errstate(all="raise"):
            torch.set_default_device("meta")
            assert torch.zeros(1).log().is_meta
        with events() as found:
            torch.set_default_device("cpu")
            torch.set_default_device(None)
            torch.zeros(1).log()
        return len(found)

    with ThreadPoolExecutor(1) as pool:  # the default device outlives a test
        assert pool.submit(program).result() == 1


TRACERS = {
    "export": lambda model, x: torch.export.export(model, (x,)).graph_module.code,
    "strict_export": lambda model, x: (
        torch.export.export(model, (x,), strict=True).graph_module.code
    ),
    "make_fx": lambda model, x: make_fx(model)(x).code,
    "jit_trace": lambda model, x: [
        n.kind() for n in torch.jit.trace(model, x).inlined_graph.nodes()
    ],
    "jit_script": lambda model, x: [
        n.kind() for n in torch.jit.script(model).inlined_graph.nodes()
    ],
    "symbolic_trace": lambda model, x: torch.fx.symbolic_trace(model).code,
}


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", TRACERS)
def test_tracing_gives_the_same_graph(name):
    if name.startswith("jit") and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Softmax(-1))
    if name == "jit_script":
        model.append(nn.TransformerEncoderLayer(4, 2, 4))
    with errstate(all="raise"):
        checked = TRACERS[name](model, torch.ones(2, 4))
    assert checked == TRACERS[name](model, torch.ones(2, 4))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_attention_keeps_its_fast_path():
    def program():
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1)
        padding = torch.tensor([[False, False, True], [False, True, True]])
        with torch.no_grad():
            output = encoder.eval()(torch.randn(2, 3, 8), src_key_padding_mask=padding)
        assert not output[padding].any()  # which only the fast path leaves zero
        return output

    assert_silent_and_unchanged(program)


def test_version_counters_and_exceptions_are_unchanged():
    def program():
        x, out = torch.ones(3), torch.empty(0)
        x.add_(1), torch._foreach_mul_([x], 2), torch.add(x, 1, out=out)
        y = torch.ones(1, requires_grad=True).exp()
        y.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.backward()
        with pytest.raises(TypeError):
            x + "1"
        return x._version, out._version

    assert_silent_and_unchanged(program)


def test_off_nothing_is_installed():
    def attributes():
        owners = (torch.autograd, threading.Thread, ThreadPoolExecutor, torch.amp.GradScaler)
        owners += (sys.modules["torch.optim.adam"],)
        return [dict(vars(owner)) for owner in owners], type(torch.overrides)

    before = attributes()
    for scope, same in (
        (nullcontext(), True),
        (errstate(all="ignore"), True),
        (errstate(all="warn"), False),
    ):
        with scope:
            assert (attributes() == before) == same
    assert attributes() == before
