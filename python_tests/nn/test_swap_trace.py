"""swap skips third-party attention that agrees with vgkern's on the sample inputs, but not on all inputs."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

import vgkern
from python_tests.utils.third_party import TrilinearAttention, UnprojectedAttention, make_subclass

SEQLEN = 300


class TopKInEvaluation(UnprojectedAttention):
    def compute_scores(self, query, key):
        scores = super().compute_scores(query, key)
        if self.training:
            return scores
        return scores.masked_fill(scores < scores.topk(min(32, scores.shape[-1])).values[..., -1:], -torch.inf)


class SlidingWindow(UnprojectedAttention):
    window_size = (256, 256)

    def compute_scores(self, query, key):
        offsets = torch.arange(key.shape[0]) - torch.arange(query.shape[0])[:, None]
        is_outside = (offsets < -self.window_size[0]) | (offsets > self.window_size[1])
        return super().compute_scores(query, key).masked_fill(is_outside, -torch.inf)


class LengthThreshold(UnprojectedAttention):
    def compute_scores(self, query, key):
        return super().compute_scores(query, key) * (2 if key.shape[0] > 256 else 1)


class TruncatedKeys(UnprojectedAttention):
    def compute_output(self, weights, value):
        return super().compute_output(weights[..., :256], value[:256])


def make_stochastic_depth(sample_uniform):
    def project_output(self, x):
        return x if sample_uniform() < 0.001 else UnprojectedAttention.project_output(self, x)

    return make_subclass(UnprojectedAttention, project_output=project_output)


@pytest.mark.parametrize(
    "cls, reason",
    [
        (TopKInEvaluation, "in evaluation mode with masks, forward runs aten.topk"),
        (SlidingWindow, "forward runs aten.arange"),
        (LengthThreshold, "depends on the condition seqlen_k <= 256"),
        (TruncatedKeys, "256"),
    ],
)
def test_difference_on_other_inputs_is_preserved(cls, reason, capsys):
    baseline, x = cls(vdim=16).eval(), torch.randn(SEQLEN, 1, 16)
    swapped_module = vgkern.swap(copy.deepcopy(baseline))
    torch.testing.assert_close(swapped_module(x, x, x), baseline(x, x, x))
    assert reason in capsys.readouterr().out


@pytest.mark.parametrize("sample_uniform", [lambda: torch.rand(()), random.random, np.random.rand])
def test_random_branch_is_skipped(sample_uniform, capsys):
    random.seed(0)
    np.random.seed(0)
    cls = make_stochastic_depth(sample_uniform)
    assert type(vgkern.swap(cls())) is cls
    assert "forward runs aten.rand" in (report := capsys.readouterr().out) or "generates a random number" in report


def test_context_query_attention_with_a_clamp_is_skipped(capsys):
    def mask_scores(self, scores, valid_mask):
        return TrilinearAttention.mask_scores(self, scores.clamp(max=5000), valid_mask)

    cls = make_subclass(TrilinearAttention, mask_scores=mask_scores)
    assert type(vgkern.swap(cls(), verbose=True)) is cls
    assert "forward runs aten.clamp" in capsys.readouterr().out


class LoRALinear(nn.Linear):
    """A low-rank adapter that eval() merges into the weight, and train() separates again."""

    def __init__(self, num_features):
        super().__init__(num_features, num_features)
        self.down, self.up = nn.Parameter(torch.randn(2, num_features)), nn.Parameter(torch.randn(num_features, 2))
        self.is_merged = False

    def train(self, mode=True):
        if mode == self.is_merged:
            self.weight.data += (self.up @ self.down) * (-1 if mode else 1)
            self.is_merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) if self.is_merged else super().forward(x) + x @ self.down.T @ self.up.T


def test_lora_adapter_merged_during_swap_is_trainable():
    baseline = make_subclass(UnprojectedAttention, project_output=lambda self, x: self.out_proj(x))(dropout=0, vdim=16)
    baseline.out_proj, x = LoRALinear(16), torch.randn(5, 2, 16)
    swapped_module = vgkern.swap(copy.deepcopy(baseline.eval()), verbose=False)
    outputs = [module.train()(x, x, x)[0] for module in (swapped_module, baseline)]
    torch.testing.assert_close(*outputs)
    for output in outputs:
        output.sum().backward()
    torch.testing.assert_close(swapped_module.out_proj.up.grad, baseline.out_proj.up.grad)
