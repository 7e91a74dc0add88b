"""ViGT and PRVG in torch.nn, written from the papers' equations: the benchmarks' baseline and the tests' reference.

They are batched, and use SDPA wherever no weights are needed and a packed LSTM. They take only their options from
vgkern. `convert_model` builds one with the weights of a vgkern model.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.formulas import compute_giou


def make_position_encoding(tokens: Tensor) -> Tensor:
    _, length, embed_dim = tokens.shape
    columns = torch.arange(embed_dim, device=tokens.device)
    dtype = torch.promote_types(tokens.dtype, torch.float32)
    angles = torch.arange(length, device=tokens.device)[:, None] / 10000 ** (columns // 2 * 2 / embed_dim).to(dtype)
    return torch.where(columns % 2 == 0, angles.sin(), angles.cos()).to(tokens.dtype)


def compute_overlap_mask(target: Tensor, num_clips: int) -> Tensor:
    """Return a mask [..., num_clips] that is True at each clip that the normalized span `target` overlaps."""
    clip_edges = torch.arange(num_clips + 1, device=target.device) / num_clips
    return (clip_edges[1:] > target[..., :1]) & (clip_edges[:-1] < target[..., 1:])


def make_span_head(embed_dim: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(embed_dim, embed_dim), nn.ReLU(), nn.Linear(embed_dim, embed_dim), nn.ReLU(), nn.Linear(embed_dim, 2)
    )


def make_encoder_layer(options: Any, norm_first: bool) -> nn.TransformerEncoderLayer:
    """Return ViGT's pre-norm layer, with dropout on the attention weights only, or PRVG's post-norm layer."""
    dropout = 0.0 if norm_first else options.dropout
    layer = nn.TransformerEncoderLayer(
        options.width, options.heads, options.hidden, dropout, batch_first=True, norm_first=norm_first
    )
    layer.self_attn.dropout = options.dropout
    return layer


class CrossAttentionLayer(nn.Module):
    def __init__(self, options: Any, dropout: float) -> None:
        super().__init__()
        self.self_attn = nn.MultiheadAttention(options.width, options.heads, options.dropout, batch_first=True)
        self.linear1, self.linear2 = nn.Linear(options.width, options.hidden), nn.Linear(options.hidden, options.width)
        self.norm1, self.norm2 = nn.LayerNorm(options.width), nn.LayerNorm(options.width)
        self.dropout = nn.Dropout(dropout)

    def forward(
        self, x: Tensor, context: Tensor, padding: Tensor | None, need_weights: bool = False
    ) -> tuple[Tensor, Tensor]:
        attention_output, weights = self.self_attn(x, context, context, padding, need_weights)
        x = self.norm1(x + self.dropout(attention_output))
        return self.norm2(x + self.dropout(self.linear2(self.dropout(self.linear1(x).relu())))), weights


class TorchViGT(nn.Module):
    def __init__(self, clip_dim: int, word_dim: int, options: Any) -> None:
        super().__init__()
        self.options, embed_dim = options, options.width
        self.clip_projection, self.word_projection = nn.Linear(clip_dim, embed_dim), nn.Linear(word_dim, embed_dim)
        self.norm = nn.LayerNorm(embed_dim)
        kernel_size, convolution_count = options.kernel_size, options.convolutions
        self.depthwise = nn.ModuleList(
            nn.Conv2d(embed_dim, embed_dim, (1, kernel_size), padding="same", groups=embed_dim, bias=False)
            for _ in range(convolution_count)
        )
        self.pointwise = nn.ModuleList(nn.Linear(embed_dim, embed_dim) for _ in range(convolution_count))
        self.encoder = make_encoder_layer(options, True)
        self.clip_cross, self.word_cross = CrossAttentionLayer(options, 0.0), CrossAttentionLayer(options, 0.0)
        self.reg_token = nn.Parameter(torch.randn(1, 1, embed_dim))
        self.layers = nn.ModuleList(make_encoder_layer(options, True) for _ in range(options.layers))
        self.span_head, self.foreground_head = make_span_head(embed_dim), nn.Linear(embed_dim, 1)

    def encode_tokens(self, x: Tensor, padding: Tensor | None) -> Tensor:
        x = x + make_position_encoding(x)
        conv_features = self.norm(x)
        for depthwise, pointwise in zip(self.depthwise, self.pointwise, strict=True):
            conv_features = conv_features if padding is None else conv_features.masked_fill(padding[..., None], 0)
            conv_features = pointwise(depthwise(conv_features.mT.unsqueeze(2)).squeeze(2).mT).relu()
        return self.encoder(x + conv_features, src_key_padding_mask=padding)

    def forward(self, clips: Tensor, words: Tensor, padding: Tensor, target: Tensor | None = None) -> Tensor:
        """Return the predicted spans if `target` is None, and otherwise the loss."""
        num_clips = clips.shape[1]
        clips = self.encode_tokens(self.clip_projection(clips), None)
        words = self.encode_tokens(self.word_projection(words), padding)
        clips, words = self.clip_cross(clips, words, padding)[0], self.word_cross(words, clips, None)[0]
        z = torch.cat([self.reg_token.expand(len(clips), -1, -1), clips, words], 1)
        z, padding = z + make_position_encoding(z), F.pad(padding, (1 + num_clips, 0))
        for layer in self.layers:
            z = layer(z, src_key_padding_mask=padding)
        z = z.to(self.reg_token.dtype)
        center, width = self.span_head(z[:, 0]).to(z.dtype).sigmoid().unbind(-1)
        spans = torch.stack([center - width / 2, center + width / 2], -1)
        if target is None:
            return spans
        foreground_logits = self.foreground_head(z[:, 1 : 1 + num_clips])[..., 0].to(z.dtype)
        return (
            self.options.l1_weight * F.smooth_l1_loss(spans, target, reduction="sum") / len(spans)
            + self.options.overlap_weight * (1 - compute_giou(spans, target)).mean()
            + self.options.foreground_weight
            * F.binary_cross_entropy_with_logits(foreground_logits, compute_overlap_mask(target, num_clips).to(z.dtype))
        )

    def convert_state_dict(self, source: dict[str, Tensor]) -> dict[str, Tensor]:
        state = _select_state(source, "clip_projection", "word_projection", "reg_token", "span_head", "foreground_head")
        state |= _rename_state(
            source, {"encoders.0.norm": "norm", **_map_pre_norm_names("encoders.0.layer", "encoder")}
        )
        for index in range(self.options.convolutions):
            state[f"depthwise.{index}.weight"] = source[f"encoders.0.convolutions.{index}.depthwise.weight"][:, :, None]
            state |= _rename_state(source, {f"encoders.0.convolutions.{index}.pointwise": f"pointwise.{index}"})
        for index in range(self.options.layers):
            state |= _rename_state(source, _map_pre_norm_names(f"layers.{index}", f"layers.{index}"))
        directions = split_co_attention_state(_rename_state(source, {"co_attention.attention": ""}))
        for side, weights in zip(("clip", "word"), directions, strict=True):
            state |= _rename_state(source, _map_block_names(f"co_attention.{side}_tail", f"{side}_cross"))
            state |= {f"{side}_cross.self_attn.{name}": tensor for name, tensor in weights.items()}
        return state


class TorchPRVG(nn.Module):
    def __init__(self, clip_dim: int, word_dim: int, options: Any) -> None:
        super().__init__()
        self.options, embed_dim = options, options.width
        self.clip_projection = nn.Linear(clip_dim, embed_dim)
        self.lstm = nn.LSTM(word_dim, embed_dim, options.lstm_layers, batch_first=True)
        self.video_encoder = make_encoder_layer(options, False)
        self.paragraph_encoder = make_encoder_layer(options, False)
        self.decoder = CrossAttentionLayer(options, options.dropout)
        self.video_norm, self.paragraph_norm, self.decoder_norm = (nn.LayerNorm(embed_dim) for _ in range(3))
        self.span_head = make_span_head(embed_dim)

    @torch.compiler.disable
    def encode_sentences(self, words: Tensor, padding: Tensor) -> Tensor:
        lengths = (~padding).sum(-1)
        valid_mask = lengths > 0
        packed_words = nn.utils.rnn.pack_padded_sequence(
            words[valid_mask], lengths[valid_mask].cpu(), batch_first=True, enforce_sorted=False
        )
        with torch.autocast(words.device.type, enabled=False):  # as in vgkern's PRVG: the gradients would underflow
            final_state = self.lstm(packed_words)[1][0][-1]
        return final_state.new_zeros(*valid_mask.shape, final_state.shape[1]).index_put((valid_mask,), final_state)

    def forward(self, clips: Tensor, words: Tensor, padding: Tensor, target: Tensor | None = None) -> Tensor:
        """Return the predicted spans if `target` is None, and otherwise the loss."""
        valid_mask = ~padding[..., 0]
        video, text = self.clip_projection(F.normalize(clips, dim=-1)), self.encode_sentences(words, padding)
        video = self.video_norm(self.video_encoder(video + make_position_encoding(video)))
        text = self.paragraph_norm(
            self.paragraph_encoder(text + make_position_encoding(text), src_key_padding_mask=~valid_mask)
        )
        decoder_output, weights = self.decoder(
            text + make_position_encoding(text), video, None, need_weights=target is not None
        )
        spans = self.span_head(self.decoder_norm(decoder_output)).to(self.decoder_norm.weight.dtype).sigmoid()
        if target is None:
            return spans
        in_window = compute_overlap_mask(target, clips.shape[1])
        losses = self.options.l1_weight * (spans - target).abs().sum(-1) + self.options.overlap_weight * (
            1 - compute_giou(spans, target, may_be_inverted=True)
        )
        losses = losses - self.options.attention_weight * (weights * in_window).sum(-1).clamp(min=1e-10).log()
        return losses.where(valid_mask, 0).sum() / valid_mask.sum()

    def convert_state_dict(self, source: dict[str, Tensor]) -> dict[str, Tensor]:
        names = {"sentence_encoder.lstm": "lstm"}
        for layer in "video_encoder", "paragraph_encoder", "decoder":
            names |= _map_block_names(f"{layer}.tail", layer)
            names |= {
                f"{layer}.attention": f"{layer}.self_attn",
                f"{layer}.norm": f"{layer.removesuffix('_encoder')}_norm",
            }
        return _select_state(source, "clip_projection", "span_head") | _rename_state(source, names)


def convert_model(model: Any, clip_dim: int, word_dim: int) -> TorchViGT | TorchPRVG:
    cls: Any = TorchViGT if type(model).__name__ == "ViGT" else TorchPRVG
    torch_model = cls(clip_dim, word_dim, model.options).to(model.clip_projection.weight)
    torch_model.load_state_dict(torch_model.convert_state_dict(model.state_dict()))
    return torch_model.train(model.training)


def split_co_attention_state(source: dict[str, Tensor]) -> list[dict[str, Tensor]]:
    """Convert a CoAttention state dict to those of two nn.MultiheadAttention: x attending to y, then y to x."""
    states = []
    for query_side, key_side in "xy", "yx":
        states.append(_rename_state(source, {f"{query_side}_out_proj": "out_proj"}))
        for parameter in "weight", "bias":
            query_side_qkv, key_side_qkv = (
                source[f"{side}_in_proj.{parameter}"].chunk(3) for side in (query_side, key_side)
            )
            states[-1][f"in_proj_{parameter}"] = torch.cat([query_side_qkv[0], *key_side_qkv[1:]])
    return states


def _map_block_names(source_prefix: str, target_prefix: str) -> dict[str, str]:
    names = {
        "attention_norm": "norm1",
        "feed_forward_norm": "norm2",
        "feed_forward.expand": "linear1",
        "feed_forward.contract": "linear2",
    }
    return {f"{source_prefix}.{name}": f"{target_prefix}.{torch_name}" for name, torch_name in names.items()}


def _map_pre_norm_names(source_prefix: str, target_prefix: str) -> dict[str, str]:
    return _map_block_names(source_prefix, target_prefix) | {f"{source_prefix}.attention": f"{target_prefix}.self_attn"}


def _select_state(source: dict[str, Tensor], *modules: str) -> dict[str, Tensor]:
    return _rename_state(source, {module: module for module in modules})


def _rename_state(source: dict[str, Tensor], modules: dict[str, str]) -> dict[str, Tensor]:
    return {
        (target_prefix + name.removeprefix(source_prefix)).lstrip("."): tensor
        for source_prefix, target_prefix in modules.items()
        for name, tensor in source.items()
        if f"{name}.".startswith(f"{source_prefix}.")
    }
