"""Loss modules, whose arguments are those of the corresponding functions."""

from torch import Tensor, nn

from vgkern.ops.attention_loss.api import proposal_attention_loss
from vgkern.ops.spans.api import giou_loss_1d, span_loss


class GIoULoss(nn.Module):
    """vgkern.giou_loss_1d as a module."""

    def __init__(self, *, fmt: str = "start_end", reduction: str = "mean") -> None:
        super().__init__()
        self.fmt = fmt
        self.reduction = reduction

    def forward(self, pred: Tensor, target: Tensor, valid: Tensor | None = None) -> Tensor:
        return giou_loss_1d(pred, target, fmt=self.fmt, valid=valid, reduction=self.reduction)


class SpanLoss(nn.Module):
    """vgkern.span_loss as a module."""

    def __init__(
        self,
        *,
        fmt: str = "start_end",
        l1_weight: float = 1.0,
        beta: float = 0.0,
        overlap_weight: float = 1.0,
        overlap: str = "giou",
        reduction: str = "mean",
    ) -> None:
        super().__init__()
        self.fmt = fmt
        self.l1_weight = l1_weight
        self.beta = beta
        self.overlap_weight = overlap_weight
        self.overlap = overlap
        self.reduction = reduction

    def forward(self, pred: Tensor, target: Tensor, valid: Tensor | None = None) -> Tensor:
        return span_loss(
            pred,
            target,
            fmt=self.fmt,
            l1_weight=self.l1_weight,
            beta=self.beta,
            overlap_weight=self.overlap_weight,
            overlap=self.overlap,
            valid=valid,
            reduction=self.reduction,
        )


class ProposalAttentionLoss(nn.Module):
    """vgkern.proposal_attention_loss as a module."""

    def __init__(self, *, from_logits: bool = False, reduction: str = "mean") -> None:
        super().__init__()
        self.from_logits = from_logits
        self.reduction = reduction

    def forward(self, weights: Tensor, windows: Tensor) -> Tensor:
        return proposal_attention_loss(weights, windows, from_logits=self.from_logits, reduction=self.reduction)
