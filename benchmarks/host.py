"""Host overhead per call: every op and module on tiny tensors, compared with torch's. It needs no GPU.

On a GPU both providers run normally. Without one, vgkern's Triton ops take their GPU path to a stub CUDA driver, the
losses run their CPU kernels through the same dispatch code, and torch runs on the CPU with one thread.
A shape is batch_size x num_heads x seqlen x head_dim.
"""

import contextlib
import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import vgkern
from benchmarks import new_lengths
from benchmarks.attention import make_projected_tensor
from benchmarks.attention_loss import compute_sentence_losses, make_ragged_windows
from benchmarks.case import VGKERN, BenchmarkConfig, Case
from benchmarks.counts import count_launches_and_allocations
from benchmarks.dropout_norm import apply_torch_activation_dropout, apply_torch_add_norm
from benchmarks.formulas import compute_giou
from benchmarks.span_loss import compute_naive_span_loss, make_ordered_spans
from benchmarks.timing import time_providers
from vgkern.ops import backends

TINY_SHAPES: dict[str, tuple[int, ...]] = {"2x2x8x16": (2, 2, 8, 16)}
DROPOUT_P = 0.1

Providers = dict[str, Callable[[], Any]]
Leaves = dict[str, Sequence[Tensor]]


def get_sdpa_dropout_p(config: BenchmarkConfig, dropout_p: float) -> float:
    """Return 0 on a CPU, where SDPA is one fused op only without dropout. On a GPU it always is."""
    return dropout_p if config.device.type == "cuda" else 0.0


