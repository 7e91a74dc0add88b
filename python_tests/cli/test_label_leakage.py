"""Predictions are bitwise identical when the ground-truth spans in the evaluation file change."""

import json

import numpy as np
import pytest
import torch

from examples import detr_vg
from python_tests.utils.datasets import write_dataset
from vgkern.cli.main import main
from vgkern.data.synthetic import generate_dataset

SENTENCES = [record.sentence for record in generate_dataset(21).annotations[:11]]  # more than fit in one sample


def make_line_formatter(format_line):
    return lambda spans: "\n".join(format_line(span, text) for span, text in zip(spans, SENTENCES, strict=True))


def make_youcook_annotations(spans):
    return [{"segment": span, "sentence": text} for span, text in zip(spans, SENTENCES, strict=True)]


FORMATTERS = {
    "activitynet": lambda spans: json.dumps({"video0": {"timestamps": spans, "sentences": SENTENCES}}),
    "tacos": lambda spans: json.dumps(
        {"video0": {"fps": 2, "num_frames": 90, "timestamps": spans, "sentences": SENTENCES}}
    ),
    "paragraphs": lambda spans: json.dumps([{"video": "video0", "timestamps": spans, "sentences": SENTENCES}]),
    "youcook": lambda spans: json.dumps({"database": {"video0": {"annotations": make_youcook_annotations(spans)}}}),
    "charades": make_line_formatter(lambda span, text: f"video0 {span[0]} {span[1]}##{text}"),
    "tall": make_line_formatter(lambda span, text: f"video0_{span[0]}_{span[1]}:{text}"),
    "json lines": make_line_formatter(
        lambda span, text: json.dumps({"vid": "video0", "query": text, "relevant_windows": [span]})
    ),
    "rows": make_line_formatter(lambda span, text: json.dumps(["video0", 45, span, text])),
}


def iterate_span_variants(directory, format_name):
    """Write the same sentences with different random spans, and yield the flags for each variant."""
    (directory / "durations.json").write_text('{"video0": 45}')
    for seed in range(2):
        spans = np.sort(np.random.default_rng(seed).integers(0, 45, (len(SENTENCES), 2))).tolist()
        (directory / "test").write_text(FORMATTERS[format_name](spans))
        yield str(directory / "test"), f"--durations={directory / 'durations.json'}"


@pytest.mark.parametrize("format_name", FORMATTERS)
def test_eval_predictions_are_independent_of_spans(run_directory, tmp_path, format_name):
    file_flags = [
        f"--checkpoint={run_directory}",
        f"--features={run_directory / 'features.hdf5'}",
        f"--predictions={tmp_path / 'out'}",
    ]
    outputs = []
    for flags in iterate_span_variants(tmp_path, format_name):
        assert main(["eval", *file_flags, "--device=cpu", "--annotations", *flags]) == 0
        outputs.append((tmp_path / "out").read_text())
    assert outputs[0] == outputs[1]
    assert len({json.loads(line)["pred_relevant_windows"][0][0] for line in outputs[0].splitlines()}) > 1


def test_example_beam_search_is_independent_of_spans(tmp_path, monkeypatch):
    file_flags, original_search, selected_spans = write_dataset(tmp_path), detr_vg.run_ordered_beam_search, []
    monkeypatch.setattr(
        detr_vg,
        "run_ordered_beam_search",
        lambda *inputs: selected_spans.append(original_search(*inputs)) or selected_spans[-1],
    )
    for flags in iterate_span_variants(tmp_path, "tacos"):
        detr_vg.main([*file_flags, "--steps=0", "--device=cpu", "--val", *flags])
    assert [len(spans) for spans in selected_spans] == [8, 3, 8, 3]
    assert torch.equal(torch.cat(selected_spans[:2]), torch.cat(selected_spans[2:]))
