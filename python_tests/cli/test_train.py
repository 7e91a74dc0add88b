import json
import os
import signal
import socket
import subprocess
import sys
import tomllib

import h5py
import numpy as np
import pytest
import torch

import vgkern
from python_tests.utils.datasets import (
    PUBLIC_DATA_DIRECTORY,
    TINY_MODEL_FLAGS,
    requires_public_data,
    run_json_command,
    write_dataset,
)
from vgkern.cli.main import main
from vgkern.data import open_features, read_annotations
from vgkern.data.paragraphs import clamp_to_videos
from vgkern.data.vocabulary import read_glove
from vgkern.training.distributed import DistributedContext
from vgkern.training.loop import Trainer
from vgkern.training.model_wrapper import make_grounding_model
from vgkern.training.settings import PRESETS

SINGLE_THREAD_ENV = os.environ | {"OMP_NUM_THREADS": "1"}


@pytest.fixture
def make_train_arguments(tmp_path):
    """Return a function that builds the arguments of a run in tmp_path / name."""
    file_flags = write_dataset(tmp_path)
    return lambda name, *flags, model="prvg": [
        "train",
        f"--preset={model}-small",
        *file_flags,
        *TINY_MODEL_FLAGS,
        "--epochs=2",
        f"--out={tmp_path / name}",
        *flags,
    ]


def load_weights(directory):
    return torch.load(directory / "checkpoint.pt", weights_only=True)["model"]


def read_metrics(directory):
    return json.loads((directory / "metrics.json").read_text())


def test_run_saves_settings_metrics_and_tensorboard_logs(tmp_path, make_train_arguments):
    (tmp_path / "config.toml").write_text("\ufefflearning-rate = 0.01\nseed = 4\nlayers = 1\n")
    assert main(make_train_arguments("run", f"--config={tmp_path / 'config.toml'}", "--seed=5", model="vigt")) == 0
    saved_settings = tomllib.loads((tmp_path / "run/settings.toml").read_text())
    assert [saved_settings[name] for name in ("learning_rate", "seed", "layers", "convolutions")] == [0.01, 5, 1, 2]
    report = read_metrics(tmp_path / "run")
    assert 0 < report["mIoU"] == report["history"][1]["mIoU"] <= 100
    assert list((tmp_path / "run/tensorboard").iterdir())
    assert (
        main(
            [
                "train",
                f"--config={tmp_path / 'run/settings.toml'}",
                f"--out={tmp_path / 'repeat'}",
                "--device=cpu",
                "--workers=2",
            ]
        )
        == 0
    )
    assert read_metrics(tmp_path / "repeat")["mIoU"] == pytest.approx(report["mIoU"], abs=0.01)


@pytest.mark.parametrize(
    "flags",
    [
        ["--sentences=1"],
        ["--eval-sentences=1"],
        ["--shuffle-sentences"],
        ["--eval-shuffle-sentences"],
        ["--sampling=average"],
        ["--precision=bfloat16"],
        ["--precision=float16"],
    ],
    ids=str,
)
def test_setting_changes_result(tmp_path, make_train_arguments, flags):
    assert main(make_train_arguments("baseline")) == main(make_train_arguments("changed", *flags)) == 0
    assert read_metrics(tmp_path / "changed")["mIoU"] != read_metrics(tmp_path / "baseline")["mIoU"]


@pytest.mark.slow
def test_compiled_step_matches_eager_loss(tmp_path, make_train_arguments):
    common_flags = "--dropout=0", "--layers=1", "--convolutions=1", "--batch-size=100"
    assert (
        main(make_train_arguments("eager", *common_flags, model="vigt"))
        == main(make_train_arguments("compiled", *common_flags, "--compile=on", model="vigt"))
        == 0
    )
    assert read_metrics(tmp_path / "compiled")["loss"] == pytest.approx(
        read_metrics(tmp_path / "eager")["loss"], rel=1e-4
    )


