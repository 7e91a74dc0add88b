"""vgkern.dropout_add_layer_norm and vgkern.activation_dropout, the pointwise steps between a transformer's matmuls.

A shape is tokens x embed_dim x ffn_dim. LayerNorm runs on [tokens, embed_dim], and the activation on [tokens, ffn_dim].
"""

import functools
from collections.abc import Callable, Iterator

import torch.nn.functional as F
from torch import Tensor

import vgkern
from benchmarks.case import VGKERN, BenchmarkConfig, Case, Shape

PAPER_SHAPES: dict[str, Shape] = {
    "Moment-DETR": (32 * 107, 256, 1024),
    "PRVG": (32 * 256, 512, 4096),
    "ViGT": (100 * 161, 512, 2048),
}
SWEEP_SHAPES = [
    (8, 256, 1024),
    (32, 64, 256),
    (320, 256, 1024),
    (777, 100, 333),
    (1000, 4096, 8192),
    (100_000, 32, 128),
]
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"relu": F.relu, "gelu": F.gelu}
DROPOUT_P = 0.1
TRAINING_MODE = f"forward + backward, dropout {DROPOUT_P}"


def apply_torch_add_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, dropout_p: float) -> Tensor:
    return F.layer_norm(residual + F.dropout(x, dropout_p), weight.shape, weight, bias)


def apply_torch_activation_dropout(x: Tensor, dropout_p: float, activation: str = "relu") -> Tensor:
    return F.dropout(ACTIVATIONS[activation](x), dropout_p)


def make_providers(
    config: BenchmarkConfig, fused_op: Callable[..., Tensor], torch_op: Callable[..., Tensor], **options: str
) -> dict[str, Callable[..., Tensor]]:
    def run_eager(*inputs: Tensor) -> Tensor:
        return torch_op(*inputs, dropout_p=DROPOUT_P, **options)

    run_fused = functools.partial(fused_op, dropout_p=DROPOUT_P, **options)
    return {VGKERN: run_fused, "eager": run_eager, **config.compile_baseline("compiled", run_eager)}


def make_add_norm_case(config: BenchmarkConfig, label: str, num_tokens: int, embed_dim: int) -> Case:
    return Case(
        label,
        f"dropout_add_layer_norm, {TRAINING_MODE}",
        lambda: [config.randn(*shape).requires_grad_() for shape in [(num_tokens, embed_dim)] * 2 + [(embed_dim,)] * 2],
        make_providers(config, vgkern.dropout_add_layer_norm, apply_torch_add_norm),
        backward=True,
        has_dropout=True,
        # Forward reads 2 tensors and writes 1. Backward reads at least 2 and writes 2.
        bytes=7 * num_tokens * embed_dim * config.dtype.itemsize,
    )


def make_activation_case(config: BenchmarkConfig, label: str, num_tokens: int, ffn_dim: int, activation: str) -> Case:
    return Case(
        label,
        f"activation_dropout, {activation}, {TRAINING_MODE}",
        lambda: [config.randn(num_tokens, ffn_dim).requires_grad_()],
        make_providers(config, vgkern.activation_dropout, apply_torch_activation_dropout, activation=activation),
        backward=True,
        has_dropout=True,
        # Forward reads 1 tensor and writes 1. Backward reads 2 and writes 1.
        bytes=5 * num_tokens * ffn_dim * config.dtype.itemsize,
    )


def generate_cases(config: BenchmarkConfig) -> Iterator[Case]:
    shapes = config.select_shapes(PAPER_SHAPES, SWEEP_SHAPES)
    for label, (num_tokens, embed_dim, _) in shapes.items():
        yield make_add_norm_case(config, label, num_tokens, embed_dim)
    for activation in ACTIVATIONS:
        for label, (num_tokens, _, ffn_dim) in shapes.items():
            yield make_activation_case(config, label, num_tokens, ffn_dim, activation)
