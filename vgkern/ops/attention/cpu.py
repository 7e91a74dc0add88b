"""Launches the extension's CPU attention kernels."""

from collections.abc import Sequence

from vgkern.ops.attention.params import AttentionGradients, AttentionProblem, Results
from vgkern.ops.dropout import rng
from vgkern.ops.plans import launch_extension


def launch_forward(problems: Sequence[AttentionProblem], results: Sequence[Results]) -> None:
    launch_extension(
        "attention_forward", results[0].output.device, {"problems": list(map(_make_fields, problems, results))}
    )


def launch_backward(
    problems: Sequence[AttentionProblem], results: Sequence[Results], grads: Sequence[AttentionGradients]
) -> None:
    fields = {"problems": list(map(_make_fields, problems, results)), "gradients": [grad._asdict() for grad in grads]}
    launch_extension("attention_backward", results[0].output.device, fields)


def launch_weights(problem: AttentionProblem, results: Results, averaged_head_count: int) -> None:
    fields = {
        "problem": _make_fields(problem, results),
        "weights": results.weights,
        "averaged_head_count": averaged_head_count,
    }
    launch_extension("attention_weights", results.weights.device, fields)


def _make_fields(problem: AttentionProblem, results: Results) -> dict[str, object]:
    """Return the fields of the C++ AttentionProblem."""
    batch_size, num_heads, seqlen_q, seqlen_k = problem.scores_shape
    window_size = problem.window_size
    return {
        **problem.tensors._asdict(),
        **results._asdict(),
        **rng.make_kernel_fields(problem.options.dropout_p),
        "batch_size": batch_size,
        "num_heads": num_heads,
        "seqlen_q": seqlen_q,
        "seqlen_k": seqlen_k,
        "head_dim": problem.tensors.key.shape[3],
        "head_dim_v": problem.tensors.value.shape[3],
        "mask": problem.expanded_mask,
        "is_local": window_size is not None,
        "window_size_left": window_size.left if window_size else 0,
        "window_size_right": window_size.right if window_size else 0,
        "scale": problem.scale,
        "seed": problem.seed,
        "direction": problem.direction,
    }
