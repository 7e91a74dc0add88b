"""The features that benchmarks/charades.py builds from Charades' action labels."""

import numpy as np

from benchmarks.charades import build_action_features, keep_boundary_clips


def test_action_features_mark_clips_by_center(tmp_path):
    (tmp_path / "labels.csv").write_text("id,actions,length\na,c002 0.4 4.3;c005 4.0 9.0,5\nb,,1\n")
    features = build_action_features([tmp_path / "labels.csv"])
    assert (features["a"].shape, features["b"].shape) == ((10, 157), (2, 157))
    assert [np.flatnonzero(features["a"][:, column]).tolist() for column in (2, 5)] == [[*range(1, 9)], [8, 9]]
    assert features["a"].sum() + features["b"].sum() == 10


def test_boundary_features_keep_two_clips_at_each_end():
    labels = np.array([[1, 1, 1, 1, 1, 1, 0, 1, 1, 1]], bool).T
    assert keep_boundary_clips(labels)[:, 0].tolist() == [1, 1, 0, 0, 1, 1, 0, 1, 1, 1]
