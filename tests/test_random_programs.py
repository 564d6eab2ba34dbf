"""Random programs do under `warn` exactly what they do unchecked.

A program is Python text, made from its seed alone, so a failure prints something to paste. Each
line runs whether or not the last one raised. `RANDOM_PROGRAMS=5000 pytest ...` runs more of them.
"""

import os
import random
import re
import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F

from torchseterr import NumericalWarning, errstate

PROGRAMS, PER_TEST, LINES = int(os.environ.get("RANDOM_PROGRAMS", "400")), 50, 24

NAMES = "abcde"
FLOATS = ["float32", "float32", "float16", "bfloat16", "float64"]
# Each <word> in a template is replaced by one of that word's choices, which may hold more of them.
CHOICES = {
    "new": list(NAMES),
    "x": [*NAMES, *NAMES, "p", "q"],
    "target": ["<x>", "<x>", "<x><view>"],
    "float": [f"torch.{name}" for name in FLOATS],
    "dtype": ["<float>"] * 6 + ["torch.int64", "torch.int16", "torch.uint8", "torch.complex64"],
    "number": ["0", "2", "-1", "0.5", "300", "1e30", "-1e9", "inf", "-inf", "nan"],
    "infinity": ["inf", "-inf"],
    "operand": ["<x>", "<x>", "<number>"],
    "dim": ["0", "-1"],
    "row": ["0", "1", "2", "-1", "0", "1", "3"],
    "rows": ["tensor([0, 2, 1])", "tensor([2, 0, 1])", "tensor([1, 1, 0])", "tensor([0, -1, 1])", "tensor([0, 1, 7])", "tensor([-9, 1, 2])"],
    "mask": ["above", "~above", "torch.ones_like(above)", "(<x> > 0)", "<x>.isnan()"],
    "view": ["[<row>]", ".t()", ".t()", "[:, :]", "[:, 1:]", "[::2]", ".view(3, 3)", ".diagonal()", ".detach()", ".data", "[:1].expand(3, 3)", ".unbind()[0]", ".chunk(1)[0]", "[:0]"],
    "unary": "exp log sqrt rsqrt reciprocal square neg abs tanh sigmoid relu acos log1p nan_to_num".split(),
    "binary": "add sub mul div pow remainder".split(),
    "reduction": "sum mean prod amax amin logsumexp var cumsum cumprod softmax log_softmax".split(),
    "mode": ["nullcontext()"] * 7 + ["torch.no_grad()"] * 3 + ["torch.inference_mode()", "torch.autocast('cpu', torch.bfloat16)"],
    "optimizer": ["SGD([p, q], 0.1, momentum=0.9)", "SGD([p, q], 1e4, foreach=True)", "Adam([p, q])", "AdamW([p, q], foreach=True)", "Adam([p, q], fused=True)", "RMSprop([p, q], eps=0)", "Adagrad([p, q])"],
    "fresh": [
        "torch.randn(3, 3).to(<dtype>)",
        "(torch.rand(3, 3) * 120).to(<dtype>)",
        "torch.randn(3, 3, dtype=<float>, requires_grad=True)",
        "torch.randn(3, 3).masked_fill(above, <infinity>).to(<float>)",
        "p * q",
    ],
    "computes": [
        "<fresh>",
        "<x><view>",
        "<x>.clone()",
        "<x>.to(<dtype>)",
        "<x>.<unary>()",
        "<x>.<binary>(<operand>)",
        "<x>.<reduction>(<dim>)",
        "<x> @ <x>",
        "F.linear(<x>, p, q[0])",
        "F.layer_norm(<x>, (3,))",
        "F.normalize(<x>, dim=<dim>)",
        "F.batch_norm(<x>, <x>.detach()[0], <x>.detach()[1], training=True)",
        "F.cross_entropy(<x>, <rows>)",
        "F.scaled_dot_product_attention(<x>, <x>, <x>, <mask>)",
        "F.embedding(<rows>, <x>, max_norm=1.0)",
        "torch.cat([<x>, <x>])[1:4]",
        "<x>[<rows>]",
        "<x>.sort(<dim>).values",
        "<x>.masked_fill(<mask>, <infinity>)",
        "torch.where(<mask>, <x>, <operand>)",
        "torch.minimum(<x>, <x>)",
        "torch.full((3, 3), <infinity>, dtype=<float>).triu(1) + <x>",
    ],
    "draws": [
        "<new> = F.dropout(<x>)",
        "<new> = F.gumbel_softmax(<x>)",
        "<new> = F.rrelu(<x>, training=True)",
        "<new> = torch.normal(<x>, 6e4)",
        "<new> = torch.bernoulli(<x>.sigmoid())",
        "<new> = torch.multinomial(<x>.softmax(-1), 3)",
        "F.dropout(<target>, inplace=True)",
        "<target>.normal_(0, 6e4)",
    ],
    "writes": [
        "<target>.<unary>_()",
        "<target>.<binary>_(<operand>)",
        "<x>[<row>].<binary>_(<x>[<row>])",
        "<target>.copy_(<x>)",
        "<target>.fill_(<number>)",
        "<target>.clamp_(-1, 1)",
        "<target>.masked_fill_(<mask>, <infinity>)",
        "<target>.addmm_(<x>, <x>)",
        "<target>.lerp_(<x>, 0.5)",
        "torch.<binary>(<x>, <x>, out=<x>)",
        "torch._foreach_mul_([<x>, <x>], <number>)",
    ],
    "indexed": [
        "<x>[<row>] = <number>",
        "<x>[<row>, <row>] = <x>[<row>, <row>] * <number>",
        "<x>[<rows>] = <operand>",
        "<x>[<mask>] = <number>",
        "<x>[:, <row>] /= <x>[<row>]",
        "<x>[<rows>, <rows>] += <number>",
        "<target>.index_put_((<rows>,), <like>, accumulate=True)",
        "<target>.index_put_((<rows>, <rows>), <like>[0])",
        "<target>.index_add_(<dim>, <rows>, <like>)",
        "<target>.index_copy_(<dim>, <rows>, <like>)",
        "<target>.index_fill_(<dim>, <rows>, <number>)",
        "<target>.scatter_(<dim>, <rows>.expand(3, 3), <like>)",
        "<target>.scatter_add_(<dim>, <rows>.expand(3, 3), <like>)",
        "<target>.scatter_reduce_(<dim>, <rows>.expand(3, 3), <like>, 'prod')",
        "<target>.put_(<rows>, <like>[0], accumulate=True)",
    ],
    "like": ["<x>", "<x>.to(<same>.dtype, copy=True)", "(<same>.detach() * <number>).to(<same>.dtype)"],
    "faults": [
        "<new> = <x> / (<x> * 0)",
        "<new> = (<x> * 0).sqrt() + p",
        "<new> = (<x> * 200).exp()",
        "<new> = (<x> * 1e6).half()",
        "<new> = <x>.masked_fill(torch.ones_like(above), -inf).softmax(-1)",
        "<x>.data[<row>, <row>] = nan",
    ],
    "learns": [
        "<x>.sum().backward()",
        "(<x> * p).mean().backward(retain_graph=True)",
        "(p * q * <number>).sqrt().sum().backward()",
        "(<new>,) = torch.autograd.grad((<x> * p).square().sum(), p, create_graph=True)",
        "(p @ q.to(p.dtype)).square().sum().backward(); optimizer.step()",
        "optimizer.step()",
        "optimizer.zero_grad()",
        "torch.nn.utils.clip_grad_norm_([p, q], 1.0)",
        "<x>.requires_grad_()",
        "<x>.retain_grad()",
    ],
    "line": ["<new> = <computes>"] * 5 + ["<writes>", "<indexed>", "<learns>"] * 2 + ["<draws>", "<faults>"],
}  # fmt: skip


