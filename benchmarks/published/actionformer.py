"""ActionFormer at its size for THUMOS14, with I3D features, and the edits that docs/swapping.md gives for it."""

import importlib
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import vgkern
from benchmarks.published.workload import Workload, override_forward, stub_module

# The values in which configs/thumos_i3d.yaml differs from the repository's defaults.
MODEL_SETTINGS = {
    "input_dim": 2048,
    "num_classes": 20,
    "max_seq_len": 2304,
    "fpn_type": "identity",
    "max_buffer_len_factor": 6.0,
    "n_mha_win_size": 19,
}
TRAINING_SETTINGS = {
    "init_loss_norm": 100,
    "cls_prior_prob": 0.01,
    "center_sample": "radius",
    "center_sample_radius": 1.5,
}
NUM_SEGMENTS = 15  # in each video


def run_local_attention(self: Any, x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Compute `LocalMaskedMHCA.forward` for x [batch, channels, clips] and mask [batch, 1, clips]."""

    def project_tokens(convolution: nn.Module, norm: nn.Module, projection: nn.Module) -> tuple[Tensor, Tensor]:
        tokens, valid_mask = convolution(x, mask)
        return projection(norm(tokens)).unflatten(1, (self.n_head, -1)).mT, valid_mask

    query, valid_queries = project_tokens(self.query_conv, self.query_norm, self.query)
    key, valid_keys = project_tokens(self.key_conv, self.key_norm, self.key)
    value, _ = project_tokens(self.value_conv, self.value_norm, self.value)
    output = vgkern.attention(
        query,
        key,
        value,
        dropout_p=self.attn_drop.p if self.training else 0.0,
        key_padding_mask=~valid_keys[:, 0],
        window_size=(self.window_overlap, self.window_overlap),
    )
    return self.proj_drop(self.proj(output.mT.flatten(1, 2))) * valid_queries, valid_queries


def compute_diou_loss(input_offsets: Tensor, target_offsets: Tensor, reduction: Any = "none") -> Tensor:
    """Compute the repository's `ctr_diou_loss_1d`."""
    return vgkern.span_loss(
        input_offsets, target_offsets, fmt="offsets", l1_weight=0.0, overlap="diou", reduction=reduction
    )


def make_video(num_clips: int, device: torch.device) -> dict[str, Tensor]:
    """Return one sample, on `device` as the training script's DataParallel passes it."""
    starts = torch.rand(NUM_SEGMENTS) * (num_clips - 80)
    return {
        "segments": torch.stack([starts, starts + 4 + 70 * torch.rand(NUM_SEGMENTS)], 1).to(device),
        "feats": torch.randn(2048, num_clips).to(device),
        "labels": torch.randint(20, (NUM_SEGMENTS,)).to(device),
    }


def build_workload(device: torch.device) -> Workload:
    # The losses are decorated with torch.jit.script, which torch 2.16 does not have.
    script = getattr(torch.jit, "script", lambda function: function)
    # libs.utils needs a compiled extension, and only evaluation calls it. yaml only reads configuration files.
    with stub_module("libs.utils"), stub_module("yaml"), mock.patch.object(torch.jit, "script", script, create=True):
        defaults = importlib.import_module("libs.core").load_default_config()
        modeling = importlib.import_module("libs.modeling")
    model = modeling.make_meta_arch(
        defaults["model_name"],
        **(defaults["model"] | MODEL_SETTINGS),
        train_cfg=defaults["train_cfg"] | TRAINING_SETTINGS,
        test_cfg=defaults["test_cfg"],
    )
    videos = [make_video(num_clips, device) for num_clips in (2304, 1500)]

    def compute_loss(modules: Any) -> Tensor:
        regression_loss = getattr(modules.model, "regression_loss", modeling.losses.ctr_diou_loss_1d)
        with mock.patch.object(modeling.meta_archs, "ctr_diou_loss_1d", regression_loss):
            return modules.model(videos)["final_loss"]

    def apply_patch(model: Any) -> None:
        model.regression_loss = compute_diou_loss
        override_forward(model, modeling.blocks.LocalMaskedMHCA, run_local_attention)

    return Workload(nn.ModuleDict({"model": model}), "2 x 2,304 clips", compute_loss, apply_patch)
