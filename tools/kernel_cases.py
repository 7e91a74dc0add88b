"""Calls on uninitialized tensors that together cover every variant of the Triton kernels."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from vgkern.ops.add_norm.api import dropout_add_layer_norm
from vgkern.ops.attention.api import ATTENTION
from vgkern.ops.attention.params import NO_LIMIT, Inputs, Options
from vgkern.ops.attention.triton.configs import BlockConfig, ConfigPair
from vgkern.ops.dropout.api import activation_dropout


class AttentionCase(NamedTuple):
    seqlen_q: int = 161
    seqlen_k: int = 161
    head_dim: int = 64
    head_dim_v: int = 64
    dtype: torch.dtype = torch.bfloat16
    padding: torch.dtype | None = torch.bool
    mask: torch.dtype | None = None
    learned_mask: bool = False
    causal: bool = False
    keys_before: int = NO_LIMIT
    dropout_p: float = 0.1
    op: str = "attention"  # or "co_attention", "proposal_attention", or attention with its "weights"
    batch_size: int = 2
    num_heads: int = 8
    offset: int = 0  # in elements, from an aligned address
    transposed: bool = False  # the first dimension has stride 1, instead of the last
    row_padding: int = 0  # unused elements after each row of a query, key or value
    batch_stride: int | None = None  # of queries, keys and values

    def __str__(self) -> str:
        overrides = [f"{name}={value}" for name, value in self._asdict().items() if value != self._field_defaults[name]]
        return ", ".join(overrides).replace("torch.", "") or "ViGT's joint transformer"

    @property
    def launch_count(self) -> int:
        return 2 + (self.op == "weights")

    def run(self) -> None:
        """Run the forward and the backward pass."""
        options = Options(
            dropout_p=self.dropout_p,
            causal=self.causal,
            keys_before=self.keys_before,
            co_attention=self.op == "co_attention",
            weights="averaged" if self.op == "weights" else "none",
            heads=self.num_heads,
        )
        qkv = self._make_qkv()
        masks = {}
        if self.padding is not None:
            masks["padding"] = self._make_tensor(self.batch_size, self.seqlen_k, dtype=self.padding)
        if self.mask is not None:
            masks["mask"] = self._make_tensor(self.seqlen_q, self.seqlen_k, dtype=self.mask).requires_grad_(
                self.learned_mask
            )
        if self.op == "proposal_attention":
            masks["windows"] = self._make_tensor(self.batch_size, self.seqlen_q, 2, dtype=torch.int64)
        output = ATTENTION(options, Inputs(**qkv, **masks)).output
        torch.autograd.grad(output, list(qkv.values()), self._make_tensor(*output.shape, dtype=self.dtype))

    def _make_qkv(self) -> dict[str, Tensor]:
        """Return projection outputs, packed into one tensor where one matrix product can compute all three."""
        query_size, key_size, value_size = (
            (self.seqlen_q, self.head_dim),
            (self.seqlen_k, self.head_dim),
            (self.seqlen_k, self.head_dim_v),
        )
        sizes = {"query": query_size, "key": key_size, "value": value_size}
        if self.op == "co_attention":
            sizes = {"query": (self.seqlen_q, 3 * self.head_dim), "y_query": (self.seqlen_k, 3 * self.head_dim)}
        elif query_size == key_size == value_size:
            sizes = {"query": (self.seqlen_q, 3 * self.head_dim)}
        return {name: self._make_projection(length, self.num_heads * dim) for name, (length, dim) in sizes.items()}

    def _make_projection(self, length: int, embed_dim: int) -> Tensor:
        tensor = self._make_tensor(self.batch_size, length, embed_dim + self.row_padding, dtype=self.dtype)[
            ..., :embed_dim
        ]
        if self.batch_stride is not None:
            tensor = tensor.new_empty_strided(tensor.shape, (self.batch_stride, *tensor.stride()[1:]))
        return tensor.requires_grad_()

    def _make_tensor(self, *shape: int, dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(math.prod(shape) + self.offset, dtype=dtype)[self.offset :]
        return tensor.view(shape[::-1]).permute(*reversed(range(len(shape)))) if self.transposed else tensor.view(shape)


class PointwiseCase(NamedTuple):
    """activation_dropout followed by dropout_add_layer_norm."""

    row_count: int = 300
    hidden_size: int = 512
    dtype: torch.dtype = torch.bfloat16
    dropout_p: float = 0.1
    activation: str = "relu"
    offset: int = 0
    transposed: bool = False

    @property
    def launch_count(self) -> int:
        return 5

    def run(self) -> None:
        """Run the forward and the backward pass."""
        x = torch.empty(self.row_count * self.hidden_size + self.offset, dtype=self.dtype)[self.offset :]
        x = x.view(-1, self.row_count).mT if self.transposed else x.view(self.row_count, -1)
        residual, weight = torch.empty(x.shape), torch.empty(self.hidden_size, requires_grad=True)
        activations = activation_dropout(x.requires_grad_(), self.dropout_p, self.activation)
        output = dropout_add_layer_norm(
            activations, residual, weight, weight if self.dropout_p else None, self.dropout_p
        )
        torch.autograd.grad(output, x, residual)


POINTWISE_CASES = [
    PointwiseCase(),
    PointwiseCase(row_count=1, hidden_size=8192, dtype=torch.float32, dropout_p=0.0, activation="gelu"),
]

# Lengths are not compiled in, so the unpadded case also covers PRVG's encoders, and the short one ViGT's word encoder.
PAPER_CASES = [
    AttentionCase(),
    AttentionCase(dropout_p=0.0),
    AttentionCase(dtype=torch.float16),
    AttentionCase(128, 128, padding=None),
    AttentionCase(512, 512, padding=None, dropout_p=0.0),
    AttentionCase(32, 32),
    AttentionCase(107, 107, 32, 32),  # Moment-DETR under autocast, whose backward takes one pass on sm_90
    AttentionCase(128, 32, op="co_attention"),
    AttentionCase(8, 256, padding=None, op="proposal_attention"),
]
MOMENT_DETR = AttentionCase(107, 107, 32, 32, torch.float32, torch.float32, op="weights")
ALL_FEATURES = AttentionCase(
    padding=torch.float32, mask=torch.float32, learned_mask=True, causal=True, keys_before=40, op="weights"
)
LARGEST_CASES = [
    ALL_FEATURES._replace(head_dim=128, head_dim_v=128, dtype=dtype) for dtype in (torch.bfloat16, torch.float32)
]

# The candidates of `vgkern tune` with the lowest instruction counts, which are not necessarily the fastest.
ONE_PASS_CONFIGS = ConfigPair(
    forward=BlockConfig(128, 64, 8, 2, "fp16x3", packs_key_padding=True),
    backward=BlockConfig(64, 64, 4, 1, "fp16x3", key_axis=1),
)


def generate_all_cases() -> Iterator[AttentionCase]:
    for dtype, dim in itertools.product([torch.bfloat16, torch.float32], [32, 64, 128]):
        case = AttentionCase(head_dim=dim, head_dim_v=dim, dtype=dtype)
        yield ALL_FEATURES._replace(head_dim=dim, head_dim_v=dim, dtype=dtype)
        yield case._replace(seqlen_k=20, op="co_attention")
        yield case._replace(seqlen_q=8, op="proposal_attention")
    for head_dim, head_dim_v in (8, 8), (24, 40), (16, 128):
        yield AttentionCase(seqlen_k=20, head_dim=head_dim, head_dim_v=head_dim_v, dtype=torch.float16, mask=torch.bool)
        yield AttentionCase(head_dim=head_dim, head_dim_v=head_dim_v, dtype=torch.float32, padding=None, dropout_p=0.0)
