"""The Python half of the backend: the module `torch.gpu`, and what `nn.DataParallel` needs."""

import contextlib
import types
from unittest import mock

import torch

NAME = "gpu"
_generators = [torch.Generator(), torch.Generator()]


def register() -> None:
    torch.utils.rename_privateuse1_backend(NAME)
    for index, generator in enumerate(_generators):
        torch.ops.simulated_device.use_generator(index, generator)
    _seed_all(torch.initial_seed())
    torch._register_device_module(NAME, _device_module())
    torch.utils.generate_methods_for_privateuse1_backend()
    # DataParallel calls these three, which exist for CUDA only.
    torch._C._scatter = _scatter
    torch._C._gather = _gather
    torch._C._broadcast_coalesced = _broadcast


def _device_module() -> types.ModuleType:
    """As much of `torch.cuda` as torch looks for in the module of another backend."""
    module = types.ModuleType(f"torch.{NAME}")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: len(_generators),
        current_device=torch.accelerator.current_device_index,
        set_device=torch.accelerator.set_device_index,
        device=lambda device: torch.accelerator.device_index(_index_of(device)),
        get_rng_state=lambda device=NAME: _generators[_index_of(device)].get_state(),
        set_rng_state=lambda state, device=NAME: _generators[_index_of(device)].set_state(state),
        manual_seed_all=_seed_all,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        Stream=torch.Stream,
        current_stream=torch.accelerator.current_stream,
        stream=lambda stream: stream or contextlib.nullcontext(),
        synchronize=torch.accelerator.synchronize,
    )
    return module


def _index_of(device: int | str | torch.device) -> int:
    if isinstance(device, str):
        with torch._C.DisableTorchFunction():  # a mode sees even the making of a `torch.device`
            device = torch.device(device)
    index = device if isinstance(device, int) else device.index
    return torch.accelerator.current_device_index() if index is None else index


def _seed_all(seed: int) -> None:
    """Each device draws other numbers than the CPU, so that a mix-up of streams shows."""
    for offset, generator in enumerate(_generators, start=1):
        generator.manual_seed((seed + offset) % 2**64)


def scaler_as_on_mps() -> contextlib.AbstractContextManager:
    """`GradScaler` unscales in float64 unless its device equals `torch.device("mps:0")`.

    In this context that expression, in the scaler's module alone, is the simulated device.
    """
    seen_by_scaler = types.SimpleNamespace(**vars(torch))
    seen_by_scaler.device = lambda name: torch.device(name.replace("mps", NAME))
    return mock.patch.object(torch.amp.grad_scaler, "torch", seen_by_scaler)


# The real ones are written in C++, where no function mode sees the ops that they are made of.


def _scatter(tensor, devices, chunk_sizes, dim, streams):
    with torch._C.DisableTorchFunction():
        parts = tensor.split(chunk_sizes, dim) if chunk_sizes else tensor.chunk(len(devices), dim)
        return [part.to(f"{NAME}:{index}") for part, index in zip(parts, devices, strict=False)]


def _gather(parts, dim, destination):
    with torch._C.DisableTorchFunction():
        device = "cpu" if destination == -1 else f"{NAME}:{destination}"
        return torch.cat([part.to(device) for part in parts], dim)


def _broadcast(tensors, devices, buffer_size):
    with torch._C.DisableTorchFunction():
        return [[tensor.detach().to(f"{NAME}:{index}") for tensor in tensors] for index in devices]
