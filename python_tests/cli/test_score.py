import json

import pytest

from python_tests.utils.datasets import PUBLIC_DATA_DIRECTORY, requires_public_data, run_json_command, write_json_lines
from vgkern.cli.main import main


@pytest.fixture
def make_score_arguments(tmp_path):
    """Return a function from (qid, windows) pairs to `vgkern score` arguments. Both true spans are 20 to 60 s."""
    query = {"vid": "v", "query": "a", "duration": 100, "relevant_windows": [[20, 60]]}
    annotations = write_json_lines(tmp_path / "a", [query | {"qid": qid} for qid in range(2)])

    def make_arguments(*predictions):
        lines = [{"qid": qid, "pred_relevant_windows": windows} for qid, windows in predictions]
        return ["score", f"--annotations={annotations}", f"--predictions={write_json_lines(tmp_path / 'p', lines)}"]

    return make_arguments


@pytest.mark.parametrize(
    "predictions, message",
    [
        ([(0, [])], "no prediction for qid 1"),
        ([(0, []), (1, []), (1, [])], "line 3: duplicate prediction"),
        ([(0, []), (1, []), (2, [])], "qid 2 is not in the annotations"),
        ([(0, [20, 60, 1])], "line 1: the items of pred_relevant_windows must all be"),
        ([(0, [[20, 60, 1], [20, 60]])], "line 1: the items of pred_relevant_windows must all be"),
        ([(0, [[0.2, 0.6, 1]]), (1, [[0.1, 1.02, 1]])], "may be fractions of the video"),
    ],
)
def test_invalid_predictions_report_cause(make_score_arguments, capsys, predictions, message):
    assert main(make_score_arguments(*predictions)) == 1
    assert message in capsys.readouterr().err


def test_empty_prediction_counts_as_miss(make_score_arguments, capsys):
    report = run_json_command(capsys, *make_score_arguments((0, [[20, 60, 1]]), (1, [])))
    assert [report[name] for name in ("R1@0.7", "mIoU", "queries", "unanswered")] == [50, 50, 2, 1]
    assert "mAP" not in report


def test_predictions_accept_json_list_and_float_ids(make_score_arguments, tmp_path, capsys):
    arguments = make_score_arguments()
    (tmp_path / "p").write_text(json.dumps([{"qid": qid, "pred_relevant_windows": [[20, 40]]} for qid in (1.0, "0")]))
    assert run_json_command(capsys, *arguments)["mIoU"] == 50


@pytest.mark.parametrize("unit, expected", [("shares", 100), ("seconds", 0)])
def test_unit_flag_selects_unit(make_score_arguments, capsys, unit, expected):
    arguments = make_score_arguments((0, [[0.2, 0.6, 1]]), (1, [[0.2, 0.6, 1]]))
    assert run_json_command(capsys, *arguments, "--unit", unit)["mIoU"] == pytest.approx(expected)


def test_single_early_window_is_not_treated_as_normalized(make_score_arguments, capsys):
    assert run_json_command(capsys, *make_score_arguments((0, [[0.2, 0.6, 1]]), (1, [[20, 60, 1]])))["mIoU"] == 50


def test_map_ranks_by_score_and_recall_by_file_order(make_score_arguments, capsys):
    arguments = make_score_arguments(*[(qid, [[70, 80, 0.1], [20, 60, 0.9]]) for qid in range(2)])
    report = run_json_command(capsys, *arguments)
    assert [report[name] for name in ("R1@0.5", "R5@0.5", "mAP")] == [0, 100, 100]
    assert main(arguments) == 0
    assert "2 queries are not sorted by descending score" in capsys.readouterr().err


@requires_public_data
@pytest.mark.parametrize("flags, expected", [(["--inclusive"], [53.94, 34.84]), ([], [51.48, 33.94])])
def test_scores_match_moment_detr_publication(capsys, flags, expected):
    file_paths = (
        PUBLIC_DATA_DIRECTORY / "qvhighlights/highlight_val_release.jsonl",
        PUBLIC_DATA_DIRECTORY / "qvhighlights/moment_detr_predictions.jsonl",
    )
    scores = run_json_command(capsys, "score", "--annotations", file_paths[0], "--predictions", file_paths[1], *flags)
    names = "R1@0.5", "R1@0.7", "mAP", "mAP@0.5", "mAP@0.75"
    assert [round(scores[name], 2) for name in names] == [*expected, 32.20, 54.96, 31.01]
