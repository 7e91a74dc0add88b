"""Tuning candidates with injected failures and fixed timings. The tuner's subprocesses import this module."""

import os
import signal
import time

from python_tests.utils.interpreter_guard import guard_interpreter
from vgkern.ops.attention.triton.configs import BlockConfig
from vgkern.tuning import evaluation

INACCURATE = BlockConfig(64, 64, 4, 1, "native")  # TF32
CRASHING = BlockConfig(64, 64, 4, 7, "tf32x3")
FASTEST = {"forward": BlockConfig(64, 64, 4, 1, "fp16x3"), "backward": BlockConfig(32, 64, 4, 1, "fp16x3")}


def evaluate_candidate(candidate, **options):
    """Run the real evaluation, and then replace its timings so that the selection is deterministic."""
    if candidate.config == CRASHING:
        os.kill(os.getpid(), signal.SIGKILL)
    with guard_interpreter():
        result = evaluation.evaluate_candidate(candidate, **options)
    assert all(microseconds > 0 for microseconds in result.microseconds.values())
    microseconds = 1 if candidate.config in (INACCURATE, FASTEST[candidate.stage]) else 2
    return result._replace(microseconds=dict.fromkeys(result.microseconds, microseconds))


def evaluate_after_delay(seconds):
    time.sleep(seconds)
    return evaluation.Evaluation({"shape": seconds})
