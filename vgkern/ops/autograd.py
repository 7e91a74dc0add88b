"""The autograd function that every op shares."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor

from vgkern.ops import backends
from vgkern.ops.extension import native
from vgkern.ops.plans import Tensors
from vgkern.ops.precision import disable_autocast
from vgkern.ops.private_api import (
    get_raw_apply,
    get_version,
    is_any_autocast_enabled,
    is_tracing_or_in_dispatch_mode,
    is_transformed,
    may_be_transformed,
)
from vgkern.ops.seeds import Seed


class DifferentiableOp(Protocol):
    """The members of Op that autograd uses."""

    input_count: int
    output_count: int
    unsaved_input_indices: tuple[int, ...]
    select_saved: Callable[[Tensors], Tensors]

    @property
    def inputs_type(self) -> Callable[..., Tensors]: ...
    @property
    def results_type(self) -> Callable[..., Tensors]: ...
    @property
    def get_saved_inputs(self) -> Callable[..., Tensors] | None: ...
    @property
    def forward(self) -> Callable[..., Tensors]: ...
    @property
    def backward(self) -> Callable[..., Tensors]: ...
    @property
    def reference(self) -> Callable[..., Tensors]: ...


class VgkernOp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, arguments: tuple[DifferentiableOp, native.Call | None, NamedTuple, Seed, Tensors], *_: Tensor | None
    ) -> Tensors:
        """Run the op and save its tensors. The inputs are repeated as separate arguments, so autograd tracks them."""
        op, call, options, seed, inputs = arguments
        results = op.forward(call, options, seed, inputs)
        if op.get_saved_inputs:
            inputs = op.get_saved_inputs(options, inputs, results)
        ctx.save_for_backward(*op.select_saved((*inputs, *results, None)))
        ctx.set_materialize_grads(False)
        # Unlike save_for_backward, a reference in ctx permits in-place updates.
        unsaved_inputs = [
            (index, tensor, get_version(tensor))
            for index in op.unsaved_input_indices
            if (tensor := inputs[index]) is not None
        ]
        ctx.state = op, options, seed, backends.requested, unsaved_inputs
        return results[: op.output_count]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Tensors:
        (op, options, seed, requested_backend, unsaved_inputs), saved_tensors = ctx.state, list(ctx.saved_tensors)
        if grads[0] is None and all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        for index, tensor, _ in unsaved_inputs:
            saved_tensors[index] = tensor
        inputs, results = (
            op.inputs_type(*saved_tensors[: op.input_count]),
            op.results_type(*saved_tensors[op.input_count :]),
        )
        grad_outputs, needs_input_grad = op.results_type(*grads), op.inputs_type(*ctx.needs_input_grad[1:])
        if (
            torch.is_grad_enabled()
            or may_be_transformed()
            or is_any_autocast_enabled()
            or native.get_signature(grads) is None
        ):
            return None, *_backward_slow_path(
                op, requested_backend, options, seed, inputs, results, grad_outputs, needs_input_grad, unsaved_inputs
            )
        return None, *op.backward(options, seed, inputs, results, grad_outputs, needs_input_grad)


apply_with_autograd = get_raw_apply(VgkernOp)


def _backward_slow_path(
    op: DifferentiableOp,
    requested_backend: str,
    options: NamedTuple,
    seed: Seed,
    inputs: Tensors,
    results: Tensors,
    grad_outputs: Tensors,
    needs_input_grad: Tensors,
    unsaved_inputs: list[tuple[int, Tensor, int]],
) -> Tensors:
    """Run backward under create_graph, a transform or autocast, or with a gradient that is not a dense tensor."""
    assert inputs[0] is not None
    device = inputs[0].device
    has_transform = is_transformed(*grad_outputs)
    # torch.autograd.grad(is_grads_batched=True) passes batched tensors.
    is_subclass_or_batched = not (
        native.get_signature(grad_outputs) or is_tracing_or_in_dispatch_mode() or device.type == "meta"
    )
    needs_reference = torch.is_grad_enabled() or has_transform or is_subclass_or_batched
    if needs_reference and requested_backend not in backends.KERNELS:
        for index, tensor, version in unsaved_inputs:
            if get_version(tensor) != version:
                raise RuntimeError(
                    f"{cast(NamedTuple, inputs)._fields[index]} was modified in place after forward, but a backward"
                    " with create_graph=True or batched gradients requires its original value"
                )
        with disable_autocast(device):
            return _compute_reference_grads(op, options, seed, inputs, grad_outputs, needs_input_grad)
    if has_transform:
        raise RuntimeError(describe_unsupported_transform(requested_backend))
    with torch.no_grad(), disable_autocast(device):
        grads = op.backward(options, seed, inputs, results, grad_outputs, needs_input_grad)
    if not torch.is_grad_enabled():
        return grads
    return tuple(None if grad is None else _RaiseOnBackward.apply(grad, *inputs, *grad_outputs) for grad in grads)


def _compute_reference_grads(
    op: DifferentiableOp,
    options: NamedTuple,
    seed: Seed,
    inputs: Tensors,
    grad_outputs: Tensors,
    needs_input_grad: Tensors,
) -> Tensors:
    """Recompute the op with the reference, with the same dropout mask, and differentiate that."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # With one view per argument, a tensor that was passed twice gets each argument's gradient once.
        views = {
            index: tensor.view_as(tensor).requires_grad_()
            for index, tensor in enumerate(inputs)
            if tensor is not None and needs_input_grad[index]
        }
        outputs = op.reference(options, seed, op.inputs_type(*(views.get(*item) for item in enumerate(inputs))))
    used_outputs = [
        (output, grad)
        for output, grad in zip(outputs, grad_outputs, strict=True)
        if output is not None and grad is not None and output.requires_grad
    ]
    if not used_outputs:
        return (None,) * len(inputs)
    grads = torch.autograd.grad(
        outputs=[output for output, _ in used_outputs],
        inputs=list(views.values()),
        grad_outputs=[grad for _, grad in used_outputs],
        create_graph=create_graph,
        allow_unused=True,
    )
    return tuple(map(dict(zip(views, grads, strict=True)).get, range(len(inputs))))


def describe_unsupported_transform(backend: str) -> str:
    return f"the {backend} backend does not support forward-mode AD or torch.func transforms; use the auto backend"


class _RaiseOnBackward(torch.autograd.Function):
    """Connects a gradient to every tensor that it depends on, and raises if it is differentiated.

    torch's once_differentiable does not raise when the output's gradient is a constant, and the result is then wrong.
    """

    @staticmethod
    def forward(ctx: Any, grad: Tensor, *dependencies: Tensor | None) -> Tensor:
        return grad.clone()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise RuntimeError("the cpu and triton backends do not support double backward; use the auto backend")
