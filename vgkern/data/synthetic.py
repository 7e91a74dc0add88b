"""Synthetic videos and sentences for the demo, the tests and the benchmarks.

A video is a sequence of scenes. Each clip is the sum of its scene's verb vector, its scene's noun vector and noise.
Each sentence contains one scene's verb and noun.
"""

from typing import NamedTuple

import numpy as np
import torch

from vgkern.data.records import Annotation
from vgkern.data.vocabulary import Vocabulary

VERBS = ("opens", "washes", "cuts", "lifts", "drops", "paints")
NOUNS = ("door", "cup", "bread", "box", "chair", "book")
TEMPLATES = ("someone {} the {}", "then a person slowly {} a {} .", "she {} one {}")
FEATURE_DIM = 32


class SyntheticData(NamedTuple):
    """The annotations, clip features and word vectors of a synthetic dataset."""

    annotations: list[Annotation]
    features: dict[str, np.ndarray]
    vocabulary: Vocabulary


def generate_dataset(video_count: int, seed: int = 0) -> SyntheticData:
    rng = np.random.default_rng(seed)
    words = sorted({*VERBS, *NOUNS, *" ".join(TEMPLATES).replace("{}", "").split()})
    vocabulary = Vocabulary(words, torch.from_numpy(rng.standard_normal((len(words), FEATURE_DIM), np.float32)))
    visual_vectors = dict(
        zip(VERBS + NOUNS, rng.standard_normal((len(VERBS + NOUNS), FEATURE_DIM), np.float32), strict=True)
    )
    annotations: list[Annotation] = []
    features = {}
    for video_index in range(video_count):
        video_id = f"video{video_index}"
        scene_lengths = rng.integers(4, 24, rng.integers(3, 6))
        scenes = list(zip(rng.permutation(VERBS), rng.permutation(NOUNS), scene_lengths, strict=False))
        clips = np.repeat([visual_vectors[verb] + visual_vectors[noun] for verb, noun, _ in scenes], scene_lengths, 0)
        features[video_id] = clips + rng.standard_normal(clips.shape, np.float32)
        for (verb, noun, length), end in zip(scenes, scene_lengths.cumsum(), strict=True):
            sentence = rng.choice(TEMPLATES).format(verb, noun)
            annotations.append(
                Annotation(video_id, sentence, float(end - length), float(end), float(len(clips)), len(annotations))
            )
    return SyntheticData(annotations, features, vocabulary)
