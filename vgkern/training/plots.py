"""Plots predicted spans on a timeline, above the model's attention over the clips."""

import io
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vgkern.data.file_types import read_header
from vgkern.data.files import InputError, wrap_parse_errors
from vgkern.data.output_files import open_output, require_replaceable
from vgkern.training.inference import Prediction

MAX_SENTENCES = 40
_ROW_HEIGHT_INCHES = 0.32
_SIGNATURE_BYTES = 4  # the leading bytes that identify an image format


def plot_predictions(path: Path, predictions: Sequence[Prediction], duration: float, model: str) -> None:
    """Plot the result of predict(..., with_attention=True). The suffix of `path` selects the image format."""
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError as error:
        raise InputError("--plot requires matplotlib; install vgkern's `train` extra") from error
    if len(predictions) > MAX_SENTENCES:
        raise InputError(f"--plot supports at most {MAX_SENTENCES} sentences, got {len(predictions)}")
    panels = _make_attention_panels(predictions, model)
    heights = [1.7 * len(predictions), *(len(rows) for _, rows, _ in panels)]
    # Disable mathtext and TeX, so that $ and _ in a sentence are rendered literally.
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "font.size": 9}):
        figure = Figure(
            figsize=(9, _ROW_HEIGHT_INCHES * sum(heights) + 0.45 * len(heights) + 0.5), layout="constrained"
        )
        timeline, *attention_axes = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[
            :, 0
        ]
        _plot_spans(timeline, predictions)
        for axes, (title, rows, labels) in zip(attention_axes, panels, strict=True):
            normalized_rows = [(row / row.max()).tolist() for row in rows]
            image = axes.imshow(
                normalized_rows, "Blues", aspect="auto", vmin=0, vmax=1, extent=(0, duration, len(rows) - 0.5, -0.5)
            )
            axes.set_yticks(range(len(rows)), labels)
            axes.set_title(title, loc="left", fontsize=9)
        if attention_axes:
            figure.colorbar(image, ax=attention_axes, label="attention / row maximum", aspect=12, pad=0.01)
        [timeline, *attention_axes][-1].set(xlabel="seconds", xlim=(0, duration))
        _save_figure(figure, path)


def _save_figure(figure: Any, path: Path) -> None:
    image_format, buffer = path.suffix.removeprefix(".").lower(), io.BytesIO()
    if image_format not in figure.canvas.get_supported_filetypes():
        raise InputError(f"--plot must end in an image suffix such as .png, .pdf or .svg, got {str(path)!r}")
    with wrap_parse_errors(str(path)):
        figure.savefig(buffer, format=image_format, dpi=130)
    signature = buffer.getvalue()[:_SIGNATURE_BYTES]
    require_replaceable(path, lambda path: read_header(path).startswith(signature), f"a .{image_format} file")
    with open_output(path) as file:
        file.write(buffer.getvalue())


def _plot_spans(axes: Any, predictions: Sequence[Prediction]) -> None:
    for row, prediction in enumerate(predictions):
        axes.barh(row + 0.2, prediction.end - prediction.start, 0.35, prediction.start, color="tab:orange")
        label = f"{_truncate_sentence(prediction.sentence)}  ({prediction.start:.1f} to {prediction.end:.1f} s)"
        axes.text(0.005, row - 0.2, label, transform=axes.get_yaxis_transform(), va="center", clip_on=True)
    axes.set_yticks(range(len(predictions)), [f"sentence {row + 1}" for row in range(len(predictions))])
    axes.set_ylim(len(predictions) - 0.45, -0.55)
    axes.set_title("Predicted spans", loc="left", fontsize=9)


def _make_attention_panels(predictions: Sequence[Prediction], model: str) -> list[tuple[str, list[Any], list[str]]]:
    """Return (title, rows, row labels) for each attention panel."""
    attention_maps = [prediction.attention for prediction in predictions if prediction.attention is not None]
    if model == "prvg" and attention_maps:
        return [
            (
                "Each sentence's attention to the clips",
                [rows[0] for rows in attention_maps],
                [f"sentence {index + 1}" for index in range(len(attention_maps))],
            )
        ]
    return [
        (
            f"The [REG] token's attention to the clips, for sentence {sentence_number}",
            list(rows),
            [f"layer {index + 1}" for index in range(len(rows))],
        )
        for sentence_number, rows in enumerate(attention_maps, 1)
    ]


def _truncate_sentence(sentence: str) -> str:
    return textwrap.fill(" ".join(sentence.split()), 95, max_lines=1, placeholder="...")
