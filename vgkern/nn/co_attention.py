"""Co-attention with input and output projections."""

from typing import Any

from torch import Tensor, nn

from vgkern.ops.attention.api import ATTENTION
from vgkern.ops.attention.params import Inputs, Options


class CoAttention(nn.Module):
    """Bidirectional attention between two batch-first sequences, each with one packed QKV projection."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        if num_heads < 1 or embed_dim < 1 or embed_dim % num_heads:
            raise ValueError(f"embed_dim must be a positive multiple of num_heads, got {embed_dim} and {num_heads}")
        self.embed_dim, self.num_heads, self.dropout = embed_dim, num_heads, dropout
        self.x_in_proj, self.y_in_proj = (nn.Linear(embed_dim, 3 * embed_dim, bias, device, dtype) for _ in "xy")
        self.x_out_proj, self.y_out_proj = (nn.Linear(embed_dim, embed_dim, bias, device, dtype) for _ in "xy")
        # The initialization of torch.nn.MultiheadAttention.
        nn.init.xavier_uniform_(self.x_in_proj.weight)
        nn.init.xavier_uniform_(self.y_in_proj.weight)
        for projection in self.children() if bias else ():
            nn.init.zeros_(projection.get_parameter("bias"))

    def forward(
        self, x: Tensor, y: Tensor, x_padding_mask: Tensor | None = None, y_padding_mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return (x attending to y, y attending to x). In the (batch, length) masks, True marks padding."""
        for name, tokens in ("x", x), ("y", y):
            if tokens.dim() != 3 or tokens.shape[2] != self.embed_dim:
                raise ValueError(f"{name} must be (batch, length, {self.embed_dim}), got {tuple(tokens.shape)}")
        if x.shape[0] != y.shape[0]:
            raise ValueError(f"x and y must have equal batch sizes, got {x.shape[0]} and {y.shape[0]}")
        options = Options(dropout_p=self.dropout if self.training else 0.0, co_attention=True, heads=self.num_heads)
        inputs = Inputs(
            self.x_in_proj(x), y_query=self.y_in_proj(y), padding=y_padding_mask, query_padding=x_padding_mask
        )
        results = ATTENTION(options, inputs)
        return self.x_out_proj(results.output), self.y_out_proj(results.y_output)
