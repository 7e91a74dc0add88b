import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import vgkern
from python_tests.utils.datasets import (
    LFS_POINTER,
    run_json_command,
    write_json_lines,
)
from vgkern import selfcheck
from vgkern.cli.main import main
from vgkern.data import InputError, open_features, read_annotations
from vgkern.ops.extension import native
from vgkern.ops.plans import clear_plan_cache


def run_eval(capsys, run_directory, *flags):
    file_flags = (
        "--checkpoint",
        run_directory,
        "--annotations",
        run_directory / "val.json",
        "--features",
        run_directory / "features.hdf5",
    )
    report = run_json_command(capsys, "eval", *file_flags, "--device=cpu", *flags)
    lines = (run_directory / "val.predictions.jsonl").read_text().splitlines()
    return report, torch.tensor([json.loads(line)["pred_relevant_windows"][0][:2] for line in lines])


def test_train_eval_score_and_predict_agree(run_directory, capsys):
    report, spans = run_eval(capsys, run_directory, "--batch-size=32")
    assert report["mIoU"] == pytest.approx(json.loads((run_directory / "metrics.json").read_text())["mIoU"], abs=1e-3)
    assert list(report["controls"]) == ["queries shuffled", "blind, sentence k of K", "blind, constant span"]
    score_report = run_json_command(
        capsys,
        "score",
        "--annotations",
        run_directory / "val.json",
        "--predictions",
        run_directory / "val.predictions.jsonl",
    )
    del report["controls"]
    assert score_report | {"words_without_vector": 0} == report | {"unanswered": 0}
    torch.testing.assert_close(run_eval(capsys, run_directory, "--batch-size=1")[1], spans, rtol=0, atol=1e-3)

    records = [record for record in read_annotations(run_directory / "val.json") if record.video_id == "video17"]
    video_flags = "--features", run_directory / "features.hdf5", "--video=video17", "--duration", records[0].duration
    predictions = run_json_command(
        capsys,
        "predict",
        "--checkpoint",
        run_directory,
        *video_flags,
        "--device=cpu",
        "\n".join(record.sentence for record in records),
    )
    torch.testing.assert_close(
        torch.tensor([[prediction["start"], prediction["end"]] for prediction in predictions]),
        spans[: len(records)],
        rtol=0,
        atol=1e-3,
    )


@pytest.mark.filterwarnings("ignore:1 of 6 distinct words have no vector")
@pytest.mark.parametrize("clip_count", [1, 7, 52, 129, 1800])
def test_predict_accepts_any_clip_count_and_long_paragraph(run_directory, clip_count):
    predictions = vgkern.predict(
        run_directory,
        np.random.rand(clip_count, 32),
        "Mr. Cup opens the door. " * 11,
        duration=300,
        with_attention=True,
    )
    assert [prediction.sentence for prediction in predictions] == ["Mr. Cup opens the door."] * 11
    assert all(
        0 <= prediction.start <= prediction.end <= 300 and prediction.end > 1 and prediction.attention.shape[1] == 8
        for prediction in predictions
    )


def test_eval_predicts_unlabeled_split_without_scoring(run_directory, tmp_path, capsys):
    queries = [
        {"qid": 70 + index, "vid": f"video{index}", "duration": 50, "query": "she opens one door"} for index in range(3)
    ]
    file_flags = [
        f"--checkpoint={run_directory}",
        f"--features={run_directory / 'features.hdf5'}",
        f"--predictions={tmp_path / 'out.jsonl'}",
    ]
    assert main(["eval", *file_flags, f"--annotations={write_json_lines(tmp_path / 'test.jsonl', queries)}"]) == 0
    assert "nothing to score" in capsys.readouterr().out
    predictions_text = (tmp_path / "out.jsonl").read_text()
    assert [json.loads(line)["qid"] for line in predictions_text.splitlines()] == [70, 71, 72]

    start, end, _ = json.loads(predictions_text.splitlines()[1])["pred_relevant_windows"][0]
    queries[1]["relevant_windows"] = [[start, end]]
    report = run_json_command(
        capsys, "eval", *file_flags, "--annotations", write_json_lines(tmp_path / "test.jsonl", queries)
    )
    assert (report["mIoU"], report["queries"], report["without_span"]) == (100, 1, 2)
    assert (tmp_path / "out.jsonl").read_text() == predictions_text


