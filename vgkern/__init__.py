"""Fused attention and span-loss kernels for video grounding."""

import importlib
from typing import Any

__version__ = "0.2.0"

# Each name loads on first use, so that `vgkern --help` does not wait for torch. __init__.pyi has them for editors.
_MODULES = ("data", "models", "nn")
_NAMES_BY_MODULE = {
    "compiler.explain": ("explain",),
    "transformers_attention": ("register_transformers",),
    "sdpa": ("scaled_dot_product_attention",),
    "ops.add_norm.api": ("dropout_add_layer_norm",),
    "ops.dropout.api": ("activation_dropout",),
    "ops.assignment.api": ("assign",),
    "ops.attention.api": ("attention", "co_attention", "proposal_attention"),
    "ops.attention_loss.api": ("positionwise_attention_loss", "proposal_attention_loss"),
    "ops.attention_loss.windows": ("spans_to_windows",),
    "training.checkpoints": ("load_checkpoint",),
    "training.inference": ("predict",),
    "nn.swap": ("swap", "unswap"),
    "ops.backends": ("FallbackWarning", "backend"),
    "ops.nms.api": ("nms_1d", "soft_nms_1d"),
    "ops.set_loss.api": ("set_loss",),
    "ops.spans.api": ("diou_1d", "giou_1d", "giou_loss_1d", "iou_1d", "pairwise_giou_1d", "span_loss"),
}
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

__all__ = [*_MODULES, *_MODULE_BY_NAME]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"vgkern.{name}")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'vgkern' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"vgkern.{_MODULE_BY_NAME[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