def test_existing_run_is_not_overwritten(tmp_path, make_train_arguments, capsys):
    main(make_train_arguments("run"))
    checkpoint_bytes = (tmp_path / "run/checkpoint.pt").read_bytes()
    assert main(make_train_arguments("run")) == main(make_train_arguments("run", "--resume", "--seed=9")) == 1
    assert main(make_train_arguments("run", "--resume")) == 0
    errors = capsys.readouterr().err
    assert "already contains a run" in errors
    assert "seed is 9, expected 0" in errors
    assert (tmp_path / "run/checkpoint.pt").read_bytes() == checkpoint_bytes


def test_worse_epoch_does_not_replace_best_checkpoint(tmp_path, make_train_arguments, capsys, monkeypatch):
    """The third epoch zeroes the span head, so the resumed run must keep an earlier epoch as best.pt."""

    def zero_span_head(trainer, report_loss):
        for parameter in trainer.grounding_model.model.span_head.parameters():
            torch.nn.init.zeros_(parameter)
        trainer.epoch += 1
        return 1.0

    assert main(make_train_arguments("run")) == 0
    monkeypatch.setattr(Trainer, "train_epoch", zero_span_head)
    assert main(make_train_arguments("run", "--resume", "--epochs=3")) == 0
    report = read_metrics(tmp_path / "run")
    best_scores = max(report["history"], key=lambda epoch_scores: epoch_scores["mIoU"])
    assert report["best_epoch"] == best_scores["epoch"] < report["epoch"] == 3
    file_flags = "--annotations", tmp_path / "val.json", "--features", tmp_path / "features.hdf5", "--device=cpu"
    for checkpoint, expected in ("run/best.pt", best_scores), ("run", report):
        eval_report = run_json_command(capsys, "eval", "--checkpoint", tmp_path / checkpoint, *file_flags)
        assert eval_report["mIoU"] == pytest.approx(expected["mIoU"])
    assert len(list((tmp_path / "run").glob("*.predictions.jsonl"))) == 2


def test_resume_restores_missing_best_checkpoint(tmp_path, make_train_arguments):
    assert main(make_train_arguments("run", "--epochs=1")) == 0
    (tmp_path / "run/best.pt").unlink()
    assert main(make_train_arguments("run", "--epochs=1", "--resume")) == 0
    torch.testing.assert_close(torch.load(tmp_path / "run/best.pt")["model"], load_weights(tmp_path / "run"))


def test_feature_sets_concatenate_in_order_with_keys(tmp_path, make_train_arguments, capsys):
    store, video_ids = open_features(tmp_path / "features.hdf5"), [f"video{index}" for index in range(21)]
    np.savez(tmp_path / "a.npz", **{video_id: store[video_id][:, :20] for video_id in video_ids})
    torch.save(
        {
            video_id: {"rgb": torch.from_numpy(store[video_id][:, 20:]), "feats": torch.ones(9, 12)}
            for video_id in video_ids
        },
        tmp_path / "b.pt",
    )
    feature_flags = [f"--features={tmp_path / name}" for name in ("a.npz", "b.pt")]
    other_arguments = [
        flag for flag in make_train_arguments("two_sets", "--feature-key=rgb") if not flag.startswith("--features=")
    ]
    assert main(make_train_arguments("single_set")) == main([*other_arguments, *feature_flags]) == 0
    assert read_metrics(tmp_path / "two_sets") == read_metrics(tmp_path / "single_set")

    checkpoint = f"--checkpoint={tmp_path / 'two_sets'}"
    eval_arguments = ["eval", checkpoint, f"--annotations={tmp_path / 'val.json'}", "--device=cpu"]
    assert run_json_command(capsys, *eval_arguments, *feature_flags)["mIoU"] == pytest.approx(
        read_metrics(tmp_path / "single_set")["mIoU"]
    )
    predict_arguments = ["predict", checkpoint, "--video=video3", "--duration=9"]
    assert run_json_command(capsys, *predict_arguments, *feature_flags, "the door") == run_json_command(
        capsys, *predict_arguments, f"--features={tmp_path / 'features.hdf5'}", "--feature-key=c3d_features", "the door"
    )
    assert main([*eval_arguments, *reversed(feature_flags)]) == 1
    assert "in the training order" in capsys.readouterr().err


