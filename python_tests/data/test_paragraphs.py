import json

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from vgkern.data import Annotation, read_annotations
from vgkern.data.paragraphs import group_by_paragraph, group_by_video, sample_sentences, split_paragraphs

ROWS = st.lists(
    st.tuples(st.sampled_from("abc"), st.sampled_from([None, 0, 0, 1]), st.integers(0, 50)), min_size=1, max_size=60
)


def make_annotations(rows):
    return [Annotation(video_id, "", start, start + 1, 60, paragraph=paragraph) for video_id, paragraph, start in rows]


def test_grouping_preserves_file_order_and_standalone_sentences():
    annotations = make_annotations([("a", 0, 9), ("b", 0, 5), ("a", 0, 1), ("a", 1, 0), ("a", None, 3), ("a", None, 2)])
    assert group_by_paragraph(annotations) == [(0, 2), (1,), (3,), (4,), (5,)]
    assert group_by_video(annotations) == [(0, 2, 3, 4, 5), (1,)]
    assert split_paragraphs([(0, 1, 2, 3, 4), (5,)], 2) == [(0, 1), (2, 3), (4,), (5,)]


def test_tacos_paragraph_is_not_split_by_spans(tmp_path):
    entry = {"fps": 1, "num_frames": 9, "timestamps": [[0, 2], [5, 9], [1, 3], [4, 8]], "sentences": list("abcd")}
    (tmp_path / "a").write_text(json.dumps({"v.avi": entry}))
    assert group_by_paragraph(read_annotations(tmp_path / "a")) == [(0, 1, 2, 3)]


@given(ROWS)
def test_grouping_is_independent_of_spans(rows):
    zero_start_rows = [(video_id, paragraph, 0) for video_id, paragraph, _ in rows]
    assert group_by_paragraph(make_annotations(rows)) == group_by_paragraph(make_annotations(zero_start_rows))


@given(ROWS, st.integers(1, 8))
def test_training_samples_are_subsets_of_eval_chunks(rows, max_sentences):
    paragraphs = group_by_paragraph(make_annotations(rows))
    eval_samples, train_samples = (
        split_paragraphs(paragraphs, max_sentences),
        sample_sentences(paragraphs, max_sentences, np.random.default_rng(0)),
    )
    assert sorted(index for sample in eval_samples for index in sample) == list(range(len(rows)))
    for chunk, sample in zip(eval_samples, train_samples, strict=True):
        (paragraph,) = (paragraph for paragraph in paragraphs if chunk[0] in paragraph)
        assert list(sample) == sorted(set(sample))
        assert min(2, max_sentences, len(paragraph)) <= len(sample) <= max_sentences
        assert set(sample) <= set(chunk if len(chunk) > 1 or max_sentences == 1 else paragraph[-2:])
