"""torch.compile(model, backend="vgkern"). torch finds `compile_graph` through the package's entry point."""

import functools
import hashlib
from pathlib import Path
from typing import Any

from torch.fx import GraphModule

from vgkern.compiler import ops
from vgkern.compiler.private_api import compile_with_inductor, reset_cuda_graphs
from vgkern.compiler.rewrite import rewrite_graph


def compile_graph(
    graph_module: GraphModule,
    example_inputs: list[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Any:
    """Rewrite the graph's attention, then compile it with Inductor under torch.compile's `mode` and `options`."""
    rewrite_graph(graph_module)
    inserted_functions = {
        node.target
        for module in graph_module.modules()
        if isinstance(module, GraphModule)
        for node in module.graph.nodes
        if (getattr(node.target, "__module__", None) or "").startswith("vgkern.")
    }
    cache_key = f"{_hash_sources()} {ops.get_requested_backend()}"
    return compile_with_inductor(graph_module, example_inputs, mode, options, inserted_functions, cache_key)


compile_graph.reset = reset_cuda_graphs  # type: ignore[attr-defined]  # torch.compiler.reset() calls it


@functools.cache
def _hash_sources() -> str:
    """Return a hash of vgkern's sources, which invalidates Inductor's disk cache when a traced function changes."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
