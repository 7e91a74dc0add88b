"""Every public op, module and model as a small nn.Module, with inputs whose lengths can vary."""

import torch
from torch import nn

import vgkern

SMALL_MODEL_OPTIONS = {"width": 16, "heads": 2, "hidden": 32}


def make_padding_mask(length):
    return torch.arange(length) >= torch.tensor([[length], [length // 2 + 1]])


def make_random_spans(*shape):
    return torch.rand(*shape, 2).sort().values


class Workload(nn.Module):
    """`forward` returns a scalar loss that depends on every parameter."""

    def make_inputs(self, length):
        return (
            torch.randn(2, length, 16),
            torch.randn(2, length + 3, 16),
            make_padding_mask(length + 3),
            make_random_spans(2, length),
        )


class Functions(Workload):
    def __init__(self, dropout):
        super().__init__()
        self.dropout, self.project = dropout, nn.Linear(16, 48)

    def forward(self, x, y, padding, target):
        x_qkv, y_qkv = (
            self.project(tokens).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4).unbind() for tokens in (x, y)
        )
        windows = vgkern.spans_to_windows(target, y.shape[1])
        logits, pred = x_qkv[0] @ y_qkv[1].mT, x_qkv[2][:, 0, :, :2].sigmoid()
        outputs = [
            vgkern.attention(x_qkv[0], *y_qkv[1:], None, self.dropout, True, key_padding_mask=padding),
            vgkern.attention(*x_qkv, window_size=(2, 1)),
            vgkern.activation_dropout(x_qkv[0], self.dropout),
            vgkern.dropout_add_layer_norm(x_qkv[0], x_qkv[1], x_qkv[2][0, 0, 0], None, self.dropout),
            *vgkern.co_attention(x_qkv, y_qkv, y_padding_mask=padding, dropout_p=self.dropout),
            *vgkern.proposal_attention(x_qkv[0], *y_qkv[1:], windows, dropout_p=self.dropout),
            vgkern.proposal_attention_loss(logits.softmax(-1), windows),
            vgkern.positionwise_attention_loss(logits, windows, from_logits=True),
            *(op(pred, target) for op in (vgkern.iou_1d, vgkern.giou_1d, vgkern.pairwise_giou_1d, vgkern.giou_loss_1d)),
            vgkern.span_loss(pred, target, valid=target[..., 0] < 0.5),
            vgkern.diou_1d(pred, target, fmt="offsets"),
            *vgkern.set_loss(pred[None], x[None, ..., :2], target, target[..., 0] < 0.5),
        ]
        return sum(output.float().square().mean() for output in outputs)


class Modules(Workload):
    def __init__(self, dropout):
        super().__init__()
        self.layer = vgkern.swap(nn.TransformerEncoderLayer(16, 2, 32, dropout, batch_first=True), verbose=False)
        self.multihead = vgkern.nn.MultiheadAttention(16, 2, dropout, batch_first=True)
        self.co = vgkern.nn.CoAttention(16, 2, dropout)
        self.proposals = nn.ModuleList(vgkern.nn.ProposalAttention(16, 2, dropout, fold=fold) for fold in (False, True))
        self.losses = nn.ModuleList([vgkern.nn.GIoULoss(), vgkern.nn.SpanLoss(), vgkern.nn.ProposalAttentionLoss()])

    def forward(self, x, y, padding, target):
        windows = vgkern.spans_to_windows(target, y.shape[1])
        x, y = self.co(x, self.layer(y, src_key_padding_mask=padding), None, padding)
        x, weights = self.multihead(x, y, y)
        total_loss = self.losses[2](weights + 0.01, windows)
        for proposal in self.proposals:
            attention_output, loss = proposal(x, y, y, windows)
            x, total_loss = x + attention_output, total_loss + loss.mean()
        pred = x[..., :2].sigmoid()
        return total_loss + self.losses[0](pred, target) + self.losses[1](pred, target)


class ViGT(Workload):
    def __init__(self, dropout):
        super().__init__()
        self.model = vgkern.models.ViGT(16, 16, **SMALL_MODEL_OPTIONS, layers=1, convolutions=1, dropout=dropout)

    def forward(self, clips, words, padding, target):
        return self.model.loss(self.model(clips, words, padding), target[:, 0])


class PRVG(Workload):
    def __init__(self, dropout):
        super().__init__()
        self.model = vgkern.models.PRVG(16, 16, **SMALL_MODEL_OPTIONS, lstm_layers=1, dropout=dropout)

    def make_inputs(self, length):
        padding = make_padding_mask(5)[:, None] | make_padding_mask(length)[..., None]
        return torch.randn(2, 2 * length + 1, 16), torch.randn(2, length, 5, 16), padding, make_random_spans(2, length)

    def forward(self, clips, words, padding, target):
        return self.model.loss(self.model(clips, words, padding, target), target)


class IndexOps(nn.Module):
    """The non-differentiable ops that return indices. Their output lengths can depend on the input values."""

    def __init__(self):
        super().__init__()
        self.matcher = vgkern.nn.HungarianMatcher()

    def make_inputs(self, length):
        return make_random_spans(2, length), torch.rand(2, length, 2), make_random_spans(2, 3)

    def forward(self, pred_spans, logits, targets):
        labels = [{"spans": targets[0]}, {"spans": targets[1, :2]}]
        first_sample_indices, second_sample_indices = self.matcher(
            {"pred_spans": pred_spans, "pred_logits": logits}, {"span_labels": labels}
        )
        scores, groups = logits[0].unbind(-1)
        score_mask = scores > 0.1
        return (
            *first_sample_indices,
            *second_sample_indices,
            vgkern.assign(pred_spans @ targets.mT, targets[..., 0] < 0.5),
            vgkern.nms_1d(pred_spans[0][score_mask], scores[score_mask], 0.3),
            *vgkern.soft_nms_1d(pred_spans[0], scores, min_score=0.2, max_spans=50, groups=groups < 0.5),
        )


WORKLOADS = [Functions, Modules, ViGT, PRVG]
