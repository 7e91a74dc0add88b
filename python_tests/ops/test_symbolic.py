"""A traced host function matches the untraced function on every call that passes its guards."""

import operator
from typing import NamedTuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from vgkern.ops.plans import active_trace, clear_plan_cache, lookup_plan, read_setting, trace_plan
from vgkern.ops.strides import new_empty_like
from vgkern.ops.symbolic import sym_max, sym_min

COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
OPERATORS = [
    *(operator.add, operator.sub, operator.mul, min, max, sym_min, sym_max),
    lambda left, right: left // (right % 5 + 1),
    lambda left, right: int(left) - (-right >> 1),
    *(lambda left, right, compare=compare: left + 1 if compare(left, right) else right for compare in COMPARISONS),
]


class Results(NamedTuple):
    output: torch.Tensor


def run_traced_function(host_function, *arguments):
    call = lookup_plan("key", *arguments) or trace_plan(host_function, "key", arguments, options=None)
    return call.run()


def evaluate_expression(expression, variables):
    if isinstance(expression, tuple):
        function, left, right = expression
        return function(evaluate_expression(left, variables), evaluate_expression(right, variables))
    return variables.get(expression, expression)


@settings(max_examples=200)
@given(
    expression=st.recursive(
        st.sampled_from(["x", "y", "x", "y", -3, 0, 1, 4]),
        lambda children: st.tuples(st.sampled_from(OPERATORS), children, children),
        max_leaves=6,
    ),
    values=st.lists(st.tuples(st.integers(-4, 4), st.integers(-4, 4)), min_size=6, max_size=6),
)
def test_expression_matches_python(expression, values):
    def host_function(x, y):
        trace = active_trace.get()
        register = trace.program.get_register(evaluate_expression(expression, {"x": x, "y": y}))
        trace.launches.append(lambda call: actual.append(call.get_register(register)))
        return ()

    clear_plan_cache()
    actual = []
    for x, y in values:
        run_traced_function(host_function, x, y)
    assert actual == [evaluate_expression(expression, {"x": x, "y": y}) for x, y in values]


@given(
    layouts=st.lists(
        st.tuples(st.permutations(range(3)), st.tuples(*[st.integers(1, 3)] * 3), st.integers(1, 2)), max_size=5
    )
)
def test_views_and_workspaces_match_torch(layouts):
    def host_function(tensor):
        _, second_half = tensor.chunk(2, -1)
        view = second_half.unflatten(2, (2, second_half.shape[2] // 2)).permute(1, 0, 3, 2).unsqueeze(1)
        workspace = view.expand((view.shape[0], 3, *view.shape[2:])).flatten()
        return Results(workspace.new_empty(workspace.shape, dtype=torch.float64).copy_(workspace))

    clear_plan_cache()
    for order, (num_rows, num_columns, depth), step in layouts:
        tensor = torch.empty_permuted((num_rows * step, num_columns, 4 * depth), order).normal_()[::step]
        assert torch.equal(run_traced_function(host_function, tensor).output, host_function(tensor).output)


@given(order=st.permutations(range(4)), step=st.integers(1, 2))
def test_new_empty_like_matches_torch(order, step):
    tensor = torch.empty_permuted((2, 6, 4, 5), order)[:, ::step]
    assert new_empty_like(tensor).stride() == torch.empty_like(tensor).stride()


def test_next_power_of_2_guards_only_its_result():
    triton = pytest.importorskip("triton")

    def host_function(tensor):
        block_sizes.append(int(triton.next_power_of_2(tensor.shape[0])))
        return Results(tensor.new_empty(triton.cdiv(tensor.shape[0], 4)))

    block_sizes = []
    for length in range(9, 33):
        assert len(run_traced_function(host_function, torch.empty(length)).output) == triton.cdiv(length, 4)
    assert block_sizes == [16, 32]


def test_changed_setting_selects_another_plan():
    def host_function(tensor):
        return Results(tensor.new_empty(read_setting(lambda: length)))

    for length in 2, 3, 2:
        assert len(run_traced_function(host_function, torch.empty(1)).output) == length
