"""Data loading: batches of ViGT samples from a cached HDF5 file with the layout of ActivityNet's C3D file.

Videos have two clips per second, each of 500 float64 elements, and last two minutes on average. The baseline is a
Dataset that reads one sample per call. A shape is samples x workers.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from benchmarks.case import VGKERN, BenchmarkConfig, Case, Shape
from vgkern.data import Annotation, open_features
from vgkern.data.batches import BatchSpec, GroundingDataset
from vgkern.data.vocabulary import Vocabulary

PAPER_SHAPES: dict[str, Shape] = {
    "2,000 samples, no workers": (2000, 0),
    "2,000 samples, 2 workers": (2000, 2),
}
NUM_VIDEOS, NUM_CLIPS, FEATURE_DIM, BATCH_SIZE = 400, 128, 500, 100


def write_features(path: Path, clip_counts: dict[str, int], feature_dim: int = FEATURE_DIM) -> None:
    clips = np.random.default_rng(0).standard_normal((max(clip_counts.values()), feature_dim))
    with h5py.File(path, "w") as file:
        for video_id, clip_count in clip_counts.items():
            file[f"{video_id}/c3d_features"] = clips[:clip_count]


class PerSampleDataset(Dataset[Tensor]):
    def __init__(self, path: Path, annotations: list[Annotation]) -> None:
        self.path, self.annotations = path, annotations
        self.file: h5py.File | None = None

    def __len__(self) -> int:
        return len(self.annotations)

    def __getitem__(self, index: int) -> Tensor:
        self.file = self.file or h5py.File(self.path)
        clips = torch.from_numpy(self.file[self.annotations[index].video_id]["c3d_features"][:]).float()
        return torch.nn.functional.adaptive_avg_pool1d(clips.T, NUM_CLIPS).T


def make_case(label: str, path: Path, num_samples: int, num_workers: int) -> Case:
    annotations = [
        Annotation(f"v_{video_idx}", "a " * 14, 0, 1, 2)
        for video_idx in torch.randint(NUM_VIDEOS, (num_samples,)).tolist()
    ]
    dataset = GroundingDataset(
        annotations, open_features(path), Vocabulary(["a"], torch.zeros(1, 300)), NUM_CLIPS, "average"
    )
    batch_specs = [
        BatchSpec([(index,) for index in range(start, min(start + BATCH_SIZE, num_samples))])
        for start in range(0, num_samples, BATCH_SIZE)
    ]

    def load_with_vgkern() -> Tensor:
        batches = dataset.iterate_batches(batch_specs, torch.device("cpu"), num_workers)
        return torch.cat([batch.clips[:, -1, :8].clone() for batch in batches])

    def load_per_sample() -> Tensor:
        loader = DataLoader(PerSampleDataset(path, annotations), BATCH_SIZE, num_workers=num_workers)
        return torch.cat([clips[:, -1, :8].clone() for clips in loader])

    return Case(
        label,
        "loading",
        list,
        {VGKERN: load_with_vgkern, "per-sample Dataset": load_per_sample},
        backward=False,
        is_full_step=True,
    )


def generate_cases(config: BenchmarkConfig) -> Iterator[Case]:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "features.hdf5"
        clip_counts = torch.randint(20, 460, (NUM_VIDEOS,)).tolist()
        write_features(path, {f"v_{video_idx}": clip_count for video_idx, clip_count in enumerate(clip_counts)})
        for label, (num_samples, num_workers) in config.select_shapes(PAPER_SHAPES, [(10_000, 2)]).items():
            yield make_case(label, path, num_samples, num_workers)
