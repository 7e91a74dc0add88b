import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

import vgkern
from python_tests.utils.layouts import make_noncontiguous
from python_tests.utils.op_cases import DEVICE
from python_tests.utils.threads import use_num_threads
from vgkern.ops.assignment.api import get_matching_unsupported_reason
from vgkern.ops.extension import native


def get_matched_costs(cost, valid_mask, query_indices):
    """Return the matched costs of one problem, after asserting that the matching is maximal and one-to-one."""
    matched_indices = (query_indices >= 0).nonzero()[:, 0]
    assert valid_mask[matched_indices].all()
    assert (query_indices >= -1).all()
    assert len(query_indices[matched_indices].unique()) == len(matched_indices) == min(len(cost), valid_mask.sum())
    return cost[query_indices[matched_indices], matched_indices].double()


def assert_optimal(costs, valid_masks, batched_query_indices):
    for cost, valid_mask, query_indices in zip(
        costs.cpu(), valid_masks.cpu(), batched_query_indices.cpu(), strict=True
    ):
        optimal_costs = cost[:, valid_mask][linear_sum_assignment(cost[:, valid_mask].double())].double()
        torch.testing.assert_close(
            get_matched_costs(cost, valid_mask, query_indices).sum(), optimal_costs.sum(), rtol=1e-13, atol=0
        )


@pytest.mark.all_cpu_builds
@pytest.mark.parametrize(
    "num_queries, num_targets", [(1, 1), (1, 4), (10, 5), (8, 8), (4, 9), (17, 12), (70, 5), (3, 40)]
)
def test_cost_matches_scipy_and_ties_match_reference(extension_backend, num_queries, num_targets):
    cost = torch.randn(3, num_queries, num_targets)
    cost[1] = cost[1].round()
    cost[2] = cost[2, :, :1].abs() * cost[2, :1].abs()  # rank 1: every target prefers the same query
    valid_mask = torch.rand(3, num_targets) < torch.tensor([[0.5], [0.9], [1.0]])
    query_indices = vgkern.assign(
        make_noncontiguous(cost, extension_backend.device), make_noncontiguous(valid_mask, extension_backend.device)
    )
    assert_optimal(cost, valid_mask, query_indices)
    with vgkern.backend("reference"):
        assert torch.equal(query_indices.cpu(), vgkern.assign(cost, valid_mask))


@given(
    seed=st.integers(0, 2**16),
    num_queries=st.integers(1, 9),
    num_targets=st.integers(1, 6),
    max_cost=st.sampled_from([2, 999]),
)
def test_random_small_problems_are_optimal(extension_backend, seed, num_queries, num_targets, max_cost):
    torch.manual_seed(seed)
    cost, valid_mask = (
        torch.randint(-max_cost, max_cost, (1, num_queries, num_targets)).float(),
        torch.rand(1, num_targets) < 0.8,
    )
    assert_optimal(
        cost, valid_mask, vgkern.assign(cost.to(extension_backend.device), valid_mask.to(extension_backend.device))
    )


@pytest.mark.all_cpu_builds
@pytest.mark.parametrize(
    "num_queries, num_targets", [(native.CUDA_MAX_MATCHING_SIZE, 3), (2, native.CUDA_MAX_MATCHING_SIZE), (150, 150)]
)
def test_large_problems_are_optimal(extension_backend, num_queries, num_targets):
    if (
        extension_backend.backend == "reference" or extension_backend.emulator_thread_order
    ):  # both take milliseconds per step
        num_targets = min(num_targets, 300 if num_queries == 2 else 3)
    cost = torch.rand(1, num_queries, num_targets, dtype=torch.float64, device=extension_backend.device)
    assert_optimal(cost, torch.ones(1, num_targets).bool(), vgkern.assign(cost))


def test_result_is_independent_of_thread_count():
    cost, valid_mask = torch.randn(9000, 6, 4, device=DEVICE), torch.rand(9000, 4, device=DEVICE) < 0.7
    query_indices = vgkern.assign(cost, valid_mask)
    with vgkern.backend("reference"):
        assert torch.equal(query_indices, vgkern.assign(cost, valid_mask))
    with use_num_threads(3):
        assert torch.equal(query_indices, vgkern.assign(cost, valid_mask))


