"""Arguments and compile-time configuration of the attention kernels, and the view of one head that a program uses.

In the kernels' shape comments, D is head_dim_padded and D_V is head_dim_v_padded.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from vgkern.ops.dropout.triton_rng import load_seed

WORKSPACE_ROWS = tl.constexpr(64)  # at least block_m, so that a block of the workspace needs no mask


class KernelConfig(NamedTuple):
    """Compile-time configuration of one attention problem."""

    head_dim: int
    head_dim_v: int
    head_dim_padded: int  # rounded up to a power of two
    head_dim_v_padded: int
    has_key_padding: bool
    has_query_padding: bool
    has_attn_mask: bool
    has_dropout: bool
    has_target_ranges: bool
    is_local: bool  # causal or sliding-window
    direction: int  # 1 for co-attention's second problem, which has its own dropout mask
    # Half-precision scores are stored in units of log2 (log2_scale = 1), which saves one multiplication per score. That
    # excludes float masks, since the lowest float times log2(e) is -inf, and float32, which would show the rounding.
    log2_scale: float
    precision: str  # see matmul.py
    block_m: int  # see BlockConfig for these four
    block_n: int
    dq_block_n: int
    key_axis: int
    has_one_key_block: bool  # a one-pass backward with seqlen_k <= block_n, which needs no workspace
    packs_key_padding: bool  # see pack_key_padding
    fallback: Any = False  # for "fp16x3": the KernelConfig for inputs outside its range


# Kernel arguments. A tensor that the configuration does not use is a null pointer, and is never read.


class Strided(NamedTuple):
    """A tensor [batch, heads, rows, columns]."""

    pointer: Any
    batch_stride: Any
    head_stride: Any
    row_stride: Any
    column_stride: Any


class Padding(NamedTuple):
    """A padding mask [batch, seqlen]."""

    pointer: Any
    batch_stride: Any  # encoded by encode_unspecialized
    token_stride: Any


class Problem(NamedTuple):
    """Queries attending to keys. Co-attention has two problems."""

    num_heads: Any  # these five are encoded by encode_unspecialized
    seqlen_q: Any
    seqlen_k: Any
    window_size_left: Any
    window_size_right: Any
    query: Any  # Strided
    key: Any
    value: Any
    output: Any
    attn_mask: Any  # Strided, with all strides but the last encoded
    target_ranges: Any  # likewise, [batch, heads, seqlen_q, 2]
    query_padding: Any  # Padding
    key_padding: Any
    softmax_stats: Any  # contiguous [batch, heads, 2 or 4, seqlen_q]
    window_log_prob: Any  # contiguous [batch, heads, seqlen_q]
    scale: Any
    dropout: Any  # Dropout


class Gradients(NamedTuple):
    """Gradients of a Problem's tensors. get_head_gradients returns the same fields for one head, as Matrix."""

    output: Any  # Strided
    query: Any
    key: Any
    value: Any
    window_log_prob: Any  # Strided [batch, heads, 1, seqlen_q], with all strides but the last encoded
    scores: Any  # contiguous [batch, heads, seqlen_q, seqlen_k]
    # Contiguous float32 workspaces of a one-pass backward, with seqlen_q rounded up to a multiple of WORKSPACE_ROWS.
    delta: Any  # [batch, heads, seqlen_q]
    query_accumulator: Any  # [batch, heads, seqlen_q, head_dim_padded]; float32 accumulates in `query` instead


# One head, as a program accesses it.


class Matrix(NamedTuple):
    pointer: Any
    row_stride: Any
    column_stride: Any


class Sequence(NamedTuple):
    """The queries or the keys."""

    length: Any
    padding: Any
    padding_stride: Any


class Head(NamedTuple):
    """The fields of Problem for one head of one sample, decoded."""

    query: Any  # Matrix
    key: Any
    value: Any
    output: Any
    attn_mask: Any
    target_ranges: Any
    queries: Any  # Sequence
    keys: Any
    window_size_left: Any
    window_size_right: Any
    softmax_stats: Any
    window_log_prob: Any
    batch_idx: Any
    head_idx: Any
    batch_head_idx: Any  # batch_idx * num_heads + head_idx
    seed: Any
    scale: Any
    dropout_threshold: Any
    keep_scale: Any


def encode_unspecialized(number: int) -> int:
    """Encode a length or stride that varies between batches. Kernels decode it with decode_unspecialized.

    Triton compiles another kernel for an integer that is 1 or a multiple of 16, and Triton 3.6 ignores
    do_not_specialize inside a tuple. The encoded value is neither.
    """
    return 2 * number + 3


