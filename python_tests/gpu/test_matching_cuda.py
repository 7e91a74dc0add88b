"""Matching and NMS on a GPU: host synchronization and the shared-memory limit."""

import contextlib
import warnings

import pytest
import torch

import vgkern
from vgkern.ops.extension import native

pytestmark = pytest.mark.skipif(not (torch.cuda.is_available() and native.CUDA_VERSION), reason="needs a GPU and nvcc")


@contextlib.contextmanager
def record_syncs():
    """Yield a list that, on exit, has one entry per host synchronization."""
    sync_warnings = []
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as caught_warnings:
            yield sync_warnings
    finally:
        torch.cuda.set_sync_debug_mode("default")
    sync_warnings += [warning for warning in caught_warnings if "called a synchronizing" in str(warning.message)]


def run_matching_ops():
    spans, logits = (torch.rand(2, 4, 10, 2, device="cuda", requires_grad=True) for _ in range(2))
    targets, valid_mask = torch.rand(4, 3, 2, device="cuda"), torch.rand(4, 3, device="cuda") < 0.7
    losses = vgkern.set_loss(spans, logits, targets, valid_mask)
    torch.autograd.grad(sum(losses).sum(), (spans, logits))
    labels = [{"spans": sample_targets[:count]} for count, sample_targets in enumerate(targets)]
    vgkern.nn.HungarianMatcher()({"pred_spans": spans[0], "pred_logits": logits[0]}, {"span_labels": labels})
    vgkern.assign(spans[0] @ targets.mT, valid_mask)


def test_matching_never_syncs():
    run_matching_ops()
    with record_syncs() as sync_warnings:
        run_matching_ops()
    assert not sync_warnings


def test_nms_syncs_once():
    spans, scores = torch.rand(500, 2, device="cuda").sort().values, torch.rand(500, device="cuda")
    groups = torch.randint(4, (500,), device="cuda")
    for run_nms in lambda: vgkern.nms_1d(spans, scores, 0.5), lambda: vgkern.soft_nms_1d(spans, scores, groups=groups):
        with record_syncs() as sync_warnings:
            run_nms()
        assert len(sync_warnings) == 1


def test_problem_above_shared_memory_limit_falls_back():
    cost = torch.rand(2, native.CUDA_MAX_MATCHING_SIZE + 1, 3)
    with pytest.warns(vgkern.FallbackWarning, match="the kernels match at most"):
        assert torch.equal(vgkern.assign(cost.cuda()).cpu(), vgkern.assign(cost))