@pytest.mark.all_cpu_builds
@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e37])
@pytest.mark.parametrize("num_queries, num_targets", [(4, 3), (3, 4)])
def test_non_finite_costs_match_brute_force(extension_backend, scale, num_queries, num_targets):
    def compute_objective(costs):
        return (costs == math.inf).sum() - (~(costs > -math.inf)).sum(), costs[costs.isfinite()].sum() / scale

    costs = torch.randn(8, num_queries, num_targets) * scale
    for value, fraction in (math.inf, 0.5), (-math.inf, 0.07), (math.nan, 0.07):
        costs[torch.rand(costs.shape) < fraction] = value
    costs[0], costs[1] = math.nan, math.inf
    for cost, query_indices in zip(costs, vgkern.assign(costs.to(extension_backend.device)).cpu(), strict=True):
        row_major_cost = (cost if num_queries < num_targets else cost.T).double()
        optimal_objective = min(
            compute_objective(row_major_cost[range(3), columns]) for columns in itertools.permutations(range(4), 3)
        )
        torch.testing.assert_close(
            compute_objective(get_matched_costs(cost, torch.ones(num_targets).bool(), query_indices)), optimal_objective
        )


@pytest.mark.parametrize("num_queries, num_targets", [(6, 4), (4, 5), (3, 6)])
@pytest.mark.parametrize(
    "dtype, offset, scale",
    [
        (torch.int32, 2**30, 1),
        (torch.int64, 2**40, 1),
        (torch.int64, 0, 2**40),
        (torch.int64, 2**63 - 2**20, 1),
        (torch.int64, -(2**63), 1),
        (torch.float64, 2**40, 1),
    ],
    ids=str,
)
def test_costs_beyond_float32_precision_are_optimal(extension_backend, num_queries, num_targets, dtype, offset, scale):
    cost = torch.randint(2, (4, num_queries, num_targets)) * scale + torch.randint(50, (4, num_queries, num_targets))
    valid_mask = torch.rand(4, num_targets) < 0.8
    shifted_cost = (cost + offset).where(valid_mask[:, None], 0).to(extension_backend.device, dtype)
    assert_optimal(cost, valid_mask, vgkern.assign(shifted_cost, valid_mask.to(extension_backend.device)))


def test_float64_max_is_treated_as_infinite(extension_backend):
    max_value = torch.finfo(torch.float64).max
    cost = torch.tensor(
        [[max_value, max_value, 1], [max_value, 2, max_value], [-max_value, -max_value, -max_value]],
        dtype=torch.float64,
    )
    assert vgkern.assign(cost.to(extension_backend.device)).tolist() == [2, 1, 0]


def test_padded_target_costs_are_ignored(extension_backend):
    cost = torch.tensor([[math.nan, 2, 1e30], [-math.inf, 1, 0]], device=extension_backend.device)
    assert vgkern.assign(cost, torch.tensor([False, True, False], device=cost.device)).tolist() == [-1, 1, -1]


@pytest.mark.parametrize("shape", [(0, 3, 2), (2, 0, 3), (2, 3, 0), (0, 0), (2, 0, 3, 2)], ids=str)
def test_empty_problem_has_no_matches(extension_backend, shape):
    query_indices = vgkern.assign(torch.zeros(shape, device=extension_backend.device))
    assert torch.equal(query_indices.cpu(), torch.full((*shape[:-2], shape[-1]), -1))


def test_batch_dims_broadcasting_and_dtypes(extension_backend):
    cost = torch.randint(100, (2, 2, 4, 3), device=extension_backend.device)
    valid_mask = torch.tensor([[True, False, True], [True, True, True]], device=extension_backend.device)
    query_indices = vgkern.assign(cost, valid_mask)
    assert_optimal(cost.flatten(0, 1), valid_mask.repeat(2, 1), query_indices.flatten(0, 1))
    assert torch.equal(vgkern.assign(cost[:, 0].bfloat16().requires_grad_(), valid_mask[0]), query_indices[:, 0])


def test_vmap_matches_batched_call():
    cost = torch.randn(3, 5, 4, device=DEVICE)
    assert torch.equal(torch.func.vmap(vgkern.assign)(cost), vgkern.assign(cost))


def test_problem_above_shared_memory_limit_is_unsupported():
    assert "at most 2048 queries" in get_matching_unsupported_reason(torch.device("cuda"), 2049, 1)


@pytest.mark.parametrize(
    "cost, valid_mask, error, message",
    [
        ([[1.0]], None, TypeError, "cost must be a tensor, got list"),
        (torch.zeros(3), None, ValueError, r"cost must be \(..., queries, targets\), got \(3,\)"),
        (torch.zeros(3, 2).bool(), None, TypeError, "cost must have a floating-point or integer dtype"),
        (torch.zeros(1, 3, 2), torch.ones(2), TypeError, "valid must be bool"),
        (torch.zeros(3, 2), torch.ones(3).bool(), ValueError, r"valid must broadcast to .* = \(2,\), got \(3,\)"),
        (torch.zeros(3, 2), torch.ones(2, device="meta").bool(), ValueError, "valid must be on cpu"),
    ],
)
def test_invalid_argument_raises(cost, valid_mask, error, message):
    with pytest.raises(error, match=message):
        vgkern.assign(cost, valid_mask)
