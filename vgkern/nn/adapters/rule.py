"""The description of one type of third-party module, as input to the equivalence check."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from torch import nn

DROPOUT_P = 0.3  # differs from 0.5, where the drop and keep probabilities are indistinguishable
DEFAULT_TEST_SIZES = {"batch_size": 3, "seqlen_q": 5, "seqlen_k": 7}  # of most test cases


class TestCase(NamedTuple):
    """One call on which the original forward and the fused forward must agree."""

    description: str  # a prepositional phrase for messages, such as "with a padding mask"
    arguments: dict[str, Any]
    training: bool = True
    dropout_p: float = 0.0
    optional: bool = False  # if True, the original forward may raise
    allow_nan: bool = False  # if True, elements that are NaN in the original result are not compared


class ReplacementRule(NamedTuple):
    """How to recognize, check and replace one type of module."""

    display_name: str
    fused_class: Any  # a subclass of SwappedModule
    matches_structure: Callable[[Any], bool]
    member_names: Sequence[str]  # the parameters and submodules that the original forward may use
    argument_names: Sequence[str]  # in their conventional order
    output_names: Sequence[str]
    generate_test_cases: Callable[[Any], Iterable[TestCase]]  # takes the module
    # Each takes the module and the keywords of DEFAULT_TEST_SIZES. It is compared on samples, and traced symbolically.
    traced_cases: Sequence[Callable[..., TestCase]] = ()
    get_variants: Callable[[Any], Sequence[dict[str, Any]]] = lambda _: [{}]  # see EquivalenceResult.variant
    # fused_forward with F.dropout instead of the kernels' dropout, so that one seed gives both forwards the same mask.
    run_with_torch_dropout: Callable[..., Any] | None = None
    called_submodule_names: Sequence[str] = ()  # the submodules that fused_forward calls
    allowed_attribute_names: Sequence[str] | None = None  # those that the original forward may read; None allows all
    # Takes the module and a test case. Its context encloses the original forward, and may raise on exit.
    check_intermediates: Callable[..., AbstractContextManager[Any]] = lambda *_: nullcontext()


class UnsupportedModuleError(Exception):
    """A module cannot be swapped. `swap` prints the message as the reason."""


def has_attributes(module: nn.Module, **classes: Any) -> bool:
    """Return whether `module` has, for each keyword, an attribute of that name and class."""
    return all(isinstance(getattr(module, name, None), cls) for name, cls in classes.items())
