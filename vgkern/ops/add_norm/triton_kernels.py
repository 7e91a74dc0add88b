"""dropout_add_layer_norm in Triton. A tile is BLOCK_M complete rows of x [row_count, hidden_size]."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from vgkern.ops.add_norm.params import Gradients, Inputs, Options, Results
from vgkern.ops.dropout.triton_rng import Dropout, compute_dropout_scales, make_dropout_arguments
from vgkern.ops.seeds import Seed
from vgkern.ops.triton_launch import JitFunction, launch_triton, make_null_tensor

_ELEMENTS_PER_TILE, _ELEMENTS_PER_WARP = 2048, 512
PARTITIONS_PER_STEP, COLUMNS_PER_PROGRAM = tl.constexpr(128), tl.constexpr(16)  # tile of the reduction kernel


class KernelConfig(NamedTuple):
    hidden_size: int
    BLOCK_N: int  # hidden_size, rounded up to a power of two
    BLOCK_M: int
    has_dropout: bool
    has_weight: bool
    has_bias: bool


class Tile(NamedTuple):
    offsets: Any  # [BLOCK_M, BLOCK_N]
    in_range: Any  # [BLOCK_M, BLOCK_N]
    scales: Any  # [BLOCK_M, BLOCK_N] with dropout, and otherwise a scalar
    normalized: Any  # [BLOCK_M, BLOCK_N]; 0 where in_range is false
    rstd: Any  # [BLOCK_M, 1]: reciprocal standard deviation


@triton.jit
def normalize_tile(
    inputs: Inputs, first_row: tl.tensor, row_count: tl.tensor, eps: tl.tensor, dropout: Dropout, CONFIG: tl.constexpr
) -> Tile:
    """Normalize BLOCK_M rows of residual + dropout(x), starting at first_row."""
    rows, columns = first_row + tl.arange(0, CONFIG.BLOCK_M), tl.arange(0, CONFIG.BLOCK_N)
    offsets = rows[:, None] * CONFIG.hidden_size + columns[None, :]
    in_range = (rows < row_count)[:, None] & (columns < CONFIG.hidden_size)[None, :]
    scales = dropout.keep_scale
    if CONFIG.has_dropout:
        scales = compute_dropout_scales(dropout, rows, columns)
    pre_norm = tl.load(inputs.x + offsets, in_range, other=0.0).to(tl.float32) * scales
    pre_norm += tl.load(inputs.residual + offsets, in_range, other=0.0).to(tl.float32)
    # The rounding error of a large mean can exceed the standard deviation, so a second reduction removes it.
    deviations = tl.where(in_range, pre_norm - tl.sum(pre_norm * (1 / CONFIG.hidden_size), 1)[:, None], 0.0)
    deviations = tl.where(
        in_range, deviations - tl.div_rn(tl.sum(deviations, 1), CONFIG.hidden_size * 1.0)[:, None], 0.0
    )
    rstd = 1 / tl.sqrt_rn(compute_row_mean(deviations * deviations, CONFIG) + eps)
    return Tile(offsets, in_range, scales, tl.where(in_range, deviations * rstd, 0.0), rstd)


@triton.jit
def compute_row_mean(tile: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    return tl.sum(tile, 1)[:, None] / CONFIG.hidden_size  # [BLOCK_M, BLOCK_N] -> [BLOCK_M, 1]


@triton.jit
def load_parameter(pointer: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, CONFIG.BLOCK_N)[None, :]  # [1, BLOCK_N]
    return tl.load(pointer + columns, columns < CONFIG.hidden_size, other=0.0).to(tl.float32)


@triton.jit
def store_tile(pointer: tl.tensor, tile: Tile, values: tl.tensor) -> None:
    tl.store(pointer + tile.offsets, values.to(pointer.dtype.element_ty), tile.in_range)


@triton.jit(do_not_specialize=["row_count"])
def add_norm_forward(
    inputs: Inputs, output: tl.tensor, row_count: tl.tensor, eps: tl.tensor, dropout: Dropout, CONFIG: tl.constexpr
) -> None:
    tile = normalize_tile(inputs, tl.program_id(0).to(tl.int64) * CONFIG.BLOCK_M, row_count, eps, dropout, CONFIG)
    result = tile.normalized  # [BLOCK_M, BLOCK_N]
    if CONFIG.has_weight:
        result *= load_parameter(inputs.weight, CONFIG)
    if CONFIG.has_bias:
        result += load_parameter(inputs.bias, CONFIG)
    store_tile(output, tile, result)


@triton.jit(do_not_specialize=["row_count"])
def add_norm_backward(
    inputs: Inputs,
    grad_output: tl.tensor,
    grads: Gradients,
    row_count: tl.tensor,
    eps: tl.tensor,
    dropout: Dropout,
    CONFIG: tl.constexpr,
) -> None:
    """Write grad_x and grad_residual in a grid-stride loop over the tiles.

    Each program writes partial sums of grad_weight and grad_bias to grads.partial_grads [programs, 2, hidden_size].
    """
    grad_weight = tl.full([CONFIG.BLOCK_M, CONFIG.BLOCK_N], 0.0, tl.float32)
    grad_bias = tl.full([CONFIG.BLOCK_M, CONFIG.BLOCK_N], 0.0, tl.float32)
    for tile_idx in range(tl.program_id(0), tl.cdiv(row_count, CONFIG.BLOCK_M), tl.num_programs(0)):
        tile = normalize_tile(inputs, tl.cast(tile_idx, tl.int64) * CONFIG.BLOCK_M, row_count, eps, dropout, CONFIG)
        grad = tl.load(grad_output + tile.offsets, tile.in_range, other=0.0).to(tl.float32)  # [BLOCK_M, BLOCK_N]
        grad_weight += grad * tile.normalized
        grad_bias += grad
        if CONFIG.has_weight:
            grad *= load_parameter(inputs.weight, CONFIG)
        grad -= compute_row_mean(grad, CONFIG) + tile.normalized * compute_row_mean(grad * tile.normalized, CONFIG)
        grad *= tile.rstd
        store_tile(grads.grad_residual, tile, grad)
        store_tile(grads.grad_x, tile, grad * tile.scales)
    columns = tl.arange(0, CONFIG.BLOCK_N)
    partial_grad_pointers = grads.partial_grads + tl.program_id(0) * 2 * CONFIG.hidden_size + columns  # [BLOCK_N]
    tl.store(partial_grad_pointers, tl.sum(grad_weight, 0), columns < CONFIG.hidden_size)
    tl.store(partial_grad_pointers + CONFIG.hidden_size, tl.sum(grad_bias, 0), columns < CONFIG.hidden_size)


@triton.jit
def reduce_partial_grads(
    destination: tl.tensor, partial_grads: tl.tensor, partition_count: tl.tensor, CONFIG: tl.constexpr
) -> None:
    """Sum partial_grads [partition_count, hidden_size] over the partitions, for this program's columns."""
    columns = tl.program_id(0) * COLUMNS_PER_PROGRAM + tl.arange(0, COLUMNS_PER_PROGRAM)
    sums = tl.zeros([PARTITIONS_PER_STEP, COLUMNS_PER_PROGRAM], tl.float32)
    for first_partition in range(0, partition_count, PARTITIONS_PER_STEP):
        rows = (tl.arange(0, PARTITIONS_PER_STEP) + first_partition)[:, None]
        in_range = (rows < partition_count) & (columns < CONFIG.hidden_size)[None, :]
        sums += tl.load(partial_grads + rows * 2 * CONFIG.hidden_size + columns[None, :], in_range, other=0.0)
    tl.store(destination + columns, tl.sum(sums, 0).to(destination.dtype.element_ty), columns < CONFIG.hidden_size)


