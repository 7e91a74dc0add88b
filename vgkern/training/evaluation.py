"""Model predictions for a list of annotations, and the baseline scores to compare them with."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from vgkern.data.batches import BatchSpec, Features, GroundingDataset
from vgkern.data.paragraphs import Sample, shuffle_sentence_order
from vgkern.data.records import Annotation, get_duration
from vgkern.training.baselines import LocationPrior
from vgkern.training.distributed import DistributedContext
from vgkern.training.metrics import Scores, score_spans
from vgkern.training.model_wrapper import GroundingModel


def predict_spans_in_seconds(
    grounding_model: GroundingModel, annotations: Sequence[Annotation], features: Features, context: DistributedContext
) -> Tensor:
    """Predict (sentences, 2) spans in seconds, on the CPU and in annotation order. All ranks get the full result."""
    settings = grounding_model.settings
    dataset = GroundingDataset(annotations, features, grounding_model.vocabulary, settings.clips, settings.sampling)
    samples = grounding_model.make_eval_samples(annotations)
    if settings.eval_shuffle_sentences:
        samples = shuffle_sentence_order(samples, np.random.default_rng(settings.seed))
    all_batch_specs = list(_make_batch_specs(samples, settings.batch_size * settings.sentences))
    batch_specs = all_batch_specs[context.rank :: context.world_size]
    normalized_spans = torch.zeros(len(annotations), 2, device=context.device)
    grounding_model.eval()
    with torch.no_grad(), grounding_model.autocast():
        spans = [
            grounding_model.predict_spans(batch)
            for batch in dataset.iterate_batches(batch_specs, context.device, context.num_workers)
        ]
    if spans:
        indices = [index for batch_spec in batch_specs for sample in batch_spec.samples for index in sample]
        normalized_spans[indices] = torch.cat(spans)
    return convert_to_seconds(context.all_reduce_sum(normalized_spans).cpu(), annotations)


def convert_to_seconds(normalized_spans: Tensor, annotations: Sequence[Annotation]) -> Tensor:
    """Convert normalized spans to seconds, clamping them to the video and sorting their endpoints."""
    durations = torch.tensor([get_duration(record) for record in annotations], dtype=torch.float64)
    return normalized_spans.clamp(0, 1).sort().values * durations[:, None]


def score_baselines(
    grounding_model: GroundingModel,
    prior: LocationPrior,
    annotations: Sequence[Annotation],
    features: Features,
    context: DistributedContext,
    inclusive: bool = False,
) -> dict[str, Scores]:
    """Score the model on shuffled queries, and the location priors, which use neither video nor text."""
    permutation = np.random.default_rng(0).permutation(len(annotations)).tolist()
    shuffled_annotations = [
        dataclasses.replace(record, sentence=annotations[index].sentence)
        for record, index in zip(annotations, permutation, strict=True)
    ]
    predictions = {
        "queries shuffled": predict_spans_in_seconds(grounding_model, shuffled_annotations, features, context),
        "blind, sentence k of K": convert_to_seconds(prior.predict_spans_by_position(annotations), annotations),
        "blind, constant span": convert_to_seconds(prior.predict_constant_spans(annotations), annotations),
    }
    return {name: score_spans(annotations, spans, inclusive) for name, spans in predictions.items()}


def _make_batch_specs(samples: Sequence[Sample], max_sentences: int) -> Iterator[BatchSpec]:
    batch_samples: list[Sample] = []
    sentence_count = 0
    for sample in samples:
        if batch_samples and sentence_count + len(sample) > max_sentences:
            yield BatchSpec(batch_samples)
            batch_samples, sentence_count = [], 0
        batch_samples.append(sample)
        sentence_count += len(sample)
    yield BatchSpec(batch_samples)
