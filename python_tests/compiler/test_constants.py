"""Constants are created on the device that uses them. The meta device substitutes for a GPU."""

import numpy as np
import torch

from python_tests.utils.compilation import compile_with_rewrite


def get_cpu_nodes(backend):
    examples = [(node, node.meta.get("example_value")) for node in backend.graphs[0].graph.nodes]
    return [node for node, example in examples if isinstance(example, torch.Tensor) and example.is_cpu]


def test_no_cpu_op_remains():
    def forward(x):
        bool_mask = torch.tensor([[True]]).to(x.device).repeat(x.shape[0], 1)
        positions = (torch.arange(4) * 0.5).to(x)
        return (x + positions + torch.zeros(x.shape[0], 4).to(x.device)) / np.sqrt(16), bool_mask

    compiled_function, backend = compile_with_rewrite(forward)
    for batch_size in 3, 5:  # the second graph has a dynamic batch size
        output, bool_mask = compiled_function(torch.empty(batch_size, 4, device="meta"))
        assert (output.shape, output.dtype, bool_mask.dtype) == ((batch_size, 4), torch.float32, torch.bool)
        assert get_cpu_nodes(backend) == []
        assert "torch.tensor([0.0, 0.5, 1.0, 1.5]" in backend.get_code() and "torch.full((), 4.0" in backend.get_code()
        backend.graphs.clear()


def test_random_and_modified_tensors_are_not_folded():
    def forward(x):
        offsets = torch.zeros(4)
        offsets[1] = 2.0
        return x + offsets.to(x.device) + torch.rand(4).to(x.device)

    compiled_function, backend = compile_with_rewrite(forward)
    compiled_function(torch.empty(3, 4, device="meta"))
    assert [node.target for node in get_cpu_nodes(backend)] == [torch.zeros, torch.rand]
