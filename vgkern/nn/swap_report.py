"""The report that vgkern.swap prints."""

import numbers
import re
from collections import Counter
from typing import NamedTuple

from torch import nn

from vgkern.nn.adapters.matcher import COST_NAMES

ALREADY_SWAPPED_REASON = "already a vgkern module"

_NUM_HEADS_NAMES = "num_heads", "n_heads", "n_head", "nhead", "nheads", "heads", "num_attention_heads"


class SwapStatus(NamedTuple):
    """The result of `swap` for one module."""

    display_name: str
    skip_reason: str | None = None  # None if the module was swapped


def is_vgkern_module(module: nn.Module) -> bool:
    """Return whether the class of `module` derives from a class in vgkern.nn."""
    return any(cls.__module__.startswith("vgkern.nn.") for cls in type(module).__mro__)


def format_report(model: nn.Module, statuses: dict[str, SwapStatus], layer_counts: Counter[str]) -> str:
    """Return the report for `model`.

    Args:
        model: the swapped model.
        statuses: the status of each module that matched a replacement rule, by qualified name.
        layer_counts: the number of other swapped modules, by class name.
    """
    all_statuses = statuses | _find_unmatched_attention(model, statuses) | _find_unmatched_matchers(model, statuses)
    names_by_status: dict[SwapStatus, list[str]] = {}
    for name, status in all_statuses.items():
        names_by_status.setdefault(status, []).append(name or "the root module")
    lines = []
    for (display_name, reason), names in sorted(names_by_status.items(), key=lambda item: bool(item[0].skip_reason)):
        summary = f"{len(names)} {display_name}{'s' * (len(names) != 1)}: {_format_names(names)}"
        lines.append(f"swapped {summary}" if reason is None else f"skipped {summary}\n  reason: {reason}")
    lines = lines or ["found no attention module and no matcher"]
    if layer_counts:
        lines.append(f"also swapped {', '.join(f'{count} nn.{name}' for name, count in layer_counts.items())}")
    return "\n".join(f"vgkern.swap: {line}" for line in lines)


def _find_unmatched_attention(model: nn.Module, statuses: dict[str, SwapStatus]) -> dict[str, SwapStatus]:
    """Return a status for each attention candidate that matched no rule and contains no other candidate."""
    candidates = {name: module for name, module in model.named_modules() if _is_attention_candidate(module)}
    unmatched_statuses = {}
    for name, module in candidates.items():
        prefix = f"{name}." if name else ""
        is_container = any(
            other_name != name and other_name.startswith(prefix) for other_name in (*statuses, *candidates)
        )
        if name not in statuses and not is_container:
            unmatched_statuses[name] = SwapStatus("attention module", _get_unmatched_reason(module))
    return unmatched_statuses


def _get_unmatched_reason(module: nn.Module) -> str:
    """Return the skip reason for an attention candidate that matched no rule."""
    if is_vgkern_module(module):
        return ALREADY_SWAPPED_REASON
    return f"no replacement rule matches class {type(module).__name__}; call vgkern.attention in its forward"


def _find_unmatched_matchers(model: nn.Module, statuses: dict[str, SwapStatus]) -> dict[str, SwapStatus]:
    """Return a status for each module that matched no rule and has "matcher" in its class name."""
    return {
        name: SwapStatus("matcher", _describe_invalid_costs(module))
        for name, module in model.named_modules()
        if name not in statuses and "matcher" in type(module).__name__.lower()
    }


def _describe_invalid_costs(module: nn.Module) -> str:
    """Return the skip reason for a matcher, naming each cost attribute that is missing or not a number."""
    invalid_costs = [
        f"{name} of type {type(getattr(module, name)).__name__}" if hasattr(module, name) else f"no {name}"
        for name in COST_NAMES
        if not isinstance(getattr(module, name, None), numbers.Real)
    ]
    return (
        f"{type(module).__name__} must have numeric cost_class, cost_span and cost_giou, got {', '.join(invalid_costs)}"
    )


def _is_attention_candidate(module: nn.Module) -> bool:
    """Return whether `module` has a head count, or a class name that indicates attention."""
    has_heads = any(isinstance(getattr(module, name, None), int) for name in _NUM_HEADS_NAMES)
    return has_heads or re.search("(attention|attn)(?!loss)", type(module).__name__, re.IGNORECASE) is not None


def _format_names(names: list[str]) -> str:
    """Join `names`, collapsing those that differ only in an index into one pattern with a count."""
    patterns = [re.sub(r"\b\d+\b", "*", name) for name in names]
    counts = Counter(patterns)
    labels = [
        name if counts[pattern] == 1 else f"{pattern} ({counts[pattern]})"
        for name, pattern in zip(names, patterns, strict=True)
    ]
    return ", ".join(dict.fromkeys(labels))