@pytest.mark.parametrize("has_standalone_sentences", [True, False])
def test_paragraph_input_requires_paragraph_training(tmp_path, make_train_arguments, has_standalone_sentences):
    if has_standalone_sentences:
        rows = [
            [record.video_id, record.duration, record.windows[0], record.sentence]
            for record in read_annotations(tmp_path / "train.json")
        ]
        (tmp_path / "train.json").write_text(json.dumps(rows))
    assert main(make_train_arguments("run", "--epochs=1")) == 0
    first_prediction, second_prediction = vgkern.predict(tmp_path / "run", np.eye(32), ["the door", "the door"], 50)
    assert (first_prediction == second_prediction) == has_standalone_sentences


def test_single_clip_features_are_rejected(tmp_path, make_train_arguments, capsys):
    with h5py.File(tmp_path / "features.hdf5", "w") as file:
        for index in range(21):
            file[f"video{index}"] = np.ones(32)
    assert main(make_train_arguments("run")) == 1
    assert "every video has 1 clip" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_unlabeled_validation_split_is_rejected(tmp_path, make_train_arguments, capsys):
    (tmp_path / "val.json").write_text('{"qid": 1, "vid": "video1", "duration": 9, "query": "the door"}')
    assert main(make_train_arguments("run")) == 1
    assert "val.json: no sentence has a span" in capsys.readouterr().err


def test_non_finite_loss_keeps_previous_checkpoint(tmp_path, make_train_arguments, capsys, monkeypatch):
    main(make_train_arguments("run"))
    checkpoint_bytes = (tmp_path / "run/checkpoint.pt").read_bytes()
    monkeypatch.setattr(Trainer, "_get_learning_rate", lambda self, step: 1e30)
    assert main(make_train_arguments("run", "--resume", "--epochs=3")) == 1
    assert "not finite in epoch 3" in capsys.readouterr().err
    assert (tmp_path / "run/checkpoint.pt").read_bytes() == checkpoint_bytes


KILL_PATCHES = {
    "mid-epoch": "from vgkern.training.loop import Trainer as T; step = T.step\n"
    "T.step = lambda self, *a: (step(self, *a), self.epoch == 1 and kill_process())[0]",
    "mid-save": "import torch; save = torch.save\n"
    "def save_and_kill(state, file):\n"
    "    save(state, file); state['progress']['epoch'] == 2 and (file.truncate(999), kill_process())\n"
    "torch.save = save_and_kill",
}


@pytest.mark.slow
def test_resumed_run_matches_uninterrupted_run(tmp_path, make_train_arguments):
    def run_subprocess(arguments, patch_source=""):
        script = f"import os, sys\nkill_process = lambda: os.kill(os.getpid(), 9)\n{patch_source}\n"
        script += "from vgkern.cli.main import main; sys.exit(main())"
        return subprocess.run(
            [sys.executable, "-c", script, *arguments], env=SINGLE_THREAD_ENV, capture_output=True
        ).returncode

    assert run_subprocess(make_train_arguments("uninterrupted", "--epochs=3")) == 0
    for name, patch_source in KILL_PATCHES.items():
        assert run_subprocess(make_train_arguments(name, "--epochs=3"), patch_source) == -signal.SIGKILL
        assert read_metrics(tmp_path / name)["epoch"] == 1
        assert run_subprocess(["train", "--resume", f"--out={tmp_path / name}", "--device=cpu"]) == 0
        torch.testing.assert_close(
            load_weights(tmp_path / name), load_weights(tmp_path / "uninterrupted"), rtol=0, atol=0
        )
        assert read_metrics(tmp_path / name) == read_metrics(tmp_path / "uninterrupted")
        assert not list((tmp_path / name).glob(".*.partial"))


