"""The host suite's rows for attention on lengths that no earlier call had, beside a second call on the same lengths."""

import functools
import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import vgkern
from benchmarks.attention import make_projected_tensor
from benchmarks.case import VGKERN, BenchmarkConfig

CALLS_PER_ROUND = 16
REPEATED_LENGTH = "vgkern, repeated length"


class AttentionInputs(NamedTuple):
    qkv: list[Tensor]
    padding: Tensor
    additive_mask: Tensor
    grad_output: Tensor | None  # None for a forward pass alone


def make_providers(
    config: BenchmarkConfig,
    shape: Sequence[int],
    round_count: int,
    *,
    backend: str,
    training: bool,
    dropout_p: float,
    sdpa_dropout_p: float,
) -> dict[str, Callable[[], None]]:
    """Return providers that can each be called `round_count` times, in turn. A call runs CALLS_PER_ROUND steps."""
    batch_size, num_heads, min_length, head_dim = shape

    def make_inputs(seqlen_q: int, seqlen_k: int) -> AttentionInputs:
        qkv = [
            make_projected_tensor(config, batch_size, num_heads, length, head_dim).requires_grad_(training)
            for length in (seqlen_q, seqlen_k, seqlen_k)
        ]
        padding = (torch.arange(seqlen_k, device=config.device) == seqlen_k - 1).repeat(batch_size, 1)
        additive_mask = torch.where(padding, -torch.inf, 0)[:, None, None].to(config.dtype)
        return AttentionInputs(qkv, padding, additive_mask, torch.ones_like(qkv[0]) if training else None)

    def run_vgkern(inputs: AttentionInputs) -> Tensor:
        query, key, value = inputs.qkv
        return vgkern.attention(query, key, value, dropout_p=dropout_p, key_padding_mask=inputs.padding)

    def run_sdpa(inputs: AttentionInputs) -> Tensor:
        query, key, value = inputs.qkv
        return F.scaled_dot_product_attention(query, key, value, inputs.additive_mask, sdpa_dropout_p)

    def run_round(forward: Callable[[AttentionInputs], Tensor], remaining_inputs: Iterator[AttentionInputs]) -> None:
        with vgkern.backend(backend):
            for _ in range(CALLS_PER_ROUND):
                output = forward(inputs := next(remaining_inputs))
                if training:
                    torch.autograd.grad(output, inputs.qkv, inputs.grad_output)

    call_count = round_count * CALLS_PER_ROUND
    lengths = range(min_length + 1, min_length + 2 + math.isqrt(call_count))
    length_pairs = random.Random(0).sample(list(itertools.product(lengths, lengths)), call_count)
    all_inputs = list(itertools.starmap(make_inputs, length_pairs))
    # torch runs first, so that both of vgkern's calls find the inputs in the processor's cache.
    forwards = {"torch": run_sdpa, VGKERN: run_vgkern, REPEATED_LENGTH: run_vgkern}
    return {name: functools.partial(run_round, forward, iter(all_inputs)) for name, forward in forwards.items()}
