"""Out-of-vocabulary lookup. "gate" has the GloVe vector of "door", so both must give the same prediction."""

import numpy as np
import pytest

import vgkern
from python_tests.utils.datasets import TINY_MODEL_FLAGS, run_json_command, write_dataset, write_json_lines
from vgkern.cli.main import main
from vgkern.data import InputError


@pytest.fixture
def data_directory(tmp_path, monkeypatch):
    monkeypatch.setattr("vgkern.data.vocabulary.FREQUENT_WORD_COUNT", 1)
    file_flags = write_dataset(tmp_path)
    rows = [row for row in (tmp_path / "glove.txt").read_text().splitlines() if not row.startswith("slowly ")]
    gate_row = next(row for row in rows if row.startswith("door ")).replace("door", "gate")
    (tmp_path / "glove.txt").write_text("\n".join([*rows, gate_row]))
    assert (
        main(
            ["train", "--preset=prvg-small", *file_flags, *TINY_MODEL_FLAGS, "--epochs=1", f"--out={tmp_path / 'run'}"]
        )
        == 0
    )
    assert "gate" not in vgkern.load_checkpoint(tmp_path / "run").grounding_model.vocabulary
    return tmp_path


def predict_span(data_directory, text, **options):
    return vgkern.predict(data_directory / "run", np.eye(32), text, 50, **options)[0][1:3]


def test_predict_looks_up_oov_word(data_directory, capsys):
    expected = predict_span(data_directory, "the door")
    assert predict_span(data_directory, "the gate") == expected
    video_flags = f"--features={data_directory / 'features.hdf5'}", "--video=video1", "--duration=9"
    assert main(["predict", f"--checkpoint={data_directory / 'run'}", *video_flags, "the gate"]) == 0
    assert "0 of 2 distinct words have no vector" in capsys.readouterr().err

    moved_glove_path = (data_directory / "glove.txt").rename(data_directory / "moved.txt")
    assert predict_span(data_directory, "the gate", glove=moved_glove_path) == expected
    with pytest.warns(UserWarning, match="could not look up 'gate'.*glove.txt does not exist"):
        assert predict_span(data_directory, "the gate") != expected
    with pytest.warns(UserWarning, match="^1 of 2 distinct words have no vector: 'slowly'$"):
        predict_span(data_directory, "door slowly")  # recorded as missing during training, so no lookup is attempted


def test_eval_looks_up_oov_words_and_counts_missing(data_directory, capsys):
    def run_eval(text, *flags):
        annotations_path = write_json_lines(
            data_directory / "a", [{"vid": "video1", "duration": 50, "query": text, "ts": [0, 50]}]
        )
        file_flags = (
            "--checkpoint",
            data_directory / "run",
            "--features",
            data_directory / "features.hdf5",
            "--annotations",
            annotations_path,
        )
        report = run_json_command(capsys, "eval", *file_flags, "--device=cpu", *flags)
        return report["mIoU"], report["words_without_vector"]

    expected = run_eval("zzz door")
    assert run_eval("zzz gate") == expected == (expected[0], 1)
    moved_glove_path = (data_directory / "glove.txt").rename(data_directory / "moved.txt")
    assert run_eval("zzz gate", "--glove", moved_glove_path) == expected
    assert run_eval("zzz gate")[1] == 2


def test_different_glove_file_is_rejected(data_directory):
    (data_directory / "glove.txt").write_text((data_directory / "glove.txt").read_text().replace(" 0.", " 1."))
    with pytest.raises(InputError, match="expected the GloVe file used in training"):
        predict_span(data_directory, "the gate", glove=data_directory / "glove.txt")
    with pytest.warns(UserWarning, match="could not look up 'gate'.*expected the GloVe file"):
        predict_span(data_directory, "the gate")
