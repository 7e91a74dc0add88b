"""activation_dropout in Triton. One kernel computes either the forward or the backward pass."""

import triton
import triton.language as tl
from torch import Tensor

from vgkern.ops.dropout.params import ROW_SIZE, Options
from vgkern.ops.dropout.triton_rng import Dropout, compute_dropout_scales, make_dropout_arguments
from vgkern.ops.seeds import Seed
from vgkern.ops.triton_launch import launch_triton, make_null_tensor

_ROWS_PER_PROGRAM = 8


@triton.jit
def activation_dropout(
    values: tl.tensor,
    grad_output: tl.tensor,
    output: tl.tensor,
    numel: tl.tensor,
    dropout: Dropout,
    ACTIVATION: tl.constexpr,
    HAS_DROPOUT: tl.constexpr,
    IS_BACKWARD: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Process BLOCK_M rows of `values` [numel], viewed as rows of BLOCK_N elements."""
    rows, columns = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    offsets = rows[:, None] * BLOCK_N + columns[None, :]  # [BLOCK_M, BLOCK_N]
    x = tl.load(values + offsets, offsets < numel, other=0.0).to(tl.float32)  # [BLOCK_M, BLOCK_N]
    result = x
    if IS_BACKWARD:
        result = tl.load(grad_output + offsets, offsets < numel, other=0.0).to(tl.float32)
    if ACTIVATION == "relu":
        result = tl.where(x <= 0, 0.0, result)
    if ACTIVATION == "gelu":
        gelu_factor = 0.5 + 0.5 * tl.math.erf(x * 0.7071067811865476)  # GELU(x) / x
        if IS_BACKWARD:
            gelu_factor += x * tl.exp(-0.5 * x * x) * 0.3989422804014327  # now the derivative of GELU
        result *= gelu_factor
    if HAS_DROPOUT:
        result *= compute_dropout_scales(dropout, rows, columns)
    tl.store(output + offsets, result.to(output.dtype.element_ty), offsets < numel)


def launch_kernel(options: Options, seed: Seed, values: Tensor, grad_output: Tensor | None, output: Tensor) -> None:
    """Launch the kernel on contiguous tensors. With a `grad_output`, `output` receives the gradient of `values`."""
    launch_triton(
        activation_dropout,
        (triton.cdiv(values.numel(), _ROWS_PER_PROGRAM * ROW_SIZE),),
        values,
        make_null_tensor(values.dtype, values.device) if grad_output is None else grad_output,
        output,
        values.numel(),
        make_dropout_arguments(seed, options.dropout_p, values.device),
        ACTIVATION=options.activation,
        HAS_DROPOUT=seed is not None,
        IS_BACKWARD=grad_output is not None,
        BLOCK_M=_ROWS_PER_PROGRAM,
        BLOCK_N=ROW_SIZE,
        num_warps=4,
        num_stages=1,
    )
