"""An op that wraps PyTorch ops and another op's kernel in one autograd node."""

from collections.abc import Callable
from typing import Any, NamedTuple

from vgkern.ops.extension import native
from vgkern.ops.op import Op
from vgkern.ops.seeds import Seed


class CompositeOp[OptionsT: NamedTuple, InputsT: NamedTuple, ResultsT: NamedTuple](Op[OptionsT, InputsT, ResultsT]):
    """An Op whose plans hold only guards, and which registers no torch op. The other keyword arguments are Op's.

    Args:
        eager_forward: (options, seed, inputs) -> results, without autograd.
        traceable_forward: the same, from ops that a tracer can record and autograd can differentiate.
    """

    def __init__(
        self,
        name: str,
        *,
        results_type: type[ResultsT],
        eager_forward: Callable[[OptionsT, Seed, InputsT], ResultsT],
        traceable_forward: Callable[[OptionsT, Seed, InputsT], ResultsT],
        **op_arguments: Any,
    ) -> None:
        self._eager_forward, self._traceable_forward = eager_forward, traceable_forward
        no_results = results_type._make([None] * len(results_type._fields))
        super().__init__(
            name, results_type=results_type, allocate=lambda *_: no_results, launch=lambda *_: None, **op_arguments
        )

    def forward(self, call: native.Call | None, options: OptionsT, seed: Seed, inputs: InputsT) -> ResultsT:
        return self._eager_forward(options, seed, inputs)

    def call_torch_op(self, options: OptionsT, seed: Seed, *groups: Any) -> ResultsT:
        return self._traceable_forward(options, seed, *groups)

    def _register_torch_op(self) -> None:
        pass
