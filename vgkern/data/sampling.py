"""Resamples a video to the model's number of clips, by splitting it into equal segments."""

import numpy as np
import torch

SAMPLING_METHODS = ("average", "tsn")


def resample_clips(
    clips: np.ndarray, segment_count: int, method: str, rng: np.random.Generator | None = None
) -> torch.Tensor:
    """Resample (clips, feature_dim) features to a float32 tensor of shape (segment_count, feature_dim).

    The `method` "average" takes the mean of the clips that each segment overlaps. "tsn" takes one clip per segment:
    a random one if `rng` is given, and otherwise the center one.
    """
    clip_count = len(clips)
    if method == "tsn":
        offsets = 0.5 if rng is None else rng.random(segment_count)
        indices = (
            ((np.arange(segment_count) + offsets) * clip_count / segment_count)
            .astype(np.int64)
            .clip(max=clip_count - 1)
        )
        return torch.from_numpy(clips[indices].astype(np.float32, copy=False))
    # As an image of height 1, the clips are channels-last, the layout for which torch's pooling is vectorized.
    image = torch.from_numpy(np.require(clips, np.float32, ["C", "W"]))[None, None].permute(0, 3, 1, 2)
    return torch.nn.functional.adaptive_avg_pool2d(image, (1, segment_count))[0, :, 0].T
