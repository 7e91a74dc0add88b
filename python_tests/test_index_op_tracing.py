"""The matcher, assign and NMS under compile and export."""

import pytest
import torch

from python_tests.utils.op_cases import DEVICE
from python_tests.utils.profiling import record_op_names
from python_tests.utils.workloads import IndexOps

TRACERS = {
    "compile": lambda module, inputs: torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager"),
    "export": lambda module, inputs: torch.export.export(module, tuple(inputs)).module(),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_traced_index_ops_recompute_indices(tracer):
    module = IndexOps()
    example_inputs, *other_inputs = (
        [tensor.to(DEVICE).requires_grad_() for tensor in module.make_inputs(20)] for _ in range(4)
    )
    program = TRACERS[tracer](module, example_inputs)
    assert len({len(module(*inputs)[-1]) for inputs in (example_inputs, *other_inputs)}) > 1
    program(*example_inputs)
    for inputs in other_inputs:
        with record_op_names() as op_names:
            actual = program(*inputs)
        assert set(op_names) == {"pair_spans", "assign", "nms"}
        torch.testing.assert_close(tuple(actual), module(*inputs), rtol=0, atol=0)