@triton.jit(do_not_specialize=["partition_count"])
def reduce_parameter_grads(grads: Gradients, partition_count: tl.tensor, CONFIG: tl.constexpr) -> None:
    if CONFIG.has_weight:
        reduce_partial_grads(grads.grad_weight, grads.partial_grads, partition_count, CONFIG)
    if CONFIG.has_bias:
        reduce_partial_grads(grads.grad_bias, grads.partial_grads + CONFIG.hidden_size, partition_count, CONFIG)


def launch_forward(options: Options, seed: Seed, inputs: Inputs, results: Results) -> None:
    config, row_count = _make_config(seed, inputs), math.prod(inputs.x.shape[:-1])
    dropout = make_dropout_arguments(seed, options.dropout_p, inputs.x.device)
    program_count = triton.cdiv(row_count, config.BLOCK_M)
    inputs = _replace_none(inputs, inputs.x.device)
    _launch_kernel(add_norm_forward, program_count, config, inputs, results.output, row_count, options.eps, dropout)


def launch_backward(options: Options, seed: Seed, inputs: Inputs, grad_outputs: Results, grads: Gradients) -> None:
    config, row_count = _make_config(seed, inputs), math.prod(inputs.x.shape[:-1])
    device, partition_count = inputs.x.device, grads.partial_grads.shape[0]
    dropout = make_dropout_arguments(seed, options.dropout_p, device)
    inputs, grads = _replace_none(inputs, device), _replace_none(grads, device)
    _launch_kernel(
        add_norm_backward, partition_count, config, inputs, grad_outputs.output, grads, row_count, options.eps, dropout
    )
    _launch_kernel(
        reduce_parameter_grads,
        triton.cdiv(config.hidden_size, COLUMNS_PER_PROGRAM.value),
        config,
        grads,
        partition_count,
    )


def _make_config(seed: Seed, inputs: Inputs) -> KernelConfig:
    hidden_size = int(inputs.x.shape[-1])
    block_n = triton.next_power_of_2(hidden_size)
    return KernelConfig(
        hidden_size=hidden_size,
        BLOCK_N=block_n,
        BLOCK_M=max(1, _ELEMENTS_PER_TILE // block_n),
        has_dropout=seed is not None,
        has_weight=inputs.weight is not None,
        has_bias=inputs.bias is not None,
    )


def _replace_none[TensorsT: NamedTuple](tensors: TensorsT, device: torch.device) -> TensorsT:
    return tensors._make(make_null_tensor(torch.float32, device) if tensor is None else tensor for tensor in tensors)


def _launch_kernel(kernel: JitFunction, program_count: int, config: KernelConfig, *args: object) -> None:
    num_warps = config.BLOCK_M * config.BLOCK_N // _ELEMENTS_PER_WARP
    launch_triton(kernel, (program_count,), *args, config, num_warps=num_warps, num_stages=1)
