"""vgkern.co_attention, against two calls of each baseline. A shape is batch x heads x clips x words x head size."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

import vgkern
from benchmarks.attention import MODES, make_projected_tensor, make_sentence_padding, make_torch_baselines
from benchmarks.case import VGKERN, BenchmarkConfig, Case, Shape
from benchmarks.dropout_rate import check_dropout_rate

PAPER_SHAPES: dict[str, Shape] = {"ViGT, 128 clips x 32 words": (100, 8, 128, 32, 64)}
SWEEP_SHAPES = [(1, 8, 8, 8, 64), (32, 8, 75, 20, 32), (8, 4, 512, 60, 128), (256, 2, 40, 9, 16)]


def make_case(config: BenchmarkConfig, label: str, shape: Shape, mode: str) -> Case:
    batch_size, num_heads, num_clips, num_words, head_dim = shape
    backward, dropout_p = MODES[mode]
    padding = make_sentence_padding(batch_size, num_words, config.device)

    def run_fused(*qkv: Tensor) -> tuple[Tensor, Tensor]:
        return vgkern.co_attention(qkv[:3], qkv[3:], y_padding_mask=padding, dropout_p=dropout_p)

    def combine_directions(x_to_y: Callable[..., Tensor], y_to_x: Callable[..., Tensor]) -> Callable[..., Any]:
        return lambda xq, xk, xv, yq, yk, yv: (x_to_y(xq, yk, yv), y_to_x(yq, xk, xv))

    def check_dropout(provider: Callable[..., Any], inputs: Sequence[Tensor]) -> tuple[float, bool]:
        """Check the direction in which clips attend to words."""

        def run_x_to_y(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            return provider(query, *inputs[1:4], key, value)[0]

        return check_dropout_rate(padding, dropout_p, run_x_to_y, [inputs[0], *inputs[4:]])

    masked_baselines, unmasked_baselines = (
        make_torch_baselines(config, padding, dropout_p),
        make_torch_baselines(config, None, dropout_p),
    )
    baselines = {
        f"{name}, twice": combine_directions(masked_baselines[name], unmasked_baselines[name])
        for name in masked_baselines
    }
    valid_word_count = int((~padding).sum())
    token_bytes = num_heads * head_dim * config.dtype.itemsize
    return Case(
        label,
        mode,
        lambda: [
            make_projected_tensor(config, batch_size, num_heads, length, head_dim).requires_grad_(backward)
            for length in [num_clips] * 3 + [num_words] * 3
        ],
        {VGKERN: run_fused, **baselines},
        backward,
        has_dropout=dropout_p > 0,
        check_dropout=check_dropout if dropout_p else None,
        # A baseline's output at a padded word is arbitrary. It is masked outside the timed calls.
        output_masks=[None, ~padding[:, None, :, None]],
        flops=(24 if backward else 8) * num_heads * num_clips * valid_word_count * head_dim,
        bytes=(12 if backward else 4) * (batch_size * num_clips + valid_word_count) * token_bytes,
    )


def generate_cases(config: BenchmarkConfig) -> Iterator[Case]:
    for mode in MODES:
        for label, shape in config.select_shapes(PAPER_SHAPES, SWEEP_SHAPES).items():
            yield make_case(config, label, shape, mode)
