"""What we assume of each private API, on the torch that is installed."""

import sys

import pytest
import torch
from support import python
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.overrides import BaseTorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from torchseterr import _torch_private as private


@pytest.mark.parametrize("name", ["_C._profiler.gather_traceback", "autograd._engine_run_backward"])
def test_a_missing_api_stops_checking_from_starting(name):
    result = python(
        "-c", f"import torch, torchseterr; del torch.{name}; torchseterr.seterr('raise')"
    )
    assert "torchseterr cannot check torch" in result.stderr
    assert name in result.stderr.splitlines()[-1]


def test_the_mode_stack():
    with BaseTorchFunctionMode() as lower, torch.device("cpu"):
        first, device = private.function_modes()
        private.set_function_modes([device, first])
        assert private.function_modes() == [device, lower]
        assert not private.is_default_device_mode(device)


def test_unobserved_hides_calls_and_restores_everything():
    x = torch.ones(2, 2, requires_grad=True)
    with FlopCounterMode(display=False) as counter, torch.device("meta"):
        with private.unobserved():
            x @ x
            assert torch.ones(1).is_cpu
        assert counter.get_total_flops() == 0
        assert (x @ x).requires_grad
    assert counter.get_total_flops() > 0


def test_tracing_is_noticed():
    assert not private.is_building_a_graph()
    with FakeTensorMode():
        assert private.is_building_a_graph()


def test_a_captured_traceback_starts_at_the_caller():
    stack, line = private.gather_traceback(True, False, False), sys._getframe().f_lineno
    innermost = private.read_traceback(stack)[0]
    assert (innermost["filename"], innermost["line"]) == (__file__, line)


def test_a_modules_forward_is_called_from_the_known_frame():
    class Probe(nn.Module):
        def forward(self):
            return sys._getframe(1).f_code

    assert Probe()() is private.MODULE_CALL


def test_nodes():
    x, seen = torch.ones(2, requires_grad=True), []
    first = private.next_sequence_number()
    y = x.exp()
    assert private.sequence_number(y.grad_fn) == first
    assert list(private.saved_tensors(y.grad_fn)) == ["output"]
    assert private.saved_tensors(checkpoint(torch.exp, x, use_reentrant=False).grad_fn) is None
    assert type(y.grad_fn.next_functions[0][0]) is private.AccumulateGrad
    y.grad_fn.register_hook(lambda *_: seen.extend([private.running_node(), private.graph_task()]))
    y.sum().backward()
    assert seen[0] is y.grad_fn
    assert seen[1] != private.graph_task() == -1


def test_a_compiled_node_is_told_from_other_python_nodes():
    x = torch.ones(2, requires_grad=True)
    compiled = torch.compile(lambda x: x.exp(), backend="aot_eager")(x).grad_fn
    other = checkpoint(torch.exp, x, use_reentrant=True).grad_fn
    assert isinstance(other, private.PythonNode)
    assert (private.is_compiled_node(compiled), private.is_compiled_node(other)) == (True, False)


def test_views_share_a_storage_key_and_a_version():
    x = torch.ones(4)
    view = x[1:].add_(1)
    assert private.storage_key(view) == private.storage_key(x) != private.storage_key(x.clone())
    assert (private.view_base(view) is x, private.version(x)) == (True, 1)


def test_batch_dimensions_come_first_outermost_first():
    def unwrap(x):
        with private.unobserved():
            seen.append(private.unwrap_transforms(x))
        return x

    seen = []
    torch.vmap(torch.vmap(unwrap, in_dims=1), in_dims=1)(torch.ones(2, 3, 4))
    assert (seen[0][0].shape, seen[0][1]) == ((3, 4, 2), [1, 2])


def test_a_scaler_can_be_put_back():
    scaler = torch.amp.GradScaler("cpu", 8.0)
    scaler.scale(torch.ones(1))
    restore = private.scaler_snapshot(scaler)
    scaler.update(2.0)
    restore()
    assert scaler.get_scale() == 8
