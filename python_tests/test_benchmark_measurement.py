"""Tests of the benchmarks' result checks, warm-up and handling of unstable timings."""

import pytest
import torch
import torch.nn.functional as F

import vgkern.timing
from benchmarks import measure, report, timing
from benchmarks.case import VGKERN, BenchmarkConfig, Case
from benchmarks.dropout_rate import check_dropout_rate

CPU = torch.device("cpu")
CONFIG = BenchmarkConfig(CPU, torch.float32)


def make_case(providers):
    return Case("", "", lambda: [torch.ones(2)], providers, backward=False)


def test_wrong_vgkern_result_raises():
    offsets = iter([0, 1])  # the first call runs on the reference backend
    case = make_case({VGKERN: lambda x: x + next(offsets), "baseline": torch.clone})
    with pytest.raises(measure.WrongResultError, match=r"relative error 1\.0e\+00"):
        measure.measure_case(case, CONFIG, rounds=0)


def test_wrong_baseline_is_skipped():
    case = make_case({VGKERN: torch.clone, "correct": torch.clone, "wrong": torch.neg})
    assert measure.measure_case(case, CONFIG, rounds=0)["skipped"].keys() == {"wrong"}


def test_case_without_working_baseline_raises():
    case = make_case({VGKERN: torch.clone, "baseline": lambda _: 1 / 0})
    with pytest.raises(measure.NoBaselineError, match="division by zero"):
        measure.measure_case(case, CONFIG, rounds=0)


def test_warmup_runs_each_batch_once(monkeypatch):
    batch_indices = list(range(measure.FULL_STEP_BATCH_COUNT))
    batches, calls = iter(batch_indices), {VGKERN: [], "baseline": []}
    providers = {name: lambda batch, log=log: log.append(batch) or torch.ones(1) for name, log in calls.items()}
    case = Case("", "", lambda: [next(batches)], providers, backward=False, is_full_step=True)

    def check_warmup_and_time(*arguments):
        assert set(calls[VGKERN]) == set(batch_indices)
        assert calls["baseline"] == batch_indices
        return vgkern.timing.time_rounds(*arguments)

    def simulate_slow_calls(function, call_count, device):
        return sum(20.0 * function()[0].item() for _ in range(call_count))

    monkeypatch.setattr(vgkern.timing, "measure_seconds_per_call", simulate_slow_calls)
    monkeypatch.setattr(timing, "time_rounds", check_warmup_and_time)
    monkeypatch.setattr(measure, "compute_roofline_seconds", lambda *_: 0.0)
    measure.measure_case(case, CONFIG, rounds=3)
    assert calls[VGKERN][1:] == calls["baseline"]  # vgkern's first call runs on the reference backend
    assert len(calls["baseline"]) == len(batch_indices) + 3 + 1  # the last call measures memory


@pytest.mark.parametrize(
    "attempts, expected",
    [
        ({"fast": [[2, 9, 2]]}, {"fast": 2, "slow": 5}),
        ({"fast": [[2, 9, 9], [3, 3, 3]]}, {"fast": 3, "slow": 5}),
        ({"slow": [[5, 9, 9]] * 2}, {"fast": 2}),
        ({"fast": [[2, 9, 9]] * 2}, {}),
        ({VGKERN: [[1, 2, 2]] * 2}, {}),
        ({"ablation": [[1, 9, 9]] * 2}, {"fast": 2, "slow": 5}),
    ],
    ids=["one outlier", "second attempt", "slow baseline", "fastest baseline", "vgkern", "non-baseline"],
)
def test_high_variance_timing_omits_speedup(attempts, expected, monkeypatch):
    stable_times = {VGKERN: [1] * 3, "ablation": [1.5] * 3, "fast": [2] * 3, "slow": [5] * 3}

    def get_next_attempt(*_):
        return stable_times | {name: remaining_attempts.pop(0) for name, remaining_attempts in attempts.items()}

    monkeypatch.setattr(timing, "calibrate_call_counts", lambda *_: {})
    monkeypatch.setattr(timing, "time_rounds", get_next_attempt)
    row = {"label": "", "mode": "", "skipped": {}, "non_baselines": ["ablation"], **timing.time_providers({}, CPU, 3)}
    assert not any(attempts.values())
    assert report.compute_speedups(row) == expected
    assert ("unstable" in report.format_row(row)) == (len(row["seconds"]) < len(stable_times))


@pytest.mark.parametrize("actual_p, is_expected", [(0.1, True), (26 / 256, True), (2 / 16, False), (1 / 16, False)])
def test_rounded_dropout_rate_is_detected(actual_p, is_expected):
    padding = (torch.arange(40) % 3 == 0).repeat(8, 1)

    def run_sdpa(*qkv):
        return F.scaled_dot_product_attention(*qkv, ~padding[:, None, None], actual_p)

    rate, is_rate_correct = check_dropout_rate(padding, 0.1, run_sdpa, [torch.randn(8, 8, 40, 32)] * 3)
    assert rate == pytest.approx(actual_p, abs=0.005)
    assert is_rate_correct == is_expected
