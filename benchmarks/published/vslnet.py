"""VSLNet at its size for Charades-STA, and the edit that docs/swapping.md gives for it."""

import importlib
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

import vgkern
from benchmarks.published.workload import Workload, make_valid_mask, override_forward, stub_module

BATCH_SIZE, NUM_CLIPS, NUM_WORDS, NUM_CHARACTERS = 16, 128, 20, 10
HIGHLIGHT_WEIGHT = 5.0

# The defaults of main_t7.py. The script takes word_size and char_size from the dataset.
SETTINGS = SimpleNamespace(
    word_size=1300,
    char_size=40,
    word_dim=300,
    char_dim=50,
    video_feature_dim=1024,
    max_pos_len=NUM_CLIPS,
    dim=128,
    num_heads=8,
    drop_rate=0.2,
    predictor="rnn",
)


def run_self_attention(self: Any, x: Tensor, mask: Tensor | None = None) -> Tensor:
    """Compute `MultiHeadAttentionBlock.forward` for x [batch, length, dim] and mask [batch, length]."""
    normalized_x = self.dropout(self.layer_norm1(x))
    query, key, value = (self.transpose_for_scores(layer(normalized_x)) for layer in (self.query, self.key, self.value))
    padding = None if mask is None else mask == 0
    dropout_p = self.dropout.p if self.training else 0.0
    attention_output = vgkern.attention(query, key, value, dropout_p=dropout_p, key_padding_mask=padding)
    x = x + self.dropout(attention_output.transpose(1, 2).flatten(2))
    return x + self.dropout(self.out_layer(self.dropout(self.layer_norm2(x))))


def build_workload(device: torch.device) -> Workload:
    with stub_module("transformers"):  # imported for its AdamW, which current releases do not have
        model_class = importlib.import_module("model.VSLNet_t7").VSLNet
    word_vectors = torch.randn(SETTINGS.word_size - 2, SETTINGS.word_dim)  # excludes padding and the unknown word
    model = model_class(SETTINGS, word_vectors.numpy())
    valid_words = make_valid_mask(BATCH_SIZE, min_length=5, max_length=NUM_WORDS).to(device)
    valid_clips = make_valid_mask(BATCH_SIZE, min_length=64, max_length=NUM_CLIPS).to(device)
    words = torch.randint(2, SETTINGS.word_size, valid_words.shape).to(device) * valid_words.long()
    characters = torch.randint(1, SETTINGS.char_size, (BATCH_SIZE, NUM_WORDS, NUM_CHARACTERS)).to(device)
    clips = torch.randn(BATCH_SIZE, NUM_CLIPS, SETTINGS.video_feature_dim).to(device)
    highlights = torch.randint(2, valid_clips.shape).to(device)
    starts, ends = torch.randint(30, (BATCH_SIZE,)).to(device), torch.randint(30, 60, (BATCH_SIZE,)).to(device)

    def compute_loss(modules: Any) -> Tensor:
        scores, start_logits, end_logits = modules.model(words, characters, clips, valid_clips, valid_words)
        highlight_loss = modules.model.compute_highlight_loss(scores, highlights, valid_clips)
        return modules.model.compute_loss(start_logits, end_logits, starts, ends) + HIGHLIGHT_WEIGHT * highlight_loss

    def apply_patch(model: nn.Module) -> None:
        override_forward(model, importlib.import_module("model.layers_t7").MultiHeadAttentionBlock, run_self_attention)

    return Workload(nn.ModuleDict({"model": model}), f"{BATCH_SIZE} x {NUM_CLIPS} clips", compute_loss, apply_patch)
