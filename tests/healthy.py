"""A program for each way in which correct code holds NaN or inf. Model-labelled."""

import copy
import io
from math import inf, nan

import torch
import torch.nn.functional as F
from torch import distributions, nn, tensor
from torch._subclasses import FakeTensorMode

HEALTHY = []
healthy = HEALTHY.append


@healthy
def creating_moving_comparing_and_printing():
    x = tensor([[nan, inf], [-inf, 1.0]])
    torch.save(x, io.BytesIO())
    moved = torch.stack([x.t().flip(0), copy.deepcopy(x).double().float()])[1, [0, 1]]
    torch.testing.assert_close(moved, x, equal_nan=True)
    return moved, x > 0, x.max(), x.sort().values, len(str(x)), F.pad(x, (1, 1), value=nan)


@healthy
def nan_aware_functions():
    x = tensor([[nan, nan], [1.0, nan]])
    return x.nanmean(1), x.nansum(), x.nan_to_num() + 1, torch.fmax(x, x)


@healthy
def masks_in_attention():
    q = torch.randn(1, 4, 8, requires_grad=True)
    mask = nn.Transformer.generate_square_subsequent_mask(4)
    by_hand = torch.baddbmm(mask, q, q.mT).div(3).log_softmax(-1).exp() @ q
    (by_hand + F.scaled_dot_product_attention(q, q, q, mask)).sum().backward()
    return q.grad


@healthy
def mask_values_that_round_to_minus_infinity():
    lowest = torch.full((2,), torch.finfo(torch.float32).min)
    keep = tensor([1.0, 0.0], dtype=torch.float16)
    in_place = torch.full((20_000,), -99.0, dtype=torch.float16)
    in_place += torch.finfo(torch.float16).min
    return lowest + lowest, lowest / 0.7, lowest.bfloat16(), tensor(-1e9).half(), (1 - keep) * -1e9


@healthy
def masks_spelled_with_a_minus():
    return -tensor(inf), -torch.ones(2) * inf, torch.ones(2) * -inf, -tensor([inf, inf])


@healthy
def filled_infinities():
    x = torch.rand(3, 3)
    assigned, diagonal = x.clone(), x.clone().fill_diagonal_(inf)
    assigned[0] = inf
    filled = [
        assigned,
        diagonal,
        torch.where(x > 0.5, x, inf),
        torch.where(x > 0.5, x, tensor(inf)),
    ]
    filled += [
        x.masked_fill(x > 0.5, inf),
        torch.full_like(x, inf),
        F.pad(x[:2], (0, 0, 1, 0), value=inf),
    ]
    return (torch.stack(filled).transpose(1, 2).contiguous()[:, [0, 2]] * 2 + 1).half().sum(1)


@healthy
def other_ways_to_write_an_infinity():
    x = torch.randn(3)
    padded = nn.utils.rnn.pad_sequence([x, x[:1]], padding_value=inf)
    empty = torch.segment_reduce(x, "min", lengths=tensor([3, 0]))
    return padded + 1, F.threshold(x, 0.0, inf) + 1, empty + 1


@healthy
def a_marked_tensor_lends_its_dtype():
    distances = torch.full((2, 3), inf)
    return (
        torch.arange(3).to(distances),
        distances.new_tensor([1.0, 2.0]),
        torch.ones(5).type_as(distances),
    )


@healthy
def sentinel_changes_sign():
    return (-torch.full((2,), -inf) + 1).abs().sqrt()


@healthy
def infinity_as_a_bound():
    x = nn.Parameter(torch.randn(3))
    x.sum().backward()
    nn.utils.clip_grad_norm_([x], inf), nn.utils.clip_grad_norm_([x], 1.0, inf)
    return x.clamp(-inf, inf), x.norm(inf), torch.minimum(tensor([inf, 1.0]), tensor([inf, inf]))


@healthy
def modular_bit_operations():
    x = tensor([2**30, -1], dtype=torch.int32)
    return x << 5, ~x, x ^ (x >> 3), x.view(torch.uint8)


