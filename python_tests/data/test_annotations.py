import json

import pytest

from python_tests.utils.datasets import PUBLIC_DATA_DIRECTORY, requires_public_data
from vgkern.data import InputError, read_annotations
from vgkern.data.paragraphs import clamp_to_videos, group_by_paragraph

SENTENCES = ["a café opens.", "it, shuts"]
SPANS = [[5, 10], [15, 25]]
TEXT_BY_FORMAT = {
    "activitynet": json.dumps(
        {"v": {"duration": 20, "timestamps": [[5, 10], [15, 25]], "sentences": SENTENCES}}, indent=1, ensure_ascii=False
    ),
    "tacos": json.dumps(
        {"v": {"fps": 2, "num_frames": 40, "timestamps": [[10, 20], [30, 50]], "sentences": SENTENCES}}
    ),
    "paragraphs": json.dumps(
        [{"video": "v", "duration": 20, "timestamps": [[5, 10], [15, 25]], "sentences": SENTENCES}]
    ),
    "tall": f"v_147_294:{SENTENCES[0]}#\nv_441_735:{SENTENCES[1]}\n",
    "charades": f"v 5 10##{SENTENCES[0]}\nv 15.0 25##{SENTENCES[1]}\n",
    "youcook": json.dumps(
        {
            "database": {
                "v": {
                    "duration": 20,
                    "subset": "x",
                    "annotations": [
                        {"segment": span, "sentence": text}
                        for span, text in zip([[5, 10], [15, 25]], SENTENCES, strict=True)
                    ],
                }
            }
        }
    ),
    "video_duration": json.dumps(
        {"v": {"video_duration": 20, "timestamps": SPANS, "sentences": SENTENCES, "framestamps": [[1, 2], [3, 4]]}}
    ),
    "rows": json.dumps([["v", 20, span, text, "more"] for span, text in zip(SPANS, SENTENCES, strict=True)]),
    "rows as JSON Lines": "\n".join(json.dumps(["v", 20, SPANS[index], SENTENCES[index]]) for index in range(2)),
    "tvr": "\n".join(
        json.dumps({"vid_name": "v", "duration": 20, "ts": SPANS[index], "desc": SENTENCES[index], "desc_id": index})
        for index in range(2)
    ),
    "queries with no ids or durations": json.dumps(
        [{"video_id": "v", "timestamp": SPANS[index], "sentence": SENTENCES[index]} for index in range(2)], indent=1
    ),
    "moment-detr": "\n".join(
        json.dumps(
            {
                "qid": qid,
                "query": SENTENCES[qid],
                "vid": "v",
                "duration": 20,
                "relevant_windows": [[5 + 10 * qid, 10 + 15 * qid]],
            }
        )
        for qid in range(2)
    ),
}
TEXT_VARIANTS = {
    "clean": lambda text: text,
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "blank lines and spaces": lambda text: "\n \n" + text.replace("\n", " \t\n\n"),
    "decomposed accents": lambda text: text.replace("é", "e\u0301"),
}


