"""Each JSON format is read in its own unit, and ambiguous fields raise an error."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from python_tests.utils.datasets import run_json_command
from vgkern.data import InputError, open_features, read_annotations
from vgkern.training.inputs import read_split, validate_features

SNAG_VIDEO = {"fps": 30, "num_frames": 900, "annotations": [{"segment": [2, 5], "sentence": "a"}]}
START_END_ROW = {"id": 7, "video": "c1.mp4", "start_time": 2, "end_time": 5, "query": "a", "duration": 30}
NLQ_QUERY = {"query": "a", "clip_start_sec": 2, "clip_end_sec": 5, "video_start_sec": 102, "video_end_sec": 105}
MAD_QUERY = {"movie": "c1", "movie_duration": 30, "timestamps": [3, 4], "ext_timestamps": [2, 5], "sentence": "a"}


def make_nlq_document(*queries):
    clip = {"clip_uid": "c1", "video_start_sec": 100, "video_end_sec": 130, "clip_start_sec": 0, "clip_end_sec": 30}
    clip["annotations"] = [{"annotation_uid": "u", "language_queries": list(queries)}]
    return {"version": "1", "videos": [{"video_uid": "v", "clips": [clip]}]}


DOCUMENTS = {
    "vslnet": {
        "c1": {"fps": 1.875, "num_frames": 56.25, "timestamps": [[3, 9]], "exact_times": [[2, 5]], "sentences": ["a"]}
    },
    "snag": {"c1": SNAG_VIDEO},
    "snag with split": {"val": {"c1": SNAG_VIDEO}},
    "start and end": [START_END_ROW],
    "ego4d nlq": make_nlq_document(NLQ_QUERY),
    "mad": {"7": MAD_QUERY},
    "timelens": {"c1": {"duration": 30, "spans": [[2, 5]], "queries": ["a"]}},
}


def write_json(path, document, indent=None):
    path.write_text(json.dumps(document, indent=indent))
    return path


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("name", DOCUMENTS)
def test_format_is_read_in_seconds(tmp_path, name, indent):
    path = write_json(tmp_path / "annotations.json", DOCUMENTS[name], indent)
    (record,) = read_annotations(path)
    assert (record.video_id.removesuffix(".mp4"), record.sentence) == ("c1", "a")
    assert (record.start, record.end, record.duration) == (2, 5, 30)
    assert str(record.query_id) == ("7" if name in ("start and end", "mad") else "0")
    assert (record.paragraph is None) == (name in ("start and end", "mad", "ego4d nlq"))

    (tmp_path / "charades.txt").write_text("c1 1 2##b")
    assert read_annotations(tmp_path / "charades.txt", durations=path)[0].duration == 30


def test_split_names_are_subsets(tmp_path):
    path = write_json(tmp_path / "a", {"train": {"c1": SNAG_VIDEO}, "val": {"c2": SNAG_VIDEO}, "test": {}})
    assert [record.video_id for record in read_annotations(path, subset="val")] == ["c2"]
    with pytest.raises(InputError, match="train, val"):
        read_split(path, (), None)


def test_nlq_queries_without_text_are_skipped_with_warning(tmp_path):
    path = write_json(tmp_path / "a", make_nlq_document(NLQ_QUERY | {"query": None}, {}, NLQ_QUERY))
    with pytest.warns(UserWarning, match="skipped 2 queries that have no text"):
        assert [record.sentence for record in read_annotations(path)] == ["a"]


def test_nlq_test_set_does_not_inherit_clip_bounds(tmp_path):
    (record,) = read_annotations(write_json(tmp_path / "a", make_nlq_document({"query": "a"})))
    assert (record.windows, record.duration) == ((), 30)


@pytest.mark.parametrize(
    "fields",
    [
        {"begin": 2, "finish": 5},
        {"gt": [2, 5]},
        {"x": [[2, 5]]},
        {"s": 2, "e": 5},
        {"x": {"a": 2, "b": 5}},
        {"time": "2-5"},
    ],
    ids=str,
)
@pytest.mark.parametrize("layout", ["row", "paragraph", "nested"])
def test_unknown_span_field_raises_and_lists_fields(tmp_path, fields, layout):
    document = {
        "row": [{"vid": "v", "query": "a", "duration": 30, **fields}],
        "paragraph": {"v": {"sentences": ["a"], "duration": 30, **fields}},
        "nested": {"v": {"duration": 30, "annotations": [{"sentence": "a", **fields}]}},
    }[layout]
    with pytest.raises(InputError, match=f"no span field.*fields found: .*'{next(iter(fields))}'"):
        read_annotations(write_json(tmp_path / "a", document))


def test_test_set_may_have_unrelated_fields(tmp_path):
    row = {"desc_id": 1, "vid_name": "v", "desc": "a", "duration": 30, "type": "vt", "id": 4, "sentence_tokens": ["a"]}
    assert read_annotations(write_json(tmp_path / "a", [row]))[0].windows == ()


@pytest.mark.parametrize(
    "document, message",
    [
        ({"v": {"duration": 30, "fps": 3, "num_frames": 90, "timestamps": [[2, 5]], "sentences": ["a"]}}, "unit"),
        ({"v": {"fps": 3, "timestamps": [[2, 5]], "sentences": ["a"]}}, "unit"),
        ([{"qid": None, "vid": "v", "query": "a", "ts": [2, 5]}], "'qid' must be .* got null"),
        ([START_END_ROW | {"id": None}], "'id' must be .* got null"),
        ([{"qid": 5, "vid": "v", "query": "a"}, {"vid": "v", "query": "b"}], "entry 2: .*query id"),
        ([START_END_ROW | {"end_time": None}], "end_time must be a finite number"),
    ],
)
def test_ambiguous_entry_raises(tmp_path, document, message):
    with pytest.raises(InputError, match=message):
        read_annotations(write_json(tmp_path / "a", document))


VIDEO_IDS = st.builds("{}{}c1{}".format, *map(st.sampled_from, (["", "videos/", "a\\b\\"], ["", "v_"], ["", ".mp4"])))


@given(VIDEO_IDS, VIDEO_IDS, VIDEO_IDS)
def test_video_ids_match_across_all_inputs(tmp_path, capsys, annotation_id, other_id, duration_id):
    annotations = write_json(tmp_path / "a", [{"vid": annotation_id, "query": "a", "ts": [2, 6]}])
    predictions = write_json(tmp_path / "p", {"0": {"timestamp": [[2, 4]], "vid": other_id}})
    assert run_json_command(capsys, "score", "--annotations", annotations, "--predictions", predictions)["mIoU"] == 50
    assert read_annotations(annotations, {duration_id: 30})[0].duration == 30
    np.savez(tmp_path / "features.npz", **{other_id: np.eye(3)})
    assert open_features(tmp_path / "features.npz")[annotation_id].shape == (3, 3)


def test_videos_in_different_directories_do_not_share_features(tmp_path):
    path = write_json(tmp_path / "a", [{"vid": f"{name}/c1.mp4", "query": "a"} for name in "ab"])
    np.savez(tmp_path / "features.npz", c1=np.eye(3))
    with pytest.raises(InputError, match=r"'a/c1.mp4' and 'b/c1.mp4' both match 'c1'"):
        validate_features(open_features(tmp_path / "features.npz"), read_annotations(path), None, quiet=True)
    with pytest.raises(InputError, match="both match 'c1'"):
        read_annotations(path, {"c1": 30})
