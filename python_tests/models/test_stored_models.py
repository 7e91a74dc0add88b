"""Whole-model pickles written by an earlier release still load, so the class paths in them must stay importable."""

from pathlib import Path

import torch


def test_pickled_models_reproduce_stored_spans():
    cases = torch.load(Path(__file__).with_name("whole-models-0.1.0.pt"), weights_only=False)
    assert [type(model).__name__ for model, _, _ in cases] == ["ViGT", "ViGT", "PRVG"]
    for model, inputs, expected_spans in cases:
        torch.testing.assert_close(model(*inputs).spans, expected_spans)
