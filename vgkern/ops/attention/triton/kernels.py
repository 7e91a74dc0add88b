"""Attention's kernels. Co-attention's run two problems in one launch, each with its own range of programs.

A grid has one axis, since the others are limited to 65,535. A head's programs are adjacent, so they share the L2 cache.
"""

import triton
import triton.language as tl

from vgkern.ops.attention.triton.backward import run_backward_program
from vgkern.ops.attention.triton.forward import run_forward_program
from vgkern.ops.attention.triton.params import Gradients, Problem, rebind_arguments
from vgkern.ops.attention.triton.weights import run_weights_program


@triton.jit
def attention_forward(problem: Problem, CONFIG: tl.constexpr) -> None:
    run_forward_program(problem, tl.program_id(0), CONFIG)


@triton.jit
def attention_backward(
    problem: Problem, gradients: Gradients, CONFIG: tl.constexpr, STORES_GRAD_SCORES: tl.constexpr
) -> None:
    run_backward_program(problem, gradients, tl.program_id(0), CONFIG, STORES_GRAD_SCORES)


@triton.jit(do_not_specialize=["group_size"])
def attention_weights(problem: Problem, CONFIG: tl.constexpr, weights: tl.tensor, group_size: tl.tensor) -> None:
    run_weights_program(rebind_arguments(problem), weights, group_size, tl.program_id(0), CONFIG)


@triton.jit(do_not_specialize=["y_start"])
def co_attention_forward(
    x_problem: Problem, X_CONFIG: tl.constexpr, y_problem: Problem, Y_CONFIG: tl.constexpr, y_start: tl.tensor
) -> None:
    x_problem, y_problem = rebind_arguments(x_problem), rebind_arguments(y_problem)
    if tl.program_id(0) < y_start:
        run_forward_program(x_problem, tl.program_id(0), X_CONFIG)
    else:
        run_forward_program(y_problem, tl.program_id(0) - y_start, Y_CONFIG)


@triton.jit(do_not_specialize=["y_start"])
def co_attention_backward(
    x_problem: Problem,
    x_gradients: Gradients,
    X_CONFIG: tl.constexpr,
    y_problem: Problem,
    y_gradients: Gradients,
    Y_CONFIG: tl.constexpr,
    y_start: tl.tensor,
    STORES_GRAD_SCORES: tl.constexpr,
) -> None:
    x_problem, x_gradients = rebind_arguments(x_problem), rebind_arguments(x_gradients)
    y_problem, y_gradients = rebind_arguments(y_problem), rebind_arguments(y_gradients)
    if tl.program_id(0) < y_start:
        run_backward_program(x_problem, x_gradients, tl.program_id(0), X_CONFIG, STORES_GRAD_SCORES)
    else:
        run_backward_program(y_problem, y_gradients, tl.program_id(0) - y_start, Y_CONFIG, STORES_GRAD_SCORES)
