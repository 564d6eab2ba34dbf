"""The alternatives, each as a scope around a step."""

import warnings
from contextlib import ExitStack, contextmanager

import torch
from torch.overrides import TorchFunctionMode


class EmptyMode(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@contextmanager
def detect_anomaly():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Anomaly Detection")
        with torch.autograd.detect_anomaly():
            yield


@contextmanager
def hooks_and_detect_anomaly(model):
    def check(module, args, output):
        for tensor in output if isinstance(output, tuple) else [output]:
            if isinstance(tensor, torch.Tensor) and (tensor.isnan().any() or tensor.isinf().any()):
                raise FloatingPointError(module)

    with ExitStack() as stack, detect_anomaly():
        for module in model.modules():
            stack.enter_context(module.register_forward_hook(check))
        yield


@contextmanager
def removing_new_hooks(model):
    before = {module: set(module._forward_hooks) for module in model.modules()}
    yield
    for module, keys in before.items():
        for key in set(module._forward_hooks) - keys:
            del module._forward_hooks[key]


@contextmanager
def debug_underflow_overflow(model):
    from transformers.debug_utils import DebugUnderflowOverflow

    with removing_new_hooks(model):
        DebugUnderflowOverflow(model)
        yield


@contextmanager
def sherlorch_trace():
    import sherlorch

    with sherlorch.trace():
        yield
