"""vgkern.swap and vgkern.unswap."""

import warnings
from collections import Counter
from typing import Any

from torch import nn

from vgkern.nn.adapters.attention import COPY_RULE, SUBCLASS_RULE, SwappedCopy
from vgkern.nn.adapters.context_query import CONTEXT_QUERY_RULE
from vgkern.nn.adapters.equivalence import check_equivalence
from vgkern.nn.adapters.matcher import MATCHER_RULE
from vgkern.nn.adapters.proxy import is_constant
from vgkern.nn.adapters.rule import ReplacementRule, UnsupportedModuleError
from vgkern.nn.adapters.swapped import EquivalenceResult, SwappedModule, get_swapped_class
from vgkern.nn.fused_dropout import Dropout
from vgkern.nn.multihead import MultiheadAttention
from vgkern.nn.prelu import PReLU
from vgkern.nn.replacement import ReplacementModule, restore_original_class
from vgkern.nn.swap_report import ALREADY_SWAPPED_REASON, SwapStatus, format_report, is_vgkern_module
from vgkern.nn.transformer import TransformerDecoderLayer, TransformerEncoderLayer

type EquivalenceCache = dict[Any, EquivalenceResult | UnsupportedModuleError]

_RULES = SUBCLASS_RULE, COPY_RULE, CONTEXT_QUERY_RULE, MATCHER_RULE
# The replacements for torch.nn classes other than attention, which require no equivalence check.
_LAYER_REPLACEMENTS: dict[type, type] = {
    nn.Dropout: Dropout,
    nn.PReLU: PReLU,
    nn.TransformerEncoderLayer: TransformerEncoderLayer,
    nn.TransformerDecoderLayer: TransformerDecoderLayer,
}


def swap[Model: nn.Module](model: Model, *, need_weights: bool = True, verbose: bool = True) -> Model:
    """Convert the attention modules and matchers in `model` to the fused kernels, in place, and return `model`.

    torch's MultiheadAttention, transformer layers, Dropout and PReLU are converted unconditionally. A subclass or a
    copy of torch's attention, VSLNet's context-query attention and Moment-DETR's matcher are converted only if their
    outputs and gradients pass an equivalence check.

    Only the class of each module changes, so its parameters, hooks and training mode are preserved, and an existing
    optimizer remains valid.

    Args:
        model: any module, such as a model, a criterion or a single attention module.
        need_weights: if False, attention returns None for the weights even when its caller requests them.
        verbose: if True, print the swapped modules, and the skipped modules with the reason.
    """
    _check_model(model)
    statuses: dict[str, SwapStatus] = {}
    cache: EquivalenceCache = {}
    for name, module in model.named_modules():
        rule = next((rule for rule in _RULES if rule.matches_structure(module)), None)
        if rule is None:
            continue
        try:
            _swap_module(module, rule, cache)
            statuses[name] = SwapStatus(rule.display_name)
        except UnsupportedModuleError as error:
            statuses[name] = SwapStatus(rule.display_name, skip_reason=str(error))
        if not need_weights and isinstance(module, MultiheadAttention | SwappedCopy):
            module.discard_weights = True
    _restore_nested_tensors(model)
    layer_counts = _swap_layers(model)
    if verbose:
        print(format_report(model, statuses, layer_counts))
    return model


def unswap[Model: nn.Module](model: Model) -> Model:
    """Undo `swap`, in place, and return `model`. Modules that were constructed from vgkern.nn keep their class."""
    _check_model(model)
    _restore_nested_tensors(model)
    for name, module in model.named_modules():
        if not isinstance(module, ReplacementModule):
            continue
        vars(module).pop("discard_weights", None)
        if not module.vgkern_swapped:
            continue
        if nn.utils.parametrize.is_parametrized(module):
            tensor_names = [key for key, _ in module.get_submodule("parametrizations").named_children()]
            warnings.warn(
                f"cannot unswap {name or 'the root module'}: remove its parametrizations of {tensor_names} first",
                stacklevel=2,
            )
        else:
            restore_original_class(module)
    return model


def _check_model(model: object) -> None:
    """Raise TypeError unless `model` is a module."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def _restore_nested_tensors(model: nn.Module) -> None:
    """Enable the nested-tensor path of each nn.TransformerEncoder on which vgkern 0.1.0 disabled it."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder) and vars(module).pop("vgkern_swapped", False):
            module.use_nested_tensor = True


def _swap_layers(model: nn.Module) -> Counter[str]:
    """Apply _LAYER_REPLACEMENTS to `model`, and return the number of swapped modules per class name."""
    # An equivalence result depends on the classes of the checked module's submodules, so those must not change.
    checked_modules = {
        submodule for module in model.modules() if isinstance(module, SwappedModule) for submodule in module.modules()
    }
    counts: Counter[str] = Counter()
    for module in model.modules():
        if type(module) not in _LAYER_REPLACEMENTS or module in checked_modules or "forward" in vars(module):
            continue
        module.__class__ = _LAYER_REPLACEMENTS[type(module)]
        counts[type(module).__name__] += 1
    return counts


def _swap_module(module: Any, rule: ReplacementRule, cache: EquivalenceCache) -> None:
    """Change the class of `module`, which matches `rule`, or raise UnsupportedModuleError."""
    if isinstance(module, SwappedModule):
        equivalence = module.vgkern_equivalence
        if equivalence is None or not equivalence.is_valid_for(module):
            unswap(module)  # modified since its equivalence check, which must be repeated
    if is_vgkern_module(module):
        raise UnsupportedModuleError(ALREADY_SWAPPED_REASON)
    if "forward" in vars(module):
        raise UnsupportedModuleError("forward is replaced on the instance; call swap before assigning module.forward")
    if nn.utils.parametrize.is_parametrized(module):
        raise UnsupportedModuleError("the module has a parametrization; call swap before registering it")
    if type(module) is nn.MultiheadAttention:
        module.__class__ = MultiheadAttention
        vars(module)["vgkern_swapped"] = True
        return
    equivalence = _check_equivalence_cached(module, rule, cache)
    module.__class__ = get_swapped_class(rule.fused_class, module.__class__)
    module.vgkern_equivalence = equivalence


def _check_equivalence_cached(module: nn.Module, rule: ReplacementRule, cache: EquivalenceCache) -> EquivalenceResult:
    """Call check_equivalence once for all modules with the same classes, constants and parameter shapes."""
    cache_key = tuple(
        (
            name,
            type(submodule),
            tuple((key, repr(value) if is_constant(value) else None) for key, value in vars(submodule).items()),
            tuple((key, tensor.shape) for key, tensor in (*submodule.named_parameters(), *submodule.named_buffers())),
        )
        for name, submodule in module.named_modules()
    )
    if cache_key not in cache:
        try:
            cache[cache_key] = check_equivalence(module, rule)
        except UnsupportedModuleError as error:
            cache[cache_key] = error
    result = cache[cache_key]
    if isinstance(result, UnsupportedModuleError):
        raise result
    return result
