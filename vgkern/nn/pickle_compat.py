"""The module paths and names that whole-model pickles from vgkern 0.1.0 reference."""

import sys
from types import ModuleType
from typing import Any

from vgkern.nn import fused_dropout, multihead
from vgkern.nn.adapters import attention, context_query, matcher, swapped

_LEGACY_MODULES: dict[str, dict[str, Any]] = {
    "vgkern.nn.glue": {"Dropout": fused_dropout.Dropout},
    "vgkern.nn.multihead": {"_do_nothing": multihead.noop_hook},
    "vgkern.nn.foreign": {},
    "vgkern.nn.foreign.attention": {"SwappedCopy": attention.SwappedCopy, "SwappedSubclass": attention.SwappedSubclass},
    "vgkern.nn.foreign.context_query": {"SwappedContextQuery": context_query.SwappedContextQuery},
    "vgkern.nn.foreign.matcher": {"SwappedMatcher": matcher.SwappedMatcher},
    "vgkern.nn.foreign.swapped": {"Findings": swapped.EquivalenceResult, "new_swapped": swapped.create_instance},
}


def register_legacy_names() -> None:
    """Add the names in _LEGACY_MODULES to sys.modules, where pickle resolves them."""
    for module_name, members in _LEGACY_MODULES.items():
        vars(sys.modules.setdefault(module_name, ModuleType(module_name))).update(members)
