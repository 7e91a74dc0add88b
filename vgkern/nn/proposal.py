"""Cross-attention from sentences to clips, with its attention loss."""

from typing import Any

import torch
from torch import Tensor

from vgkern.nn.folding import compute_folded_attention, should_fold
from vgkern.nn.parameters import run_attention
from vgkern.ops.attention.params import Inputs, Options
from vgkern.ops.attention_loss.api import (
    compute_loss_from_log_prob,
    positionwise_attention_loss,
    proposal_attention_loss,
)
from vgkern.ops.checks import check_choice

LOSS_FUNCTIONS = {"proposal": proposal_attention_loss, "positionwise": positionwise_attention_loss}


class ProposalAttention(torch.nn.MultiheadAttention):
    """PRVG's decoder attention (eq. 4) and its loss (eq. 7 or 8), with the state dict of torch.nn.MultiheadAttention.

    With few queries on a CPU, the key and value projections are folded into the query and the output, so the clips are
    never projected. The result is the same, including dropout.

    Args:
        loss: "proposal", or "positionwise", which requires materialized scores and therefore always folds.
        fold: True or False selects a path; None selects the one with the lower estimated cost.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = True,
        loss: str = "proposal",
        fold: bool | None = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(embed_dim, num_heads, dropout, bias, False, False, kdim, vdim, batch_first, device, dtype)
        check_choice("loss", loss, list(LOSS_FUNCTIONS))
        if loss == "positionwise" and fold is False:
            raise ValueError("fold must be True or None when loss='positionwise', got False")
        self.loss, self.fold = loss, True if loss == "positionwise" else fold

    def forward(  # type: ignore[override]
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        windows: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the output and, if `windows` (batch, seqlen_q, 2) is provided, the (batch, seqlen_q) loss."""
        if should_fold(self, query, key) if self.fold is None else self.fold:
            output, logits = compute_folded_attention(
                self, Inputs(query, key, value, padding=key_padding_mask, windows=windows)
            )
            return output, None if windows is None else LOSS_FUNCTIONS[self.loss](
                logits, windows, from_logits=True, reduction="none"
            )
        options = Options(
            dropout_p=self.dropout if self.training else 0.0, heads=self.num_heads, batch_first=self.batch_first
        )
        results = run_attention(self, options, query, key, value, key_padding_mask=key_padding_mask, windows=windows)
        num_clips = key.shape[1 if self.batch_first else 0]
        return results.output, None if windows is None else compute_loss_from_log_prob(
            results.window_log_prob, windows, num_clips
        )