@triton.jit
def decode_unspecialized(number: tl.tensor) -> tl.tensor:
    # From a shift alone LLVM infers a length's range, and then keeps one pointer per row: 30 more registers.
    return number - (number >> 1) - 2


@triton.jit
def rebind_arguments(arguments: tl.tuple) -> tl.tuple:
    """Return `arguments`. Inside a branch or loop, Triton 3.6 drops a nested argument's stride of 1 without this."""
    return arguments


@triton.jit
def get_matrix(tensor: Strided, batch_idx: tl.tensor, head_idx: tl.tensor) -> Matrix:
    pointer = tensor.pointer + batch_idx * tensor.batch_stride + head_idx * tensor.head_stride
    return Matrix(pointer, tensor.row_stride, tensor.column_stride)


@triton.jit
def get_unspecialized_matrix(tensor: Strided, batch_idx: tl.tensor, head_idx: tl.tensor) -> Matrix:
    pointer = (
        tensor.pointer
        + batch_idx * decode_unspecialized(tensor.batch_stride)
        + head_idx * decode_unspecialized(tensor.head_stride)
    )
    return Matrix(pointer, decode_unspecialized(tensor.row_stride), tensor.column_stride)


@triton.jit
def get_sequence(padding: Padding, batch_idx: tl.tensor, length: tl.tensor) -> Sequence:
    return Sequence(
        length, padding.pointer + batch_idx * decode_unspecialized(padding.batch_stride), padding.token_stride
    )


@triton.jit
def get_head(problem: Problem, batch_head_idx: tl.tensor, CONFIG: tl.constexpr) -> Head:
    num_heads, seqlen_q = decode_unspecialized(problem.num_heads), decode_unspecialized(problem.seqlen_q)
    batch_idx, head_idx = (batch_head_idx // num_heads).to(tl.int64), (batch_head_idx % num_heads).to(tl.int64)
    batch_head_idx = batch_head_idx.to(tl.int64)
    seed = problem.dropout.seed
    if CONFIG.has_dropout:
        seed = load_seed(problem.dropout)
    return Head(
        query=get_matrix(problem.query, batch_idx, head_idx),
        key=get_matrix(problem.key, batch_idx, head_idx),
        value=get_matrix(problem.value, batch_idx, head_idx),
        output=get_matrix(problem.output, batch_idx, head_idx),
        attn_mask=get_unspecialized_matrix(problem.attn_mask, batch_idx, head_idx),
        target_ranges=get_unspecialized_matrix(problem.target_ranges, batch_idx, head_idx),
        queries=get_sequence(problem.query_padding, batch_idx, seqlen_q),
        keys=get_sequence(problem.key_padding, batch_idx, decode_unspecialized(problem.seqlen_k)),
        window_size_left=decode_unspecialized(problem.window_size_left),
        window_size_right=decode_unspecialized(problem.window_size_right),
        softmax_stats=problem.softmax_stats + batch_head_idx * (4 if CONFIG.has_target_ranges else 2) * seqlen_q,
        window_log_prob=problem.window_log_prob + batch_head_idx * seqlen_q,
        batch_idx=batch_idx,
        head_idx=head_idx,
        batch_head_idx=batch_head_idx,
        seed=seed,
        scale=problem.scale,
        dropout_threshold=problem.dropout.threshold,
        keep_scale=problem.dropout.keep_scale,
    )


@triton.jit
def get_head_gradients(gradients: Gradients, head: Head, CONFIG: tl.constexpr) -> Gradients:
    workspace_offset = head.batch_head_idx * (tl.cdiv(head.queries.length, WORKSPACE_ROWS) * WORKSPACE_ROWS)
    return Gradients(
        output=get_matrix(gradients.output, head.batch_idx, head.head_idx),
        query=get_matrix(gradients.query, head.batch_idx, head.head_idx),
        key=get_matrix(gradients.key, head.batch_idx, head.head_idx),
        value=get_matrix(gradients.value, head.batch_idx, head.head_idx),
        window_log_prob=get_unspecialized_matrix(gradients.window_log_prob, head.batch_idx, head.head_idx),
        scores=gradients.scores + head.batch_head_idx * head.queries.length * head.keys.length,
        delta=gradients.delta + workspace_offset,
        query_accumulator=gradients.query_accumulator + workspace_offset * CONFIG.head_dim_padded,
    )