@healthy
def integers_at_their_limits():
    x = tensor([2**63 - 2, -(2**63) + 1])
    return x + tensor([1, -1]), x // 3, tensor([255.9, -0.9]).byte(), tensor([65519.0]).half()


@healthy
def uninitialised_memory():
    torch.full((4096,), 1e30)  # freed at once, and likely to be handed out again
    return torch.empty(4096).half().shape[0], torch.empty(4096).char().shape[0]


@healthy
def bad_gradient_that_is_discarded():
    x = tensor([-1.0, 4.0], requires_grad=True)
    (x.relu().sqrt() + x.clamp(min=0).pow(0.5)).sum().backward()
    return x.grad


@healthy
def bad_gradient_that_a_hook_repairs():
    x = torch.zeros(1, requires_grad=True)
    x.register_hook(lambda grad: grad.nan_to_num(posinf=0))
    x.sqrt().backward()
    return x.grad


@healthy
def bad_gradient_that_leaves_a_checkpoint_and_is_discarded():
    x = tensor([-1.0, 4.0], requires_grad=True)
    torch.utils.checkpoint.checkpoint(torch.sqrt, x.relu(), use_reentrant=True).sum().backward()
    return x.grad


@healthy
def bad_gradient_that_nobody_asked_for():
    x, y = torch.zeros(1, requires_grad=True), torch.ones(1, requires_grad=True)
    return torch.autograd.grad(x.sqrt() * y, y)


@healthy
def forbidden_transitions_in_a_parameter():
    transitions = nn.Parameter(tensor([[0.0, -inf], [1.0, 2.0]]))
    optimizer = torch.optim.AdamW([transitions])
    for _ in range(2):
        transitions.logsumexp(1).sum().backward()
        optimizer.step()
    return transitions


def _scaled_training(**options):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    device = model[0].weight.device.type
    optimizer, scaler = (
        torch.optim.Adam(model.parameters(), **options),
        torch.amp.GradScaler(device, 2.0**20),
    )
    for _ in range(10):
        optimizer.zero_grad()
        for _ in range(2):
            with torch.autocast(device, torch.float16):
                loss = (model(torch.randn(4, 4)).float() - 3).square().mean()
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    assert 1 < scaler.get_scale() < 2.0**20
    return list(model.parameters())


healthy(_scaled_training)


@healthy
def scaler_with_a_fused_optimizer():
    return _scaled_training(fused=True)


@healthy
def log_probability_of_zero():
    outside = distributions.Uniform(0.0, 1.0, validate_args=False).log_prob(tensor([0.5, 2.0]))
    return (outside + 1).exp(), outside.logsumexp(0)


@healthy
def truncated_normal_at_its_edge():
    return nn.init.trunc_normal_(torch.empty(4000, dtype=torch.bfloat16), std=0.02)


@healthy
def tensors_without_values():
    with FakeTensorMode():
        torch.zeros(2).log().mul_(2).long()
    freed = torch.ones(4)
    freed.untyped_storage().resize_(0)
    meta = torch.zeros(2, device="meta", requires_grad=True)
    meta.log().half().sum().backward()
    zero = torch._efficientzerotensor(3)
    return freed.view(2, 2).shape[0], (zero * torch.ones(3)).clone(), torch.ones(0).log().int() + 1


@healthy
def tensors_that_reductions_refuse():
    x = torch.rand(2, 2, device="cpu")
    return (
        (x.to_mkldnn() * 2).to_dense(),
        torch.quantize_per_tensor(x * 99, 0.1, 0, torch.quint8).relu().dequantize(),
        x.to(torch.float8_e5m2).t().clone().float(),
        x.to(torch.uint16).to(torch.uint64).long(),
        x.chalf().cfloat().conj() * 2,
        (x.to_sparse_bsr((1, 1)) * 2).to_dense(),
        torch.masked.masked_tensor(x.masked_fill(x > 0.5, nan), x <= 0.5).exp().to_tensor(0),
    )


@healthy
def sparse_check_is_the_callers():
    return torch.sparse_coo_tensor([[5]], [1.0], (2,), check_invariants=False).shape[0]