def generate_attention_providers(
    config: BenchmarkConfig, shape: tuple[int, ...], training: bool
) -> Iterator[tuple[str, Providers, Leaves]]:
    batch_size, _, seqlen, _ = shape
    x, y = ([make_projected_tensor(config, *shape).requires_grad_(training) for _ in "qkv"] for _ in "xy")
    padding = (torch.arange(seqlen, device=config.device) == seqlen - 1).repeat(batch_size, 1)
    additive_mask = torch.where(padding, -torch.inf, 0)[:, None, None].to(config.dtype)
    windows = make_ragged_windows(config, batch_size, seqlen, seqlen)
    dropout_p = DROPOUT_P * training
    sdpa_dropout_p = get_sdpa_dropout_p(config, dropout_p)

    def run_sdpa(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(query, key, value, additive_mask, sdpa_dropout_p)

    def run_torch_attention_and_loss() -> tuple[Tensor, Tensor]:
        weights = (x[0] @ x[1].mT * shape[3] ** -0.5 + additive_mask).softmax(-1)
        return F.dropout(weights, dropout_p) @ x[2], compute_sentence_losses(weights.mean(1), windows)

    def run_attention() -> Tensor:
        return vgkern.attention(x[0], x[1], x[2], dropout_p=dropout_p, key_padding_mask=padding)

    def run_co_attention() -> tuple[Tensor, Tensor]:
        return vgkern.co_attention(x, y, x_padding_mask=padding, y_padding_mask=padding, dropout_p=dropout_p)

    def run_proposal_attention() -> tuple[Tensor, Tensor]:
        return vgkern.proposal_attention(x[0], x[1], x[2], windows, key_padding_mask=padding, dropout_p=dropout_p)

    comparisons: list[tuple[str, Any, Any, list[Tensor]]] = [
        ("attention", run_attention, lambda: run_sdpa(x[0], x[1], x[2]), x),
        ("co_attention", run_co_attention, lambda: (run_sdpa(x[0], y[1], y[2]), run_sdpa(y[0], x[1], x[2])), x + y),
        ("proposal_attention", run_proposal_attention, run_torch_attention_and_loss, x),
    ]
    for label, fused_op, baseline, leaves in comparisons:
        yield label, {VGKERN: fused_op, "torch": baseline}, {VGKERN: leaves, "torch": leaves}


def generate_module_providers(
    config: BenchmarkConfig, shape: tuple[int, ...], training: bool
) -> Iterator[tuple[str, Providers, Leaves]]:
    batch_size, num_heads, seqlen, head_dim = shape

    def make_module(cls: Any, **options: Any) -> Any:
        return (
            cls(num_heads * head_dim, num_heads, DROPOUT_P, **options).to(config.device, config.dtype).train(training)
        )

    def make_tokens(*leading_shape: int) -> list[Tensor]:
        return [config.randn(*leading_shape, num_heads * head_dim).requires_grad_(training) for _ in range(2)]

    def collect_leaves(
        inputs: list[Tensor], fused_module: torch.nn.Module, *baseline_modules: torch.nn.Module
    ) -> Leaves:
        baseline_parameters = itertools.chain.from_iterable(module.parameters() for module in baseline_modules)
        return {VGKERN: [*inputs, *fused_module.parameters()], "torch": [*inputs, *baseline_parameters]}

    padding = (torch.arange(seqlen, device=config.device) == seqlen - 1).repeat(batch_size, 1)
    windows = make_ragged_windows(config, batch_size, seqlen, seqlen)

    # As Moment-DETR calls it: sequence-first, q = k = x + position, and the weights computed but not used.
    torch_module = make_module(torch.nn.MultiheadAttention)
    swapped_module = vgkern.swap(copy.deepcopy(torch_module), verbose=False)
    query, value = make_tokens(seqlen, batch_size)
    providers: Providers = {
        VGKERN: lambda: swapped_module(query, query, value, key_padding_mask=padding)[0],
        "torch": lambda: torch_module(query, query, value, key_padding_mask=padding)[0],
    }
    yield "nn.MultiheadAttention", providers, collect_leaves([query, value], swapped_module, torch_module)

    x, y = make_tokens(batch_size, seqlen)
    layer = torch.nn.TransformerEncoderLayer(
        num_heads * head_dim, num_heads, 4 * num_heads * head_dim, DROPOUT_P, batch_first=True
    )
    layer.to(config.device, config.dtype).train(training)
    swapped_layer = vgkern.swap(copy.deepcopy(layer), verbose=False)
    layer.self_attn.dropout = get_sdpa_dropout_p(config, DROPOUT_P)
    providers = {
        VGKERN: lambda: swapped_layer(x, src_key_padding_mask=padding),
        "torch": lambda: layer(x, src_key_padding_mask=padding),
    }
    yield "nn.TransformerEncoderLayer", providers, collect_leaves([x], swapped_layer, layer)

    x_to_y, y_to_x = (make_module(torch.nn.MultiheadAttention, batch_first=True) for _ in range(2))
    co_module = make_module(vgkern.nn.CoAttention)
    providers = {
        VGKERN: lambda: co_module(x, y, padding, padding),
        "torch": lambda: (
            x_to_y(x, y, y, padding, need_weights=False)[0],
            y_to_x(y, x, x, padding, need_weights=False)[0],
        ),
    }
    yield "nn.CoAttention", providers, collect_leaves([x, y], co_module, x_to_y, y_to_x)

    def run_torch_attention_and_loss() -> tuple[Tensor, Tensor]:
        output, weights = x_to_y(x, y, y)
        return output, compute_sentence_losses(weights, windows)

    proposal_module = make_module(vgkern.nn.ProposalAttention, fold=False)  # as on a GPU
    providers = {VGKERN: lambda: proposal_module(x, y, y, windows), "torch": run_torch_attention_and_loss}
    yield "nn.ProposalAttention", providers, collect_leaves([x, y], proposal_module, x_to_y)


def generate_pointwise_providers(
    config: BenchmarkConfig, shape: tuple[int, ...], training: bool
) -> Iterator[tuple[str, Providers, Leaves]]:
    batch_size, num_heads, seqlen, head_dim = shape
    x, residual = (config.randn(batch_size, seqlen, num_heads * head_dim).requires_grad_(training) for _ in range(2))
    weight, bias = (config.randn(num_heads * head_dim).requires_grad_(training) for _ in range(2))
    comparisons: list[tuple[Any, Any, list[Tensor]]] = [
        (vgkern.dropout_add_layer_norm, apply_torch_add_norm, [x, residual, weight, bias]),
        (vgkern.activation_dropout, apply_torch_activation_dropout, [x]),
    ]
    for fused_op, baseline, inputs in comparisons:
        providers: Providers = {
            name: functools.partial(function, *inputs, DROPOUT_P * training)
            for name, function in ((VGKERN, fused_op), ("torch", baseline))
        }
        yield fused_op.__name__, providers, dict.fromkeys(providers, inputs)


def generate_loss_providers(
    config: BenchmarkConfig, shape: tuple[int, ...], training: bool
) -> Iterator[tuple[str, Providers, Leaves]]:
    batch_size, num_heads, seqlen, _ = shape
    pred, target = make_ordered_spans(config, seqlen).requires_grad_(training), make_ordered_spans(config, seqlen)
    weights = config.randn(batch_size, num_heads, seqlen, seqlen).float().softmax(-1).requires_grad_(training)
    windows = make_ragged_windows(config, batch_size, seqlen, seqlen)

    def compute_mean_loss(positionwise: bool) -> Tensor:
        return (
            compute_sentence_losses(weights.mean(1), windows, positionwise).sum()
            / (windows[..., 1] > windows[..., 0]).sum()
        )

    comparisons: list[tuple[str, Any, Any, Tensor]] = [
        ("span_loss", lambda: vgkern.span_loss(pred, target), lambda: compute_naive_span_loss(pred, target), pred),
        ("giou_1d", lambda: vgkern.giou_1d(pred, target), lambda: compute_giou(pred, target), pred),
        (
            "proposal_attention_loss",
            lambda: vgkern.proposal_attention_loss(weights, windows),
            lambda: compute_mean_loss(False),
            weights,
        ),
        (
            "positionwise_attention_loss",
            lambda: vgkern.positionwise_attention_loss(weights, windows),
            lambda: compute_mean_loss(True),
            weights,
        ),
    ]
    for label, fused_op, baseline, leaf in comparisons:
        yield label, {VGKERN: fused_op, "torch": baseline}, {VGKERN: [leaf], "torch": [leaf]}


def add_backward(forward: Callable[[], Any], leaves: Sequence[Tensor]) -> Callable[[], Any]:
    @functools.cache  # on first use, so that a case that is skipped compiles no kernel
    def get_grad_outputs() -> Any:
        outputs = forward()
        return torch.ones_like(outputs) if isinstance(outputs, Tensor) else list(map(torch.ones_like, outputs))

    return lambda: torch.autograd.grad(forward(), leaves, get_grad_outputs())


@contextlib.contextmanager
def use_stub_gpu() -> Iterator[None]:
    from tools.force_gpu_dispatch import force_gpu_dispatch
    from tools.stub_cuda_driver import StubCudaDriver

    if torch.cuda.is_available():
        raise SystemExit("the stub cannot replace this machine's CUDA driver: run the host suite with --device cuda")
    driver, thread_count = StubCudaDriver(), torch.get_num_threads()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # the kernels' outputs are never written, and denormal values are slow to multiply
    try:
        with force_gpu_dispatch():
            vgkern.activation_dropout(torch.ones(8), DROPOUT_P)
            if driver.launch_count == 0:
                raise RuntimeError("the stub driver has launch_count=0 after activation_dropout, expected at least 1")
            yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(thread_count)


@dataclasses.dataclass(frozen=True, kw_only=True)
class NewLengthCase(Case):
    make_providers: Callable[[int], Providers]  # takes the number of rounds, since no round may reuse a length


def generate_new_length_cases(
    config: BenchmarkConfig, shape_label: str, shape: tuple[int, ...], training: bool
) -> Iterator[Case]:
    backends_by_label = {"attention on a new length": backends.requested}
    if config.device.type == "cpu":
        backends_by_label["attention on a new length, CPU kernels"] = "cpu"
    for label, backend in backends_by_label.items():
        make_providers = functools.partial(
            new_lengths.make_providers,
            config,
            shape,
            backend=backend,
            training=training,
            dropout_p=DROPOUT_P * training,
            sdpa_dropout_p=get_sdpa_dropout_p(config, DROPOUT_P * training),
        )
        yield NewLengthCase(
            shape_label,
            describe_mode(label, training),
            make_inputs=list,
            providers={},
            backward=training,
            make_providers=make_providers,
        )


def describe_mode(label: str, training: bool) -> str:
    return f"{label}, {'forward + backward' if training else 'forward'}"


def generate_cases(config: BenchmarkConfig) -> Iterator[Case]:
    with contextlib.nullcontext() if config.device.type == "cuda" else use_stub_gpu():
        shapes = config.select_shapes(TINY_SHAPES, list(TINY_SHAPES.values()))
        for (shape_label, shape), training in itertools.product(shapes.items(), (True, False)):
            for generate_providers in (
                generate_attention_providers,
                generate_module_providers,
                generate_pointwise_providers,
                generate_loss_providers,
            ):
                for label, providers, leaves in generate_providers(config, shape, training):
                    if training:
                        providers = {name: add_backward(forward, leaves[name]) for name, forward in providers.items()}
                    mode = describe_mode(label, training)
                    yield Case(shape_label, mode, make_inputs=list, providers=providers, backward=training)
            yield from generate_new_length_cases(config, shape_label, shape, training)


def measure_case(case: Case, config: BenchmarkConfig, rounds: int) -> dict[str, Any]:
    """Time and count `case` without checking its results, which the stub driver does not compute."""
    row: dict[str, Any] = {"label": case.label, "mode": case.mode, "skipped": {}}
    providers, round_seconds, steps_per_call = case.providers, 0.02, 1
    if isinstance(case, NewLengthCase):
        # One call per round. The warm-up, the calibration and the counts take one each, and timing may be repeated.
        providers, round_seconds, steps_per_call = (
            case.make_providers(6 * rounds + 3),
            1e-9,
            new_lengths.CALLS_PER_ROUND,
        )
        row["non_baselines"] = [new_lengths.REPEATED_LENGTH]
    with torch.set_grad_enabled(case.backward):
        for function in providers.values():
            function()
        if rounds:
            row |= time_providers(
                providers, config.device, 3 * rounds, round_seconds=round_seconds, steps_per_call=steps_per_call
            )
        if config.count_launches:  # on a GPU this attaches a profiler, which can slow later launches
            row["counts"] = {
                name: {
                    key: count // steps_per_call
                    for key, count in count_launches_and_allocations(function, config.device).items()
                }
                for name, function in providers.items()
            }
    return row
