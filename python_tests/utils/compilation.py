"""Runs the compiler's rewrite without Inductor, whose CPU compilation takes minutes."""

import torch

from vgkern.compiler.rewrite import rewrite_graph


class RecordingBackend:
    """Rewrites each graph, records the result, and runs it on the backend named `runner`."""

    def __init__(self, runner="eager"):
        self.runner, self.calls, self.graphs = runner, [], []

    def __call__(self, graph_module, example_inputs):
        self.calls += rewrite_graph(graph_module)
        self.graphs.append(graph_module)
        return torch._dynamo.lookup_backend(self.runner)(graph_module, example_inputs)

    def get_reasons(self):
        return [call.reason for call in self.calls]

    def get_code(self):
        return "".join(graph.code for graph in self.graphs)


def compile_with_rewrite(function, runner="eager", **options):
    torch.compiler.reset()
    backend = RecordingBackend(runner)
    return torch.compile(function, backend=backend, **options), backend


def run_forward_and_backward(function, *inputs):
    """Return the outputs, and the gradients of every floating-point input and parameter."""
    leaves = [x.clone().requires_grad_() if x.is_floating_point() else x.clone() for x in inputs]
    outputs = function(*leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    loss = sum((output.float() + 1).sin().sum() for output in outputs if output is not None)
    parameters = list(function.parameters()) if isinstance(function, torch.nn.Module) else []
    differentiable_inputs = [x for x in leaves + parameters if x.requires_grad]
    return outputs, torch.autograd.grad(loss, differentiable_inputs, allow_unused=True, materialize_grads=True)


def assert_same_results(actual_function, expected_function, *inputs, tolerance=2e-5):
    actual, expected = (run_forward_and_backward(f, *inputs) for f in (actual_function, expected_function))
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
    for actual_output, expected_output in zip(actual[0], expected[0], strict=True):
        if expected_output is not None and expected_output.is_contiguous():  # a caller may use view()
            assert actual_output.is_contiguous()


def assert_rewrite_preserves(function, *inputs, runner="eager", tolerance=2e-5, **options):
    """Assert that the rewrite preserves the outputs and gradients of `function`, and return the RecordingBackend."""
    compiled_function, backend = compile_with_rewrite(function, runner, **options)
    assert_same_results(compiled_function, function, *inputs, tolerance=tolerance)
    return backend
