"""`assign`, with its validation, allocation and launch code."""

import math

import torch
from torch import Tensor

from vgkern.ops.assignment import reference
from vgkern.ops.assignment.integer_costs import convert_integer_costs
from vgkern.ops.assignment.params import Inputs, Options, Results
from vgkern.ops.backends import get_extension_unsupported_reason
from vgkern.ops.extension import native
from vgkern.ops.op import Op
from vgkern.ops.plans import launch_extension
from vgkern.ops.precision import promote_to_compute_dtype
from vgkern.ops.seeds import Seed
from vgkern.ops.spans.checks import check_real_dtype, check_valid_mask

MAX_CPU_MATCHED = 2**29  # the kernels use int32 column indices


def assign(cost: Tensor, valid: Tensor | None = None) -> Tensor:
    """Assign a distinct query to each target with minimum total cost, as scipy's linear_sum_assignment does.

    Args:
        cost: (..., queries, targets). +inf is avoided if possible. -inf and NaN are selected first, as by argmin.
        valid: (..., targets) bool, False for padded targets. It broadcasts.

    Returns:
        (..., targets) int64: each target's query. It is -1 for a padded target, and for unmatched targets
        if there are more targets than queries.
    """
    if getattr(cost, "ndim", 3) == 3:
        return ASSIGN(Options(), Inputs(cost, valid)).query_indices
    _validate_inputs(Options(), Inputs(cost, valid))
    *batch_shape, num_queries, num_targets = cost.shape
    batch_size = math.prod(batch_shape)
    if valid is not None:
        valid = valid.expand(*batch_shape, num_targets).reshape(batch_size, num_targets)
    return ASSIGN(Options(), Inputs(cost.reshape(batch_size, num_queries, num_targets), valid)).query_indices.view(
        *batch_shape, num_targets
    )


def get_matching_unsupported_reason(device: torch.device, num_queries: int, num_targets: int) -> str | None:
    max_size = native.CUDA_MAX_MATCHING_SIZE if device.type == "cuda" else MAX_CPU_MATCHED
    if num_queries > max_size or num_targets > max_size:
        return (
            f"the kernels match at most {max_size} queries with {max_size} targets, got {num_queries} and {num_targets}"
        )
    return get_extension_unsupported_reason(device)


def _validate_inputs(options: Options, inputs: Inputs) -> Options:
    cost = inputs.cost
    check_real_dtype("cost", cost)
    if cost.dim() < 2:
        raise ValueError(f"cost must be (..., queries, targets), got {tuple(cost.shape)}")
    if inputs.valid is not None:
        check_valid_mask(inputs.valid, cost.device, (*cost.shape[:-2], cost.shape[-1]), "(..., targets)")
    return options


def _convert_inputs(options: Options, inputs: Inputs) -> Inputs:
    cost, valid = inputs
    return Inputs(
        promote_to_compute_dtype(cost)[0] if cost.is_floating_point() else convert_integer_costs(cost, valid), valid
    )


def _allocate_results(options: Options, inputs: Inputs) -> Results:
    batch_size, _, num_targets = inputs.cost.shape
    return Results(query_indices=inputs.cost.new_empty((batch_size, num_targets), dtype=torch.int64))


def _launch_kernel(options: Options, seed: Seed, inputs: Inputs, results: Results) -> None:
    batch_size, num_queries, num_targets = inputs.cost.shape
    fields = {
        "num_layers": 1,
        "batch_size": batch_size,
        "num_queries": num_queries,
        "max_targets": num_targets,
        "cost": inputs.cost,
        "valid": None if inputs.valid is None else inputs.valid.expand((batch_size, num_targets)),
        "query_indices": results.query_indices,
    }
    launch_extension("assign", inputs.cost.device, fields)


ASSIGN = Op(
    "assign",
    display_name="assign",
    options_type=Options,
    inputs_type=Inputs,
    results_type=Results,
    outputs=Results._fields,
    validate=_validate_inputs,
    convert=_convert_inputs,
    get_unsupported_reason=lambda options, inputs: get_matching_unsupported_reason(
        inputs.cost.device, *inputs.cost.shape[1:]
    ),
    allocate=_allocate_results,
    launch=_launch_kernel,
    reference=reference.compute_reference,
)
