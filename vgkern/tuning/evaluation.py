"""The work of one subprocess of the tuner: verifying and timing a candidate, or verifying a selected entry."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from filelock import FileLock
from torch import Tensor

from vgkern.ops.attention.triton.configs import ALL_FEATURES, ANY_LENGTH, FEW_QUERIES, ConfigPair, override_configs
from vgkern.ops.backends import backend
from vgkern.timing import measure_seconds_per_call
from vgkern.tuning import verification
from vgkern.tuning.candidates import Candidate, Shape

NUM_HEADS = 8
CALLS_PER_GRAPH, REPLAY_COUNT = 4, 10

# What a selected entry is verified on, in addition to run_padded_attention and run_outlier_query.
_COMMON_FEATURES = verification.run_unmasked_attention, verification.run_float_padding_with_weights
_CLASS_FEATURES = {
    ALL_FEATURES: verification.run_causal_attention,
    ANY_LENGTH: verification.run_attn_mask,
    FEW_QUERIES: verification.run_proposal_attention,
}


class Evaluation(NamedTuple):
    microseconds: Mapping[str, float] = {}  # by str(shape)
    failure: str | None = None


class Entry(NamedTuple):
    dtype: torch.dtype
    head_dim: int
    shape_class: str
    shape: Shape
    pair: ConfigPair


def evaluate_candidate(candidate: Candidate, *, device: torch.device, lock_path: Path) -> Evaluation:
    """Verify `candidate` against float64 and time it. Concurrent evaluations hold the lock while they time."""
    _initialize_process(device)
    with override_configs(candidate.get_config_pair()) if candidate.config else contextlib.nullcontext():
        cases = [(verification.run_padded_attention, shape) for shape in candidate.shapes]
        cases.append((verification.run_outlier_query, candidate.shapes[-1]))
        if candidate.config and (
            failure := verification.find_accuracy_failure(cases, candidate.dtype, candidate.head_dim, device)
        ):
            return Evaluation(failure=failure)
        microseconds = {}
        for shape in candidate.shapes:
            steps = _make_steps(candidate, shape, device)  # they keep the graphs' input tensors alive
            replays = [_capture_graph(step, device) for step in steps]
            with FileLock(lock_path):
                forward_microseconds, *total_microseconds = (
                    _measure_microseconds(replay, device) for replay in replays
                )
            microseconds[str(shape)] = (
                max(total_microseconds[0] - forward_microseconds, 0.1) if total_microseconds else forward_microseconds
            )
        return Evaluation(microseconds)


def verify_entry(entry: Entry, *, device: torch.device) -> Evaluation:
    """Verify the selected forward and backward together, with the features that their shape class serves."""
    _initialize_process(device)
    features = [*_COMMON_FEATURES, _CLASS_FEATURES.get(entry.shape_class, verification.run_co_attention)]
    cases = [(feature, entry.shape) for feature in features]
    with override_configs(entry.pair):
        return Evaluation(failure=verification.find_accuracy_failure(cases, entry.dtype, entry.head_dim, device))


def _initialize_process(device: torch.device) -> None:
    torch.manual_seed(0)
    if device.type == "cuda":
        torch.cuda.set_device(device)


def _make_steps(candidate: Candidate, shape: Shape, device: torch.device) -> list[Callable[[], object]]:
    """Return a forward pass and, for a backward candidate, a forward and backward pass."""
    num_heads = NUM_HEADS if device.type == "cuda" else 1
    tensors = verification.make_tensors(shape, num_heads, candidate.head_dim, candidate.dtype, device)
    query, key, value, padding = tensors
    bias = torch.where(padding, -torch.inf, 0)[:, None, None].to(candidate.dtype)
    grad_output = torch.randn_like(query)

    def run_forward() -> Tensor:
        if candidate.config is None:
            return F.scaled_dot_product_attention(query, key, value, bias, verification.DROPOUT_P)
        with backend("triton"):
            return verification.run_padded_attention(*tensors)[0]

    if candidate.stage == "forward":
        return [run_forward]
    return [run_forward, lambda: torch.autograd.grad(run_forward(), (query, key, value), grad_output)]


def _capture_graph(step: Callable[[], object], device: torch.device) -> Callable[[], object]:
    """Return a function that runs `step` CALLS_PER_GRAPH times without host overhead. The interpreter has no graphs."""
    if device.type != "cuda":
        return step
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(CALLS_PER_GRAPH):
            step()
    return graph.replay


def _measure_microseconds(replay: Callable[[], object], device: torch.device) -> float:
    if device.type != "cuda":
        return measure_seconds_per_call(replay, 1, device) * 1e6
    milliseconds = []
    for _ in range(REPLAY_COUNT):
        start_event, end_event = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        replay()  # hides the launch latency of the timed replay
        start_event.record()
        replay()
        end_event.record()
        end_event.synchronize()
        milliseconds.append(start_event.elapsed_time(end_event))
    return min(milliseconds) * 1e3 / CALLS_PER_GRAPH
