"""Collates samples into padded batches of tensors."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from vgkern.data.features import FeatureStore
from vgkern.data.files import InputError
from vgkern.data.paragraphs import Sample
from vgkern.data.records import Annotation, get_duration
from vgkern.data.sampling import resample_clips
from vgkern.data.vocabulary import PADDING, Vocabulary

type Features = FeatureStore | Mapping[str, np.ndarray]


class Batch(NamedTuple):
    """The model inputs and target spans of one step."""

    clips: Tensor  # (videos, clips, feature_dim)
    words: Tensor  # (videos, sentences, words) of ids; a padded sentence is all PADDING
    spans: Tensor  # (videos, sentences, 2), normalized to [0, 1]
    valid_indices: Tensor  # of the unpadded sentences, in the flattened (videos * sentences) axis

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(tensor.to(device, non_blocking=True) for tensor in self))

    def pad_to_bucket(self, sentence_count: int) -> "Batch":
        """Pad to `sentence_count` sentences and to 16, 32, 64, ... words, to limit the shapes of a compiled step.

        `valid_indices` becomes empty: its length varies, and training does not read it.
        """
        _, batch_sentence_count, word_count = self.words.shape
        sentence_padding = sentence_count - batch_sentence_count
        word_padding = max(16, 1 << (word_count - 1).bit_length()) - word_count
        padded_words = F.pad(self.words, (0, word_padding, 0, sentence_padding), value=PADDING)
        return Batch(self.clips, padded_words, F.pad(self.spans, (0, 0, 0, sentence_padding)), self.valid_indices[:0])


class BatchSpec(NamedTuple):
    """The samples of one batch. With one seed per sample, clips are sampled at random."""

    samples: Sequence[Sample]
    seeds: Sequence[int] | None = None


class GroundingDataset(Dataset[Batch | InputError]):
    """Maps a BatchSpec to its Batch. It is stateless, so batches are independent of workers and restarts."""

    def __init__(
        self,
        annotations: Sequence[Annotation],
        features: Features,
        vocabulary: Vocabulary,
        clip_count: int,
        sampling: str,
    ) -> None:
        self.video_ids = [record.video_id for record in annotations]
        self.sentences = [vocabulary.encode(record.sentence) for record in annotations]
        # Only the loss reads the spans, so a sentence without a ground-truth span gets zeros.
        self.spans = np.array(
            [
                np.divide(record.windows[0], get_duration(record)) if record.windows else (0, 0)
                for record in annotations
            ],
            np.float32,
        )
        self.features, self.clip_count, self.sampling = features, clip_count, sampling

    def __getitem__(self, batch_spec: BatchSpec) -> Batch | InputError:
        try:
            clips = self._load_clips(batch_spec)
        except InputError as error:
            return error  # if raised in a worker, its message would be wrapped in a traceback
        sentence_count = max(map(len, batch_spec.samples))
        max_word_count = max(len(self.sentences[index]) for sample in batch_spec.samples for index in sample)
        words = np.full((len(batch_spec.samples), sentence_count, max_word_count), PADDING, np.int64)
        spans = np.zeros((len(batch_spec.samples), sentence_count, 2), np.float32)
        for row, sample in enumerate(batch_spec.samples):
            for column, index in enumerate(sample):
                words[row, column, : len(self.sentences[index])] = self.sentences[index]
                spans[row, column] = self.spans[index]
        return Batch(clips, *map(torch.from_numpy, (words, spans, np.flatnonzero(words[:, :, 0] != PADDING))))

    def _load_clips(self, batch_spec: BatchSpec) -> Tensor:
        video_clips = []
        for row, sample in enumerate(batch_spec.samples):
            rng = np.random.default_rng(batch_spec.seeds[row]) if batch_spec.seeds and self.sampling == "tsn" else None
            video_clips.append(
                resample_clips(self.features[self.video_ids[sample[0]]], self.clip_count, self.sampling, rng)
            )
        return torch.utils.data.default_collate(video_clips)  # in a worker, this stacks directly into shared memory

    def iterate_batches(
        self, batch_specs: Sequence[BatchSpec], device: torch.device, num_workers: int = 0
    ) -> Iterator[Batch]:
        """Yield the Batch of each BatchSpec, on `device`."""
        # DataLoader consumes a random seed. A separate generator keeps that from advancing dropout's generator.
        loader = DataLoader(
            self,
            None,
            sampler=batch_specs,
            num_workers=num_workers,
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),
        )
        for batch in loader:
            if isinstance(batch, InputError):
                raise batch
            yield batch.to(device)
