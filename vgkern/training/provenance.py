"""A checkpoint's record of the files that it was trained on."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field

from vgkern.data.records import Annotation
from vgkern.training.feature_order import FeatureSetInfo


@dataclass(frozen=True)
class Provenance:
    """Paths and checksums of the training data. A format-1 checkpoint has at most the GloVe path."""

    glove: str | None = None
    feature_keys: list[str] = field(default_factory=list)
    feature_sets: list[FeatureSetInfo] = field(default_factory=list)  # one per --features path
    digests: dict[str, str] = field(default_factory=dict)  # SHA-256, with the keys "train", "val" and "features"

    @property
    def feature_dims(self) -> list[int]:
        return [info.feature_dim for info in self.feature_sets]

    def get_feature_keys(self, set_count: int) -> list[str]:
        """Return the training feature keys if they apply to `set_count` feature sets, and otherwise none."""
        return self.feature_keys if len(self.feature_keys) in (1, set_count) else []


def compute_annotation_digest(annotations: Sequence[Annotation]) -> str:
    """Hash the parsed annotations, so that line endings and JSON layout do not affect the result."""
    rows = [
        [record.video_id, record.sentence, record.windows, record.duration, record.paragraph] for record in annotations
    ]
    return hashlib.sha256(json.dumps(rows).encode()).hexdigest()
