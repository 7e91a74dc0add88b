"""Full steps of ViGT and PRVG at the papers' sizes, against torch.nn implementations with the same weights and dtype.

Training is forward, backward and fused Adam. Each call takes the next of a few batches, so word counts change from one
to the next. A shape is batch x clips.

vgkern's models also have optimizations that need no custom kernel, such as trimming padding. One provider is therefore
the same model on torch's ops: the speedup over it is due to the kernels alone.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from benchmarks import torch_models
from benchmarks.batches import make_prvg_batch, make_vigt_batch
from benchmarks.case import VGKERN, BenchmarkConfig, Case, Shape
from vgkern.data.batches import Batch
from vgkern.data.vocabulary import PADDING, Vocabulary
from vgkern.ops import backends
from vgkern.training.distributed import DistributedContext
from vgkern.training.loop import TrainStep, compile_step
from vgkern.training.model_wrapper import GroundingModel, make_grounding_model
from vgkern.training.settings import PRESETS

CLIP_DIM, WORD_DIM, VOCABULARY_SIZE = 500, 300, 1000
QUERIES_PER_VIDEO = 3.5  # in ActivityNet
PAPER_SHAPES: dict[str, dict[str, Shape]] = {
    "vigt": {"ViGT": (100, 128)},
    "prvg": {"PRVG, ActivityNet": (32, 256), "PRVG, TACoS": (16, 512)},
}
SWEEP_SHAPES = [(1, 32), (8, 200)]
ON_TORCH_OPS = "vgkern's model on torch's ops"


def make_batch(model_name: str, batch_size: int, num_clips: int, training: bool, device: torch.device) -> Batch:
    make_tensors = make_vigt_batch if model_name == "vigt" else make_prvg_batch
    features, _, padding, spans = make_tensors(batch_size, num_clips, CLIP_DIM, 1)
    words = torch.randint(2, VOCABULARY_SIZE, padding.shape).masked_fill(padding, PADDING)
    if model_name == "vigt":
        num_videos = batch_size if training else max(1, round(batch_size / QUERIES_PER_VIDEO))
        max_queries = -(-batch_size // num_videos)

        def distribute_rows(rows: Tensor) -> Tensor:
            """Assign `rows` to the videos round-robin, padded to [num_videos, max_queries, -1]."""
            return (
                torch.cat([rows, rows.new_zeros(num_videos * max_queries - batch_size, rows.shape[1])])
                .view(max_queries, num_videos, -1)
                .transpose(0, 1)
            )

        features = features[:num_videos]
        words, spans = distribute_rows(words).contiguous(), distribute_rows(spans).contiguous()
    return Batch(features, words, spans, (words[..., 0] != PADDING).flatten().nonzero()[:, 0]).to(device)


@contextlib.contextmanager
def _allow_encoder_fast_path(is_allowed: bool) -> Iterator[None]:
    """Disable the fast path of nn.TransformerEncoderLayer inside this context, unless `is_allowed`.

    torch disables it under CUDA autocast. Under CPU autocast it stays enabled, is slow, and does not compile.
    """
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(is_allowed and was_enabled)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def make_torch_step(grounding_model: GroundingModel, training: bool, is_compiled: bool) -> Callable[[Batch], Tensor]:
    model = torch_models.convert_model(grounding_model.model, CLIP_DIM, WORD_DIM)
    # A learning rate of 0 costs the same, and keeps every provider's weights equal.
    optimizer = torch.optim.Adam(model.parameters(), 0.0, fused=True)
    forward: Any = compile_step(model, grounding_model.device) if is_compiled else model
    is_float32 = grounding_model.get_compute_dtype() == torch.float32

    def run_step(batch: Batch) -> Tensor:
        clips, words, spans, valid_indices = batch
        if grounding_model.settings.model == "vigt":
            clips, words, spans = (
                clips[valid_indices // words.shape[1]],
                words.flatten(0, 1)[valid_indices],
                spans.flatten(0, 1)[valid_indices],
            )
        optimizer.zero_grad()
        torch.compiler.cudagraph_mark_step_begin()
        with torch.set_grad_enabled(training), grounding_model.autocast(), _allow_encoder_fast_path(is_float32):
            result = forward(clips, grounding_model.word_table[words], words == PADDING, spans if training else None)
        if not training:
            return result.clone() if result.dim() == 2 else result.flatten(0, 1)[valid_indices]
        result.backward()
        if grounding_model.settings.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), grounding_model.settings.max_grad_norm, foreach=True)
        optimizer.step()
        return result.detach().clone()

    return run_step


def make_case(config: BenchmarkConfig, model_name: str, label: str, shape: Shape, training: bool) -> Case:
    changes = {"batch_size": shape[0], "clips": shape[1], "precision": str(config.dtype).removeprefix("torch.")}
    settings = PRESETS[f"{model_name}-activitynet"].apply_changes(
        changes | {"compile": "auto" if config.compile_baselines else "off"}
    )
    vocabulary = Vocabulary([str(word) for word in range(VOCABULARY_SIZE)], torch.randn(VOCABULARY_SIZE, WORD_DIM))
    grounding_model = make_grounding_model(settings, CLIP_DIM, vocabulary).to(config.device).train(training)
    train_step = TrainStep(grounding_model, DistributedContext(config.device))

    def run_vgkern_step(batch: Batch) -> Tensor:
        if training:
            with torch.enable_grad():
                return train_step.step(batch, 1.0, 0.0)
        with grounding_model.autocast():
            return grounding_model.predict_spans(batch)

    providers = {VGKERN: run_vgkern_step, "torch": make_torch_step(grounding_model, training, False)}
    if not train_step.is_compiled:  # a third compilation would take minutes
        providers[ON_TORCH_OPS] = backends.backend("fallback")(run_vgkern_step)
    if config.compile_baselines:
        providers["torch, compiled"] = make_torch_step(grounding_model, training, True)
    return Case(
        label,
        f"{model_name} {'training' if training else 'evaluation'}",
        lambda: [make_batch(model_name, shape[0], shape[1], training, config.device)],
        providers,
        backward=False,
        has_dropout=training,
        is_full_step=True,
        non_baselines=[ON_TORCH_OPS],
    )


def generate_cases(config: BenchmarkConfig) -> Iterator[Case]:
    for model_name, training in itertools.product(PAPER_SHAPES, (True, False)):
        for label, shape in config.select_shapes(PAPER_SHAPES[model_name], SWEEP_SHAPES).items():
            yield make_case(config, model_name, label, shape, training)