@pytest.mark.slow
def test_two_ranks_match_single_rank(tmp_path, make_train_arguments):
    """Compare gradients through Adam's first moments, with unequal paragraphs and a final batch of one sample."""
    flags = "--dropout=0", "--learning-rate=1e-7", "--max-grad-norm=0"
    with socket.create_server(("127.0.0.1", 0)) as server_socket:
        port = server_socket.getsockname()[1]
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    result = subprocess.run(
        [*torchrun, "-m", "vgkern", *make_train_arguments("two_ranks", *flags)],
        env=SINGLE_THREAD_ENV | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    assert main(make_train_arguments("single_rank", *flags)) == 0
    single_rank_state, two_rank_state = (
        torch.load(tmp_path / name / "checkpoint.pt")["progress"]["optimizer"]["state"]
        for name in ("single_rank", "two_ranks")
    )
    torch.testing.assert_close(two_rank_state, single_rank_state, rtol=1e-4, atol=1e-5)
    assert read_metrics(tmp_path / "two_ranks")["history"] == [
        pytest.approx(epoch_scores, rel=1e-4) for epoch_scores in read_metrics(tmp_path / "single_rank")["history"]
    ]


@pytest.mark.parametrize(
    "clips, message",
    [
        (None, "no features for video 'video19'"),
        (np.ones((9, 31)), "video 'video19': features have dimension 31"),
        (
            np.ones((9, 32)) * np.array([1, 1, np.nan, 1, 1, 1, 1, 1, 1])[:, None],
            "video 'video19': NaN or infinity in clip 2",
        ),
    ],
)
def test_invalid_features_fail_at_startup(tmp_path, make_train_arguments, capsys, clips, message):
    with h5py.File(tmp_path / "features.hdf5", "a") as file:
        del file["video19"]
        if clips is not None:
            file["video19"] = clips
    assert main(make_train_arguments("run")) == 1
    (error,) = capsys.readouterr().err.splitlines()
    assert "features.hdf5" in error
    assert message in error
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "config, message",
    [
        ("epoch = 3", "no setting 'epoch'; did you mean 'epochs'"),
        ("seed = 'a'", "seed must be an integer"),
        ("learning_rate = 0", "learning_rate must be positive"),
        ("layers = 2", "prvg has no setting 'layers'"),
        ("heads = 7", "width must be a multiple of heads"),
        ("seed =", "line 1"),
    ],
)
def test_invalid_settings_report_cause(tmp_path, make_train_arguments, capsys, config, message):
    (tmp_path / "config.toml").write_text(config + "\n")
    assert main(make_train_arguments("run", f"--config={tmp_path / 'config.toml'}")) == 1
    assert message in capsys.readouterr().err


@requires_public_data
@pytest.mark.slow
@pytest.mark.parametrize(
    "preset, annotations_path, dataset_path, feature_dim",
    [
        ("vigt-activitynet", "activitynet/train.json", "{}/c3d_features", 500),
        ("prvg-activitynet", "activitynet/train.json", "{}/c3d_features", 500),
        ("vigt-tacos", "tacos/train.json", "{}", 4096),
        ("prvg-tacos", "tacos/train.json", "{}", 4096),
        ("vigt-youcook2", "youcook2/youcookii_annotations_trainval.json", "{}", 1024),
    ],
)
def test_full_size_presets_train_on_public_annotations(tmp_path, preset, annotations_path, dataset_path, feature_dim):
    annotations = clamp_to_videos(read_annotations(PUBLIC_DATA_DIRECTORY / annotations_path)).annotations[
        : 4 if "vigt" in preset else 24
    ]
    with h5py.File(tmp_path / "features.hdf5", "w") as file:
        for video_id, duration in {record.video_id: record.duration for record in annotations}.items():
            file[dataset_path.format(video_id)] = np.random.rand(int(2 * duration), feature_dim)
    vocabulary = read_glove(
        next((PUBLIC_DATA_DIRECTORY / "glove").iterdir()), [record.sentence for record in annotations]
    )
    grounding_model = make_grounding_model(PRESETS[preset].apply_changes({"batch_size": 2}), feature_dim, vocabulary)
    initial_weight = grounding_model.model.clip_projection.weight.clone()
    trainer = Trainer(
        grounding_model, annotations, open_features(tmp_path / "features.hdf5"), DistributedContext(torch.device("cpu"))
    )
    assert 0 < trainer.train_epoch(lambda step, loss: None) < 20
    assert not torch.equal(grounding_model.model.clip_projection.weight, initial_weight)
