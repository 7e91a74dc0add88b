"""Predicts spans in seconds for one video's sentences, optionally with the model's attention over the clips."""

import os
import re
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vgkern.data.arrays import convert_to_clips
from vgkern.data.batches import BatchSpec, GroundingDataset
from vgkern.data.features import (
    FeatureKeys,
    FeaturePaths,
    concatenate_features,
    open_features,
    pair_paths_with_keys,
    read_video_features,
    validate_clips,
)
from vgkern.data.files import FilePath, InputError, parse_positive_number, wrap_parse_errors
from vgkern.data.records import Annotation
from vgkern.data.vocabulary import UNKNOWN
from vgkern.training.checkpoints import Checkpoint, load_checkpoint
from vgkern.training.distributed import resolve_device
from vgkern.training.evaluation import convert_to_seconds
from vgkern.training.feature_order import FeatureStatistics, require_training_order
from vgkern.training.model_wrapper import GroundingModel
from vgkern.training.oov import look_up_words

_ABBREVIATIONS = ("mr.", "mrs.", "ms.", "dr.", "e.g.", "i.e.")
_NOT_AFTER_ABBREVIATION = "".join(rf"(?<!\b{re.escape(word)})" for word in _ABBREVIATIONS)
_SENTENCE_END = re.compile(rf"(?<=[.!?]){_NOT_AFTER_ABBREVIATION}\s+|\n\s*", re.IGNORECASE)


class Prediction(NamedTuple):
    """One sentence's predicted span."""

    sentence: str
    start: float  # seconds
    end: float
    attention: Tensor | None = None  # (layers, clips): of ViGT's [REG] token, or of PRVG's sentence query


def predict(
    checkpoint: FilePath | Checkpoint,
    features: FeaturePaths | np.ndarray | Tensor,
    text: str | Sequence[str],
    duration: float,
    *,
    device: str = "cpu",
    with_attention: bool = False,
    glove: FilePath | None = None,
    feature_key: FeatureKeys = None,
) -> list[Prediction]:
    """Predict each sentence's span in one video.

    Args:
        checkpoint: a run directory or a .pt file. For repeated calls, pass the result of load_checkpoint.
        features: the video's (clips, feature_dim) features, their file, or several files to concatenate.
        text: a list of sentences in paragraph order, or a string, which is split at sentence ends and line ends.
        duration: the video's duration in seconds.
        device: "cpu", "cuda", "cuda:N" or "auto".
        with_attention: also return each sentence's attention over the clips.
        glove: the GloVe file used in training, if it has moved. Out-of-vocabulary words are looked up in it.
        feature_key: the array to read from a file with several (default: as in training).
    """
    if not isinstance(checkpoint, Checkpoint):
        checkpoint = load_checkpoint(checkpoint)
    sentences = split_sentences(text)
    if (word_report := look_up_words(checkpoint, sentences, glove)).words_without_vector:
        warnings.warn(str(word_report), stacklevel=2)
    clips = load_video_clips(checkpoint, features, feature_key)
    return predict_sentences(
        checkpoint.grounding_model, clips, sentences, duration, device=device, with_attention=with_attention
    )


def split_sentences(text: str | Sequence[str]) -> list[str]:
    sentences = [part.strip() for part in (_SENTENCE_END.split(text.strip()) if isinstance(text, str) else text)]
    if not sentences:
        raise InputError(f"text must contain at least one sentence, got {text!r}")
    return sentences


def load_video_clips(
    checkpoint: Checkpoint, features: Any, keys: FeatureKeys = None, video_id: str | None = None
) -> np.ndarray:
    """Return one video's (clips, feature_dim) features, validated against the checkpoint.

    `features` is an array, single-video files or, with `video_id`, multi-video files.
    """
    clip_dim, provenance = checkpoint.grounding_model.clip_dim, checkpoint.provenance
    paths = [features] if isinstance(features, str | os.PathLike) else features
    if not (isinstance(paths, list | tuple) and paths and all(isinstance(path, str | os.PathLike) for path in paths)):
        with wrap_parse_errors("features"):
            clips = convert_to_clips(features)
        validate_clips(clips, clip_dim, "features", "the checkpoint")
        return clips

    location, keys = " + ".join(map(str, paths)), keys or provenance.get_feature_keys(len(paths))
    if video_id is None:
        arrays = read_video_features(paths, keys)
    else:
        arrays = [feature_set[video_id] for feature_set in open_features(paths, keys).feature_sets]
    clips = concatenate_features(arrays, location)
    validate_clips(clips, clip_dim, location, "the checkpoint")
    statistics = FeatureStatistics([array.shape[1] for array in arrays])
    statistics.add_clips(clips)
    require_training_order(statistics.describe_sets(pair_paths_with_keys(paths, keys)), provenance.feature_sets)
    return clips


def predict_sentences(
    model: GroundingModel,
    clips: np.ndarray,
    sentences: Sequence[str],
    duration: float,
    *,
    device: str,
    with_attention: bool,
) -> list[Prediction]:
    """Predict each sentence's span, treating `sentences` as one paragraph."""
    for sentence in sentences:
        if set(model.vocabulary.encode(sentence.rstrip(".!?"))) == {UNKNOWN}:
            raise InputError(f"each sentence of text must contain a word with a vector, got {sentence!r}")
    with wrap_parse_errors("video"):
        duration = parse_positive_number(duration, "duration")

    settings, torch_device = model.settings, resolve_device(device)
    annotations = [Annotation("video", sentence, start=None, end=None, duration=duration) for sentence in sentences]
    dataset = GroundingDataset(annotations, {"video": clips}, model.vocabulary, settings.clips, settings.sampling)
    batch_specs = [BatchSpec([sample]) for sample in model.make_eval_samples(annotations)]
    model.to(torch_device).eval()
    spans: list[Tensor] = []
    attention_maps: list[Tensor | None] = []
    with torch.no_grad():
        for batch in dataset.iterate_batches(batch_specs, torch_device):
            spans.append(model.predict_spans(batch).cpu())
            attention_maps += model.compute_attention(batch) if with_attention else [None] * len(spans[-1])
    spans_in_seconds = convert_to_seconds(torch.cat(spans), annotations).tolist()
    return [
        Prediction(sentence, start, end, attention)
        for sentence, (start, end), attention in zip(sentences, spans_in_seconds, attention_maps, strict=True)
    ]
