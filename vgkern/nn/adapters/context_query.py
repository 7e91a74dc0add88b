"""The replacement rule for VSLNet's CQAttention and its copies."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from vgkern.nn.adapters.proxy import sample_normal
from vgkern.nn.adapters.rule import DROPOUT_P, ReplacementRule, TestCase, has_attributes
from vgkern.nn.adapters.swapped import SwappedModule
from vgkern.nn.context_query import ContextQueryAttention


class SwappedContextQuery(SwappedModule, ContextQueryAttention):
    """The fused base class of a swapped context-query attention."""

    fused_forward = ContextQueryAttention.forward


def _make_arguments(
    module: Any,
    batch_size: int = 2,
    lengths: tuple[int, int] = (7, 5),
    std: float = 0.3,
    mask_dtype: torch.dtype = torch.float32,
) -> dict[str, Any]:
    context, query = (std * sample_normal(batch_size, length, len(module.w4C)) for length in lengths)
    c_mask, q_mask = (
        (sample_normal(batch_size, length) < 0.3) | (torch.arange(length, device="cpu") == 0) for length in lengths
    )
    return {
        "context": context.requires_grad_(),
        "query": query.requires_grad_(),
        "c_mask": c_mask.to(mask_dtype),
        "q_mask": q_mask.to(mask_dtype),
    }


def _make_traced_case(module: Any, batch_size: int, seqlen_q: int, seqlen_k: int, *, training: bool) -> TestCase:
    arguments = _make_arguments(module, batch_size, (seqlen_q, seqlen_k))
    return TestCase("with dropout" if training else "in evaluation mode", arguments, training, DROPOUT_P)


def _generate_test_cases(module: Any) -> Iterator[TestCase]:
    """Yield the test cases for a context-query attention."""
    make_arguments = functools.partial(_make_arguments, module)
    yield TestCase("with default arguments", make_arguments())
    yield TestCase("with bool masks", make_arguments(mask_dtype=torch.bool), optional=True)
    yield TestCase("without masks", {**make_arguments(), "c_mask": None, "q_mask": None}, optional=True)
    for name in "c_mask", "q_mask":
        arguments = make_arguments()
        arguments[name][0] = 0
        yield TestCase(f"with a {name} row of zeros", arguments, optional=True, allow_nan=True)
    yield TestCase("on large scores", make_arguments(std=3))
    yield TestCase("on one sample with one word", make_arguments(1, (7, 1)))  # the trace covers only sizes from 2 up


CONTEXT_QUERY_RULE = ReplacementRule(
    display_name="context-query attention",
    fused_class=SwappedContextQuery,
    matches_structure=lambda module: has_attributes(module, w4C=Tensor, w4Q=Tensor, w4mlu=Tensor, cqa_linear=nn.Module),
    member_names=("w4C", "w4Q", "w4mlu", "dropout", "cqa_linear"),
    argument_names=("context", "query", "c_mask", "q_mask"),
    output_names=("outputs",),
    generate_test_cases=_generate_test_cases,
    traced_cases=[functools.partial(_make_traced_case, training=training) for training in (True, False)],
    called_submodule_names=("dropout",),
)
