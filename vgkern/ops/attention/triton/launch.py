"""Launches of the Triton attention kernels: their configuration, grid and arguments."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from vgkern.ops.attention.params import AttentionGradients, AttentionProblem, Results, WindowSize
from vgkern.ops.attention.triton import configs, kernels
from vgkern.ops.attention.triton.configs import BlockConfig, ConfigPair
from vgkern.ops.attention.triton.memory import MAX_PACKED_KEYS
from vgkern.ops.attention.triton.params import (
    WORKSPACE_ROWS,
    Gradients,
    KernelConfig,
    Padding,
    Problem,
    Strided,
    encode_unspecialized,
)
from vgkern.ops.attention.triton.scores import LOG2_E
from vgkern.ops.dropout.triton_rng import make_dropout_arguments
from vgkern.ops.plans import read_setting
from vgkern.ops.triton_launch import JitFunction, launch_triton, make_null_tensor

_SHORT_SEQLEN = 32  # typical of a sentence; so few keys are one block of at most this size
_FALLBACK_BLOCK_SIZE = 16  # the smallest tile, so that the fallback needs no more registers than the main path


class _SubLaunch(NamedTuple):
    """The programs of a launch that compute one problem."""

    program_count: int
    config: KernelConfig
    problem: Problem
    gradients: Gradients | None = None


def launch_forward(problems: Sequence[AttentionProblem], results: Sequence[Results]) -> None:
    if 0 in problems[0].scores_shape:
        for result in results:
            result.output.zero_()
            result.softmax_stats.zero_()
            if result.window_log_prob is not None:
                result.window_log_prob.fill_(-torch.inf)
        return
    block_config, sub_launches = _select_configs(problems).forward, []
    for problem, result in zip(problems, results, strict=True):
        batch_size, num_heads, seqlen_q, _ = problem.scores_shape
        program_count = batch_size * num_heads * triton.cdiv(seqlen_q, block_config.block_m)
        sub_launches.append(
            _SubLaunch(program_count, _make_forward_config(problem, block_config), _make_problem(problem, result))
        )
    kernel = kernels.attention_forward if len(problems) == 1 else kernels.co_attention_forward
    _launch_kernel(kernel, block_config, sub_launches)


def launch_backward(
    problems: Sequence[AttentionProblem], results: Sequence[Results], grads: Sequence[AttentionGradients]
) -> None:
    if 0 in problems[0].scores_shape:
        for grad in grads:
            for tensor in grad.query, grad.key, grad.value:
                tensor.zero_()
        return
    block_config, sub_launches = _select_configs(problems).backward, []
    for problem, result, grad in zip(problems, results, grads, strict=True):
        batch_size, num_heads, seqlen_q, seqlen_k = problem.scores_shape
        config, program_count = _make_backward_config(problem, block_config), batch_size * num_heads
        if config.dq_block_n > 0:
            program_count *= triton.cdiv(seqlen_q, config.block_n) + triton.cdiv(seqlen_k, config.block_n)
        sub_launches.append(
            _SubLaunch(program_count, config, _make_problem(problem, result), _make_gradients(grad, config))
        )
    kernel = kernels.attention_backward if len(problems) == 1 else kernels.co_attention_backward
    _launch_kernel(kernel, block_config, sub_launches, STORES_GRAD_SCORES=grads[0].scores is not None)


def launch_weights(problem: AttentionProblem, results: Results, averaged_head_count: int) -> None:
    batch_size, num_heads, seqlen_q, seqlen_k = problem.scores_shape
    block_config = _select_configs([problem]).forward
    config = _make_forward_config(problem, block_config)
    block_count = triton.cdiv(seqlen_q, config.block_m) * triton.cdiv(seqlen_k, config.block_n)
    sub_launch = _SubLaunch(
        batch_size * num_heads // averaged_head_count * block_count, config, _make_problem(problem, results)
    )
    _launch_kernel(
        kernels.attention_weights, block_config, [sub_launch], weights=results.weights, group_size=averaged_head_count
    )


def _launch_kernel(
    kernel: JitFunction, block_config: BlockConfig, sub_launches: Sequence[_SubLaunch], **arguments: object
) -> None:
    """Launch `kernel` once for all problems. `arguments` are those that belong to no single problem."""
    prefixes = ("",) if len(sub_launches) == 1 else ("x_", "y_")
    for prefix, sub_launch in zip(prefixes, sub_launches, strict=True):
        arguments |= {f"{prefix}problem": sub_launch.problem, f"{prefix.upper()}CONFIG": sub_launch.config}
        if sub_launch.gradients:
            arguments[f"{prefix}gradients"] = sub_launch.gradients
    if len(sub_launches) == 2:
        arguments["y_start"] = sub_launches[0].program_count
    grid = (sum(sub_launch.program_count for sub_launch in sub_launches),)
    launch_triton(kernel, grid, **arguments, num_warps=block_config.num_warps, num_stages=block_config.num_stages)


# Configuration


def _select_configs(problems: Sequence[AttentionProblem]) -> ConfigPair:
    """Return one configuration for all problems of a launch."""
    tensors = problems[0].tensors
    head_dim_padded = max(
        _pad_head_dim(tensor.shape[3])
        for problem in problems
        for tensor in (problem.tensors.key, problem.tensors.value)
    )
    # "fp16x3" requires that each forward program has checked the range of every key that backward loads with it.
    if problems[0].window_size is not None or _uses_tf32(tensors.key):
        shape_class = configs.ALL_FEATURES
    elif tensors.mask is not None:  # one pass has no registers left for attn_mask
        shape_class = configs.ANY_LENGTH
    else:
        batch_size, num_heads, *_ = problems[0].scores_shape
        shape_class = configs.classify_shapes(
            batch_size * num_heads, [problem.scores_shape[2:] for problem in problems]
        )
    is_standard_attention = len(problems) == 1 and tensors.windows is None
    return configs.select_configs(
        tensors.key.device, tensors.key.dtype, head_dim_padded, shape_class, is_standard_attention=is_standard_attention
    )


def _pad_head_dim(head_dim: int) -> int:
    return max(16, triton.next_power_of_2(int(head_dim)))


def _is_tf32_allowed() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def _uses_tf32(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float32 and read_setting(_is_tf32_allowed)


def _make_forward_config(problem: AttentionProblem, block_config: BlockConfig) -> KernelConfig:
    if problem.scores_shape[3] <= _SHORT_SEQLEN:
        block_config = block_config._replace(block_n=min(block_config.block_n, _SHORT_SEQLEN))
    return _make_kernel_config(problem, block_config, block_n=_FALLBACK_BLOCK_SIZE)


def _make_backward_config(problem: AttentionProblem, block_config: BlockConfig) -> KernelConfig:
    if problem.scores_shape[3] <= _SHORT_SEQLEN:
        block_config = block_config._replace(dq_block_n=min(block_config.dq_block_n, _SHORT_SEQLEN))
    has_one_key_block = block_config.dq_block_n == 0 and problem.scores_shape[3] <= block_config.block_n
    dq_block_n = min(block_config.dq_block_n, _FALLBACK_BLOCK_SIZE)
    return _make_kernel_config(
        problem, block_config, has_one_key_block, block_m=_FALLBACK_BLOCK_SIZE, dq_block_n=dq_block_n, key_axis=0
    )


def _make_kernel_config(
    problem: AttentionProblem, block_config: BlockConfig, has_one_key_block: bool = False, **fallback_fields: int
) -> KernelConfig:
    """Return the constexpr argument for `problem`. Its fallback, if it has one, differs in `fallback_fields`."""
    tensors = problem.tensors
    is_float32 = tensors.key.dtype == torch.float32
    has_float_mask = any(mask is not None and mask.dtype != torch.bool for mask in (tensors.padding, tensors.mask))
    precision = block_config.precision if is_float32 and not _uses_tf32(tensors.key) else "native"
    if precision == "fp16x3" and problem.window_size is not None:
        precision = "tf32x3"
    has_bool_padding = tensors.padding is not None and tensors.padding.dtype == torch.bool
    can_pack_padding = has_bool_padding and problem.window_size is None and problem.scores_shape[3] <= MAX_PACKED_KEYS
    config = KernelConfig(
        head_dim=int(tensors.key.shape[3]),
        head_dim_v=int(tensors.value.shape[3]),
        head_dim_padded=_pad_head_dim(tensors.key.shape[3]),
        head_dim_v_padded=_pad_head_dim(tensors.value.shape[3]),
        has_key_padding=tensors.padding is not None,
        has_query_padding=tensors.query_padding is not None,
        has_attn_mask=tensors.mask is not None,
        has_dropout=problem.seed is not None,
        has_target_ranges=tensors.windows is not None,
        is_local=problem.window_size is not None,
        direction=problem.direction,
        log2_scale=LOG2_E.value if has_float_mask or is_float32 else 1.0,
        precision=precision,
        block_m=block_config.block_m,
        block_n=block_config.block_n,
        dq_block_n=block_config.dq_block_n,
        key_axis=block_config.key_axis,
        has_one_key_block=has_one_key_block,
        packs_key_padding=block_config.packs_key_padding and can_pack_padding,
    )
    if precision != "fp16x3":
        return config
    return config._replace(fallback=config._replace(precision="tf32x3", **fallback_fields))  # type: ignore[arg-type]


# Arguments


def _make_problem(problem: AttentionProblem, results: Results) -> Problem:
    tensors, device = problem.tensors, problem.tensors.query.device
    null_tensor = make_null_tensor(torch.float32, device)
    batch_size, num_heads, seqlen_q, seqlen_k = problem.scores_shape
    window_size = problem.window_size or WindowSize(left=0, right=0)
    target_ranges = (
        None if tensors.windows is None else tensors.windows.unsqueeze(1).expand((batch_size, num_heads, seqlen_q, 2))
    )
    return Problem(
        num_heads=encode_unspecialized(num_heads),
        seqlen_q=encode_unspecialized(seqlen_q),
        seqlen_k=encode_unspecialized(seqlen_k),
        window_size_left=encode_unspecialized(window_size.left),
        window_size_right=encode_unspecialized(window_size.right),
        query=_make_strided(tensors.query),
        key=_make_strided(tensors.key),
        value=_make_strided(tensors.value),
        output=_make_strided(results.output),
        attn_mask=_make_unspecialized_strided(problem.expanded_mask, null_tensor),
        target_ranges=_make_unspecialized_strided(target_ranges, null_tensor),
        query_padding=_make_padding(tensors.query_padding, null_tensor),
        key_padding=_make_padding(tensors.padding, null_tensor),
        softmax_stats=results.softmax_stats,
        window_log_prob=null_tensor if results.window_log_prob is None else results.window_log_prob,
        scale=problem.scale,
        dropout=make_dropout_arguments(problem.seed, problem.options.dropout_p, device),
    )


def _make_gradients(grads: AttentionGradients, config: KernelConfig) -> Gradients:
    delta = query_accumulator = null_tensor = make_null_tensor(torch.float32, grads.query.device)
    if config.dq_block_n == 0 and not config.has_one_key_block:
        batch_size, num_heads, seqlen_q, _ = grads.query.shape
        row_count = batch_size * num_heads * triton.cdiv(seqlen_q, WORKSPACE_ROWS.value) * WORKSPACE_ROWS.value
        delta = grads.query.new_empty(row_count, dtype=torch.float32)
        if grads.query.dtype != torch.float32:
            query_accumulator = delta.new_empty(row_count * config.head_dim_padded)
    grad_log_prob = None if grads.window_log_prob is None else grads.window_log_prob.unsqueeze(2)
    return Gradients(
        output=_make_strided(grads.output),
        query=_make_strided(grads.query),
        key=_make_strided(grads.key),
        value=_make_strided(grads.value),
        window_log_prob=_make_unspecialized_strided(grad_log_prob, null_tensor),
        scores=null_tensor if grads.scores is None else grads.scores,
        delta=delta,
        query_accumulator=query_accumulator,
    )


def _make_strided(tensor: Tensor) -> Strided:
    return Strided(tensor, *tensor.stride())


def _make_unspecialized_strided(tensor: Tensor | None, null_tensor: Tensor) -> Strided:
    *outer_strides, column_stride = (0, 0, 0, 0) if tensor is None else tensor.stride()
    batch_stride, head_stride, row_stride = map(encode_unspecialized, outer_strides)
    return Strided(null_tensor if tensor is None else tensor, batch_stride, head_stride, row_stride, column_stride)


def _make_padding(tensor: Tensor | None, null_tensor: Tensor) -> Padding:
    batch_stride, token_stride = (0, 0) if tensor is None else tensor.stride()
    return Padding(null_tensor if tensor is None else tensor, encode_unspecialized(batch_stride), token_stride)
