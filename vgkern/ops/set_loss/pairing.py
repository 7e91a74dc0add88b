"""The set loss's matching as a separate op, in one launch, for concatenated targets."""

import torch

from vgkern.ops.assignment.api import get_matching_unsupported_reason
from vgkern.ops.checks import check_tensor
from vgkern.ops.op import Op
from vgkern.ops.plans import launch_extension
from vgkern.ops.precision import promote_to_compute_dtype
from vgkern.ops.seeds import Seed
from vgkern.ops.set_loss import reference
from vgkern.ops.set_loss.checks import COSTS, check_predictions, validate_options
from vgkern.ops.set_loss.params import PairingInputs, PairingOptions, Pairs
from vgkern.ops.spans.checks import check_real_dtype


def _validate_inputs(options: PairingOptions, inputs: PairingInputs) -> PairingOptions:
    """Validate the inputs. Errors use the names in HungarianMatcher's arguments."""
    spans, targets, bounds = inputs.spans, inputs.targets, inputs.bounds
    check_predictions(spans, inputs.logits, dim_names=("batch", "queries"), names=("pred_spans", "pred_logits"))
    check_real_dtype("span_labels", targets, spans.device)
    if targets.dim() != 2 or targets.shape[1] != 2:
        raise ValueError(f"span_labels must contain (count, 2) spans, got {tuple(targets.shape)} after concatenation")
    check_tensor("bounds", bounds, spans.device)
    if bounds.dtype != torch.int64 or bounds.dim() != 1:
        raise TypeError(f"bounds must be a 1-D int64 tensor, got {tuple(bounds.shape)} of {bounds.dtype}")
    if bounds.shape[0] != spans.shape[0] + 1:
        raise ValueError(
            f"span_labels must have one entry for each of {spans.shape[0]} samples, got {bounds.shape[0] - 1}"
        )
    return validate_options(options, float_fields=COSTS)


def _convert_inputs(options: PairingOptions, inputs: PairingInputs) -> PairingInputs:
    spans, logits, targets = promote_to_compute_dtype(inputs.spans, inputs.logits, inputs.targets)
    return PairingInputs(spans, logits, targets, inputs.bounds)


def _allocate_results(options: PairingOptions, inputs: PairingInputs) -> Pairs:
    total_targets = inputs.targets.shape[0]
    return Pairs(inputs.bounds.new_empty(total_targets), inputs.bounds.new_empty(total_targets))


def _launch_kernel(options: PairingOptions, seed: Seed, inputs: PairingInputs, pairs: Pairs) -> None:
    batch_size, num_queries, _ = inputs.spans.shape
    fields = {
        **options._asdict(),
        **pairs._asdict(),
        "num_layers": 1,
        "batch_size": batch_size,
        "num_queries": num_queries,
        "max_targets": options.most,
        "total_targets": inputs.targets.shape[0],
        "spans": inputs.spans.unsqueeze(0),
        "logits": inputs.logits.unsqueeze(0),
        "targets": inputs.targets.expand((batch_size, *inputs.targets.shape)),
        "target_ranges": inputs.bounds.as_strided((batch_size, 1, 2), inputs.bounds.stride() * 3),
    }
    launch_extension("pair_spans", inputs.spans.device, fields)


PAIR_SPANS = Op(
    "pair_spans",
    display_name="HungarianMatcher",
    options_type=PairingOptions,
    inputs_type=PairingInputs,
    results_type=Pairs,
    outputs=Pairs._fields,
    validate=_validate_inputs,
    convert=_convert_inputs,
    get_unsupported_reason=lambda options, inputs: get_matching_unsupported_reason(
        inputs.spans.device, inputs.spans.shape[1], options.most
    ),
    allocate=_allocate_results,
    launch=_launch_kernel,
    size_option="most",
    reference=reference.compute_pairs,
)
