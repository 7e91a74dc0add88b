"""Minimal equivalents of the classes in third-party grounding code, written from their descriptions.

python_tests/nn/swapped-0.1.0.pt references these classes by module and name.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn


class UnprojectedAttention(nn.Module):
    """Attention without input projections. Each step is a method, so that a subclass can override one step."""

    def __init__(self, embed_dim=16, num_heads=2, dropout=0.1, vdim=8):
        super().__init__()
        self.embed_dim, self.num_heads, self.dropout, self.vdim = embed_dim, num_heads, dropout, vdim
        self.in_proj_weight = None
        self.out_proj = nn.Linear(vdim, vdim)

    def forward(self, query, key, value, key_padding_mask=None, need_weights=True, attn_mask=None):
        weights = self.apply_dropout(self.compute_weights(query, key, key_padding_mask, attn_mask))
        return self.compute_output(weights, value), weights.mean(1) if need_weights else None

    def split_heads(self, tokens):
        return tokens.unflatten(2, (self.num_heads, -1)).permute(1, 2, 0, 3)

    def compute_scores(self, query, key):
        return (
            self.split_heads(query) @ self.split_heads(key).transpose(2, 3) / (self.embed_dim // self.num_heads) ** 0.5
        )

    def compute_weights(self, query, key, key_padding_mask, attn_mask):
        scores = self.compute_scores(query, key)
        if attn_mask is not None:
            mask = attn_mask if attn_mask.dim() == 2 else attn_mask.unflatten(0, (-1, self.num_heads))
            scores = scores + mask if mask.is_floating_point() else scores.masked_fill(mask.bool(), -math.inf)
        if key_padding_mask is not None:
            scores = self.mask_padding(scores, key_padding_mask[:, None, None])
        return scores.softmax(-1)

    def mask_padding(self, scores, mask):
        return scores.masked_fill(mask.bool() if mask.dtype == torch.uint8 else mask.clone(), -math.inf)

    def apply_dropout(self, weights):
        return F.dropout(weights, self.dropout, self.training)

    def compute_output(self, weights, value):
        return self.project_output((weights @ self.split_heads(value)).permute(2, 0, 1, 3).flatten(2))

    def project_output(self, attention_output):
        return F.linear(attention_output, self.out_proj.weight, self.out_proj.bias)


class DummyTokenAttention(UnprojectedAttention):
    """Attention whose first num_dummies keys have no values. The weights are returned before dropout."""

    num_dummies = 2

    def forward(self, query, key, value, key_padding_mask=None, need_weights=True, attn_mask=None, dummy=True):
        weights = self.compute_weights(query, key, key_padding_mask, attn_mask)
        start = self.num_dummies if dummy else 0
        output = self.compute_output(self.apply_dropout(weights)[..., start:], value[start:])
        return output, weights.mean(1) if need_weights else None


class AttentionSubclass(nn.MultiheadAttention):
    """A subclass whose forward delegates to nn.MultiheadAttention."""

    def __init__(self, dropout=0.1, **options):
        super().__init__(16, 2, dropout, **options)

    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs)


class PointwiseConv(nn.Module):
    """A linear layer on (batch, length, in_features), implemented as a convolution."""

    def __init__(self, in_features, out_features):
        super().__init__()
        self.conv1d = nn.Conv1d(in_features, out_features, 1)

    def forward(self, tokens):
        return self.conv1d(tokens.mT).mT


class TrilinearAttention(nn.Module):
    """A naive implementation of context-query attention."""

    def __init__(self, dim=8, drop_rate=0.1):
        super().__init__()
        self.w4C, self.w4Q, self.w4mlu = (
            nn.Parameter(torch.randn(shape) / dim**0.5) for shape in ((dim, 1), (dim, 1), (1, 1, dim))
        )
        self.dropout, self.cqa_linear = nn.Dropout(drop_rate), PointwiseConv(4 * dim, dim)

    def forward(self, context, query, c_mask, q_mask):
        clips, words = self.dropout(context)[:, :, None], self.dropout(query)[:, None]
        scores = (clips * self.w4C.T + words * self.w4Q.T + clips * words * self.w4mlu).sum(-1)
        word_weights = self.mask_scores(scores, q_mask[:, None]).softmax(2)
        clip_weights = self.mask_scores(scores, c_mask[:, :, None]).softmax(1)
        words, clips = word_weights @ query, word_weights @ clip_weights.mT @ context
        return self.cqa_linear(torch.cat([context, words, context * words, context * clips], 2))

    def mask_scores(self, scores, valid_mask):
        return scores - 1e30 * (1 - valid_mask.float())


class ScipyMatcher(nn.Module):
    """A matcher that calls scipy once per sample."""

    def __init__(self):
        super().__init__()
        self.cost_class, self.cost_span, self.cost_giou, self.span_loss_type = 4, 10, 1, "l1"

    @torch.no_grad()
    def forward(self, outputs, targets):
        from scipy.optimize import linear_sum_assignment

        pairs = []
        samples = zip(outputs["pred_spans"], self.compute_scores(outputs), targets["span_labels"], strict=True)
        for spans, scores, label in samples:
            pred, target = spans[:, None], label["spans"][None]
            cost = self.cost_span * (pred - target).abs().sum(2) - self.cost_giou * self.compute_giou(pred, target)
            rows, columns = linear_sum_assignment((cost - self.cost_class * scores[:, None]).cpu())
            pairs.append((torch.from_numpy(rows), torch.from_numpy(columns)))
        return pairs

    def compute_scores(self, outputs):
        return outputs["pred_logits"].softmax(-1)[..., 0]

    def compute_endpoints(self, spans):
        assert (spans[..., 1] >= 0).all()
        return torch.stack([spans[..., 0] - spans[..., 1] / 2, spans[..., 0] + spans[..., 1] / 2])

    def compute_giou(self, pred, target):
        starts, ends = zip(self.compute_endpoints(pred), self.compute_endpoints(target), strict=True)
        return (torch.minimum(*ends) - torch.maximum(*starts)) / (torch.maximum(*ends) - torch.minimum(*starts))


def make_subclass(base, **overrides):
    """Return a subclass with the same name as `base`, as in a forked repository."""
    return type(base.__name__, (base,), overrides)