def write_file(tmp_path, text, name="file"):
    (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return tmp_path / name


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
@pytest.mark.parametrize("format_name", TEXT_BY_FORMAT)
def test_format_is_detected_and_read_unmodified(tmp_path, format_name, variant):
    records = read_annotations(write_file(tmp_path, TEXT_VARIANTS[variant](TEXT_BY_FORMAT[format_name])), {"v": 20})
    assert [(record.video_id, record.sentence, record.duration, record.query_id) for record in records] == [
        ("v", text, 20, index) for index, text in enumerate(SENTENCES)
    ]
    assert [time for record in records for time in (record.start, record.end)] == pytest.approx([5, 10, 15, 25])
    has_paragraphs = format_name in ("activitynet", "tacos", "paragraphs", "youcook", "video_duration")
    assert group_by_paragraph(records) == ([(0, 1)] if has_paragraphs else [(0,), (1,)])


@pytest.mark.parametrize(
    "text",
    [
        '{"qid": 0, "vid": "v", "duration": 20, "query": "a"}',
        '{"qid": 0, "vid": "v", "duration": 20, "query": "a", "relevant_windows": null}',
        '{"qid": 0, "vid": "v", "duration": 20, "query": "a", "relevant_windows": []}',
        '{"v": {"duration": 20, "sentences": ["a"]}}',
    ],
)
def test_unlabeled_query_is_read_but_not_trained_on(tmp_path, text):
    (record,) = read_annotations(write_file(tmp_path, text))
    assert (record.video_id, record.sentence, record.duration, record.windows) == ("v", "a", 20, ())
    assert clamp_to_videos([record]) == ([], 0, 1)


@pytest.mark.parametrize(
    "text",
    [
        '{"v": {"subset": "training", "duration": 20}, "w": {"subset": "testing"}}',
        '{"v": 20}',
        '{"version": "1.3", "database": {"v": {"duration": 20, "annotations": [{"label": "a"}]}}}',
        '{"vid": "v", "duration": 20}',
        TEXT_BY_FORMAT["tacos"],
        TEXT_BY_FORMAT["rows"],
    ],
)
def test_durations_are_read_from_json(tmp_path, text):
    records = read_annotations(write_file(tmp_path, TEXT_BY_FORMAT["charades"]), write_file(tmp_path, text, "d.json"))
    assert [record.duration for record in records] == [20, 20]


@pytest.mark.parametrize(
    "table",
    [
        'id,script,length\nv,"a, b",1234.5\n',
        "\ufeffID;Length\r\nw;3\r\nv;1234,5\r\n;\r\n",
        'sep=,\nLengths of videos,\n\nid,duration\nv,"1,234.5"\n',
        "video\tlength\n v \t1.234,50 \n",
        b"id,script,length\nv,caf\xe9,1234.5\n",
    ],
)
def test_durations_are_read_from_spreadsheet_exports(tmp_path, table):
    assert (
        read_annotations(write_file(tmp_path, TEXT_BY_FORMAT["charades"]), write_file(tmp_path, table, "d.csv"))[
            0
        ].duration
        == 1234.5
    )


@pytest.mark.parametrize(
    "table, message",
    [
        ("id;length\nv;1,234\n", "line 2: duration '1,234' has a decimal comma or a thousands separator"),
        ("id,length\nv,12,5\n", "line 2: got 3 fields, expected 2"),
        ("id,length\nv,0:30\n", "line 2: the duration of 'v' must be a finite number"),
        ("id,length\nv,1\nv,2\n", "video 'v' has two durations"),
        ("id,length\nw,1\n", "no entry for video 'v'"),
        ("v,12\n", "expected a UTF-8 CSV header row"),
    ],
)
def test_invalid_durations_report_cause(tmp_path, table, message):
    with pytest.raises(InputError, match=message):
        read_annotations(write_file(tmp_path, TEXT_BY_FORMAT["charades"]), [write_file(tmp_path, table, "d.csv")])


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "contains no sentences"),
        ("v 1 2##a\n\nv 1##b", "line 3: expected JSON"),
        ("v 1 nan##a", "line 1: end must be a finite number"),
        (TEXT_BY_FORMAT["activitynet"][:-9], "invalid JSON at line"),
        (
            '{"v": {"duration": 1, "timestamps": [[0, 1]], "sentences": []}}',
            "key 'v': expected one span per sentence, got 1 spans and 0",
        ),
        ('{"v": {"duration": 1, "timestamps": [[0, 1]]}}', "key 'v': expected a field 'sentences'"),
        ('{"v": {}, "v": {}}', "'v' appears twice"),
        ('{"v": 3}', "key 'v': the entry must be an object"),
        (
            TEXT_BY_FORMAT["moment-detr"].replace('"qid": 1', '"qid": 0'),
            "line 2: duplicate qid 0, first used in line 1",
        ),
        ('[["v", 20, [1, 2]]]', "entry 1: a row must be"),
        ('[["v", [1, 2], 20, "a"]]', "entry 1: duration must be a finite number"),
        ('{"vid": "v", "words": "a"}', "line 1: expected a field .*'query'.*fields found: 'vid', 'words'"),
        ('{"vid": "v", "query": "a", "fps": 30, "num_frames": 90, "ts": [1, 2]}', "unit is ambiguous"),
        (TEXT_BY_FORMAT["tvr"][:-9], "line 2: invalid JSON"),
        (TEXT_BY_FORMAT["charades"].encode("utf-16"), "not UTF-8"),
    ],
)
def test_invalid_annotations_report_file_location_and_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message) as error_info:
        read_annotations(write_file(tmp_path, text))
    assert str(error_info.value).startswith(str(tmp_path / "file"))
    assert "\n" not in str(error_info.value)


@requires_public_data
@pytest.mark.parametrize(
    "name, subset, expected_count",
    [
        ("activitynet/train.json", None, 37_421),
        ("activitynet/val_2.json", None, 17_031),
        ("tacos/train.json", None, 9_790),
        ("tacos/test.json", None, 4_001),
        ("tacos/test_paragraphs.json", None, 3_989),
        ("tacos/tall_test.txt", None, 4_083),
        ("charades/charades_sta_train.txt", None, 12_408),
        ("charades/charades_sta_test.txt", None, 3_720),
        ("youcook2/youcookii_annotations_trainval.json", "training", 10_337),
        ("youcook2/youcookii_annotations_trainval.json", "validation", 3_492),
        ("qvhighlights/highlight_val_release.jsonl", None, 1_550),
    ],
)
def test_public_datasets_have_expected_sentence_counts(name, subset, expected_count):
    assert len(read_annotations(PUBLIC_DATA_DIRECTORY / name, subset=subset)) == expected_count


@requires_public_data
def test_public_datasets_have_expected_invalid_span_counts():
    charades = read_annotations(
        PUBLIC_DATA_DIRECTORY / "charades/charades_sta_train.txt",
        PUBLIC_DATA_DIRECTORY / "charades/Charades_v1_train.csv",
    )
    assert (
        sum(record.end > record.duration for record in charades),
        sum(record.start > record.end for record in charades),
    ) == (1_805, 4)
    assert clamp_to_videos(charades)[1:] == (1_802, 4)
    assert clamp_to_videos(read_annotations(PUBLIC_DATA_DIRECTORY / "activitynet/train.json")).dropped_count == 4
    assert clamp_to_videos(read_annotations(PUBLIC_DATA_DIRECTORY / "tacos/test.json")).clamped_count == 5
    assert (
        sum(
            bool(record.other_windows)
            for record in read_annotations(PUBLIC_DATA_DIRECTORY / "qvhighlights/highlight_val_release.jsonl")
        )
        == 530
    )
