import json

import pytest
import torch

pytest.importorskip("triton")

from python_tests.utils import stub_candidates
from python_tests.utils.stub_candidates import CRASHING, FASTEST, INACCURATE
from vgkern.cli.main import main
from vgkern.ops.attention.triton import configs
from vgkern.ops.attention.triton.configs import ConfigPair
from vgkern.tuning import candidates, search, tuner

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture(autouse=True)
def use_temporary_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VGKERN_CACHE_DIR", str(tmp_path / "cache"))


@pytest.mark.slow
def test_tune_stores_fastest_valid_candidate(tmp_path, monkeypatch, capsys):
    def generate_block_configs(dtype, head_dim, stage):
        return [FASTEST[stage], *([INACCURATE, CRASHING] if stage == "forward" else [])]

    monkeypatch.setattr(candidates, "generate_block_configs", generate_block_configs)
    monkeypatch.setattr(tuner, "evaluate_candidate", stub_candidates.evaluate_candidate)
    assert main(["tune", "--dtypes=float32", "--head-dims=32", f"--json={tmp_path / 'tuning.json'}"]) == 0

    rejections = [line for line in capsys.readouterr().out.splitlines() if line.startswith("rejected")]
    assert len(rejections) == 2
    assert "output 0 has error" in rejections[0] and "crashed with exit code -9" in rejections[1]
    assert configs.select_configs(DEVICE, torch.float32, 32, "up to 128 keys") == ConfigPair(**FASTEST)
    assert configs.select_configs(DEVICE, torch.float32, 32, configs.ANY_LENGTH).backward.dq_block_n > 0
    stored_entries = json.loads(configs.get_tuned_configs_path(DEVICE).read_text())
    assert json.loads((tmp_path / "tuning.json").read_text())["entries"] == stored_entries


@pytest.mark.slow
def test_hanging_candidate_times_out():
    results = search.run_in_subprocesses(stub_candidates.evaluate_after_delay, [1000], worker_count=1, timeout=0.1)
    assert [result.failure for result in results] == ["timed out after 0.1 s"]


@pytest.mark.parametrize("text", ["{", "[]", '{"32-bit, head_dim 32, any length": {"forward": {"size": 1}}}'])
def test_invalid_cache_file_is_ignored_with_a_warning(text):
    path = configs.get_tuned_configs_path(DEVICE)
    path.parent.mkdir()
    path.write_text(text)
    arguments = DEVICE, torch.float32, 32, configs.ANY_LENGTH
    with pytest.warns(UserWarning, match="vgkern tune"):
        assert configs.select_configs(*arguments) == configs.select_configs(*arguments, use_tuned=False)


def test_json_does_not_replace_another_file(tmp_path, capsys):
    (tmp_path / "best.pt").write_bytes(b"PK checkpoint")
    assert main(["tune", f"--json={tmp_path / 'best.pt'}"]) == 1
    assert "cannot overwrite the existing file" in capsys.readouterr().err
    assert (tmp_path / "best.pt").read_bytes() == b"PK checkpoint"


def test_missing_gpu_is_reported(monkeypatch, capsys):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert main(["tune", "--gpu=99"]) == 1
    assert "--gpu must be the index of a GPU, got 99" in capsys.readouterr().err