def expand(template, generator):
    """`<same>` is the first tensor that the line names."""
    text = template
    while match := re.search(r"<(?!same)(\w+)>", text):
        text = text[: match.start()] + generator.choice(CHOICES[match[1]]) + text[match.end() :]
    return re.sub("<same>", lambda _: re.search(rf"\b[{NAMES}pq]\b", text)[0], text)


def program_of(seed):
    templates = [
        "above = torch.ones(3, 3, dtype=torch.bool).triu(1)",
        *(f"{name} = torch.nn.Parameter(torch.randn(3, 3, dtype=<float>))" for name in "pq"),
        "optimizer = torch.optim.<optimizer>",
        *(f"{name} = <fresh>" for name in NAMES),
        *["with <mode>: <line>"] * LINES,
    ]
    generator = random.Random(seed)
    return [expand(each, generator).removeprefix("with nullcontext(): ") for each in templates]


def bits(tensor):
    values = tensor.detach().resolve_conj().clone(memory_format=torch.contiguous_format)
    return tensor.dtype, tensor.shape, values.view(-1).view(torch.uint8).numpy().tobytes().hex()


def state_of(variables):
    state = {"random state": torch.get_rng_state().numpy().tobytes()}
    for name in (*NAMES, "p", "q"):
        tensor = variables[name]
        state[name] = bits(tensor), tensor.stride(), tensor.requires_grad, tensor.is_inference()
        state[f"{name}._version"] = None if tensor.is_inference() else tensor._version
        try:
            state[f"{name}.grad_fn"] = type(tensor.grad_fn).__name__
            has_grad = (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not None
            state[f"{name}.grad"] = has_grad and (bits(tensor.grad), tensor.grad.requires_grad)
        except RuntimeError as error:  # a view whose base was written in another grad mode
            state[f"{name}.grad_fn"] = str(error)
    for number, moments in enumerate(variables["optimizer"].state.values()):
        state |= {f"{key} {number}": bits(value) for key, value in moments.items()}
    return state


def run(lines, checked):
    """All that a program could notice, and how many faults were reported."""
    variables = {"torch": torch, "F": F, "tensor": torch.tensor, "nullcontext": nullcontext}
    variables |= {"inf": torch.inf, "nan": torch.nan}
    observed = {}
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        with errstate(all="warn") if checked else nullcontext():
            for line in lines:
                try:
                    exec(compile(line, "program.py", "exec"), variables)
                except Exception as error:
                    observed[f"error {len(observed)}"] = line, type(error).__name__, str(error)
    others = [
        (w.category.__name__, str(w.message)) for w in shown if w.category is not NumericalWarning
    ]
    observed["warnings"] = sorted(set(others))
    observed["grad mode"] = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    return observed | state_of(variables), len(shown) - len(others)


def difference(lines):
    (plain, _), (checked, _) = run(lines, False), run(lines, True)
    for key in checked | plain:
        if plain.get(key) != checked.get(key):
            return f"{key}\n  unchecked: {plain.get(key)!s:.300}\n  checked:   {checked.get(key)!s:.300}"
    return None


def shortened(lines):
    for position in reversed(range(len(lines) - LINES, len(lines))):
        if difference(fewer := lines[:position] + lines[position + 1 :]):
            lines = fewer
    return lines


@pytest.fixture(autouse=True)
def every_warning_of_torch():
    """Some are otherwise given once in a process, and so only to the run that comes first."""
    before = torch.is_warn_always_enabled()
    torch.set_warn_always(True)
    yield
    torch.set_warn_always(before)


@pytest.mark.parametrize("start", range(0, PROGRAMS, PER_TEST))
def test_warn_changes_nothing(start):
    failed = [seed for seed in range(start, start + PER_TEST) if difference(program_of(seed))]
    if failed:
        lines = shortened(program_of(failed[0]))
        report = [f"seeds {failed} differ. The first, shortened:", *lines, "", difference(lines)]
        pytest.fail("\n".join(map(str, report)), pytrace=False)


def test_the_programs_repeat_and_have_faults_errors_and_mostly_lines_that_work():
    faults = errors = 0
    for seed in range(30):
        observed, _ = run(lines := program_of(seed), False)
        assert run(lines, False) == (observed, 0)
        errors += sum(key.startswith("error") for key in observed)
        faults += run(lines, True)[1]
    assert faults > 30
    assert 0.05 < errors / (30 * LINES) < 0.45
