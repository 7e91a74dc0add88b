"""Moment-DETR, QD-DETR and CG-DETR at their sizes for QVHighlights, with SlowFast and CLIP features."""

import importlib
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from benchmarks.published.workload import Workload, make_valid_mask

BATCH_SIZE, NUM_CLIPS, NUM_WORDS = 32, 75, 32
MIN_VALID_CLIPS = 60

# The values that `build_model` reads: the defaults of each repository's config.py, and the options of its train.sh.
SETTINGS = {
    "dset_name": "hl",
    "v_feat_dim": 2818,
    "t_feat_dim": 512,
    "a_feat_dir": None,
    "max_v_l": NUM_CLIPS,
    "max_q_l": NUM_WORDS,
    "hidden_dim": 256,
    "dim_feedforward": 1024,
    "nheads": 8,
    "enc_layers": 2,
    "dec_layers": 2,
    "num_queries": 10,
    "n_input_proj": 2,
    "pre_norm": False,
    "position_embedding": "sine",
    "use_txt_pos": False,
    "input_dropout": 0.5,
    "dropout": 0.1,
    "aux_loss": True,
    "span_loss_type": "l1",
    "set_cost_span": 10,
    "set_cost_giou": 1,
    "set_cost_class": 4,
    "span_loss_coef": 10,
    "giou_loss_coef": 1,
    "label_loss_coef": 4,
    "eos_coef": 0.1,
    "lw_saliency": 1.0,
    "saliency_margin": 0.2,
    "contrastive_align_loss": False,
    "contrastive_hdim": 64,
    "temperature": 0.07,
}
CG_DETR_SETTINGS = SETTINGS | {
    "max_q_l": -1,
    "enc_layers": 3,
    "dec_layers": 3,
    "t2v_layers": 2,
    "sent_layers": 1,
    "moment_layers": 1,
    "dummy_layers": 2,
    "num_dummies": 45,
    "total_prompts": 10,
    "num_prompts": 1,
    "lw_wattn": 1.0,
    "lw_ms_align": 1.0,
    "lw_distill": 1.0,
}


def make_batch(device: torch.device) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the model's inputs and the criterion's targets, on `device` as `prepare_batch_inputs` returns them."""
    valid_words = make_valid_mask(BATCH_SIZE, min_length=6, max_length=NUM_WORDS)
    valid_clips = torch.ones(BATCH_SIZE, NUM_CLIPS)
    valid_clips[1::8, MIN_VALID_CLIPS:] = 0
    inputs = {
        "src_txt": torch.randn(BATCH_SIZE, NUM_WORDS, 512).to(device),
        "src_txt_mask": valid_words.to(device),
        "src_vid": torch.randn(BATCH_SIZE, NUM_CLIPS, 2818).to(device),
        "src_vid_mask": valid_clips.to(device),
    }
    saliency = torch.randint(12, valid_clips.shape) * (torch.rand(valid_clips.shape) < 0.3) * valid_clips
    scale, offset = torch.tensor([0.6, 0.3]), torch.tensor([0.2, 0.02])  # of (center, width)
    spans = [torch.rand(1 + batch_idx % 3, 2) * scale + offset for batch_idx in range(BATCH_SIZE)]
    targets = {
        "span_labels": [{"spans": sample_spans.to(device)} for sample_spans in spans],
        "saliency_pos_labels": torch.randint(MIN_VALID_CLIPS, (BATCH_SIZE, 2)).to(device),
        "saliency_neg_labels": torch.randint(MIN_VALID_CLIPS, (BATCH_SIZE, 2)).to(device),
        "saliency_all_labels": saliency.to(device),
        "relevant_clips": saliency.to(device),
    }
    return inputs, targets


def build_workload(package: str, device: torch.device) -> Workload:
    """Build the model and the criterion of `package`: "moment_detr", "qd_detr" or "cg_detr"."""
    settings = SimpleNamespace(**(CG_DETR_SETTINGS if package == "cg_detr" else SETTINGS), device=device)
    model, criterion = importlib.import_module(f"{package}.model").build_model(settings)
    inputs, targets = make_batch(device)
    if package == "cg_detr":
        query_ids = list(range(BATCH_SIZE))
        inputs |= {"vid": [f"v{query_id}_0_150" for query_id in query_ids], "qid": query_ids, "targets": targets}

    def compute_loss(modules: Any) -> Any:
        losses, weights = modules.criterion(modules.model(**inputs), targets), criterion.weight_dict
        return sum(losses[name] * weights[name] for name in losses if name in weights)

    modules = nn.ModuleDict({"model": model, "criterion": criterion})
    return Workload(modules, f"{BATCH_SIZE} x {NUM_CLIPS} clips", compute_loss)