def test_plot_renders_markup_literally(run_directory, tmp_path):
    np.save(tmp_path / "video.npy", open_features(run_directory / "features.hdf5")["video3"])
    arguments = [
        "predict",
        f"--checkpoint={run_directory}",
        f"--features={tmp_path / 'video.npy'}",
        "--duration=60",
        f"--plot={tmp_path / 'p.svg'}",
    ]
    assert main([*arguments, r"she opens $\frac{ the$ <door>"]) == 0
    assert r"$\frac{ the$ &lt;door&gt;" in (tmp_path / "p.svg").read_text()


@pytest.mark.filterwarnings("ignore:.* words have no vector")
@pytest.mark.parametrize(
    "overrides, message",
    [
        ({"features": np.ones((5, 7))}, "dimension 7 .* expected 32 as in the checkpoint"),
        ({"duration": 0}, "duration must be positive"),
        ({"text": "zzz."}, "a word with a vector, got 'zzz.'"),
        ({"text": "door " * 600}, "expected at most 512"),
    ],
)
def test_invalid_predict_input_raises(run_directory, overrides, message):
    with pytest.raises(InputError, match=message):
        vgkern.predict(run_directory, **{"features": np.ones((5, 32)), "text": "the door", "duration": 9} | overrides)


def test_invalid_checkpoint_raises(run_directory, tmp_path):
    (tmp_path / "truncated.pt").write_bytes((run_directory / "checkpoint.pt").read_bytes()[:5000])
    torch.save(torch.load(run_directory / "checkpoint.pt") | {"format_version": 99}, tmp_path / "future.pt")
    torch.save(torch.nn.Linear(1, 1), tmp_path / "pickled.pt")
    (tmp_path / "pointer.pt").write_text(LFS_POINTER)
    messages = {
        "truncated": "truncated or corrupt",
        "future": "format version 99",
        "pickled": "objects other than tensors",
        "pointer": "LFS",
    }
    for name, message in messages.items():
        with pytest.raises(InputError, match=message):
            vgkern.load_checkpoint(tmp_path / f"{name}.pt")


def test_help_does_not_import_torch():
    script = "import sys; from vgkern.cli.main import main\n"
    script += "try: main(['--help'])\nfinally: assert 'torch' not in sys.modules"
    assert "predict" in subprocess.check_output([sys.executable, "-c", script], text=True)


def test_kernel_import_skips_optional_dependencies():
    script = "import sys, vgkern; vgkern.nn, vgkern.attention, vgkern.models; print(*sys.modules)"
    loaded_modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"h5py", "matplotlib", "tensorboard", "vgkern.ops.attention.triton"} & set(loaded_modules)


def test_check_passes_and_detects_incorrect_kernel(capsys, monkeypatch):
    assert main(["check"]) == 0
    assert " 0 failed" in capsys.readouterr().out
    monkeypatch.setattr(selfcheck, "CHECKS", selfcheck.CHECKS[-1:])
    monkeypatch.setattr(native, "span_backward", lambda problem, threads: None)
    clear_plan_cache()  # cached plans reference the unpatched kernel
    assert main(["check", "--device=cpu"]) == 1
    assert "MISMATCH span ops" in capsys.readouterr().out


def test_check_tolerances_hold_for_kernel_backends(kernel_backend):
    for check in selfcheck.CHECKS[:: 2 if kernel_backend.is_interpreted else 1]:
        passed, details = selfcheck.compare_with_reference(
            check, torch.device(kernel_backend.device), kernel_backend.backend
        )
        assert passed, (check.name, details)


@pytest.mark.slow
def test_demo_prints_scores_backends_and_timings(capsys):
    assert main(["demo", "--epochs=1"]) == 0
    output = capsys.readouterr().out
    assert all(phrase in output for phrase in ("are synthetic", "mIoU", "backend of attention", "dropout 0.1"))
