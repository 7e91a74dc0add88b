"""The tensors and options of an attention call, and their per-direction form, which the backends take.

The field names of Inputs and Options are the torch op's schema, which exported programs store.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from vgkern.ops.seeds import Seed
from vgkern.ops.symbolic import sym_min

QKV_FIELDS = ("query", "key", "value", "y_query", "y_key", "y_value")
NO_LIMIT = -1


class Inputs(NamedTuple):
    """The input tensors of the attention op.

    In co-attention, query, key and value belong to x, and the masks describe x attending to y.

    Queries, keys and values are [batch_size, num_heads, seqlen, head_dim]. If Options.heads is set, they are
    projection outputs, and a key or value is None if it is packed into the previous tensor's last dimension.
    """

    query: Tensor
    key: Any = None
    value: Any = None
    padding: Tensor | None = None  # key_padding_mask [batch_size, seqlen_k]: True or -inf masks, other floats are added
    mask: Tensor | None = None  # attn_mask, broadcastable to the scores: True attends, floats are added
    windows: Tensor | None = None  # int64 [batch_size, seqlen_q, 2]: the target key range of each query
    query_padding: Tensor | None = None  # [batch_size, seqlen_q]: True or -inf zeroes the output row
    y_query: Tensor | None = None
    y_key: Tensor | None = None
    y_value: Tensor | None = None


class Options(NamedTuple):
    dropout_p: float = 0.0
    causal: bool = False
    keys_before: int = NO_LIMIT  # window_size: query i attends to keys i - keys_before to i + keys_after
    keys_after: int = NO_LIMIT
    scale: float | None = None
    co_attention: bool = False
    weights: str = "none"  # the attention weights to return: "none", "averaged" over heads, or "per head"
    weights_before_dropout: bool = False  # as CG-DETR returns them
    heads: int = 0  # if positive, inputs and outputs are [batch_size, seqlen, heads * head_dim]
    batch_first: bool = True  # if False, they are [seqlen, batch_size, heads * head_dim]
    backend: str = "auto"
    score_gradients: bool = False  # whether backward also writes the scores' gradient, for a learned mask


class Results(NamedTuple):
    """The results of the attention op. A field that the options do not request is None."""

    output: Any = None
    weights: Any = None  # [batch_size, num_heads, seqlen_q, seqlen_k], or without num_heads
    # float32 [batch_size, num_heads, seqlen_q]: the log of the total weight in each window, before dropout
    window_log_prob: Any = None
    y_output: Any = None
    # float32 [batch_size, num_heads, 2, seqlen_q]: row_max and 1 / row_sum. With windows, 2 more for the window.
    softmax_stats: Any = None
    y_softmax_stats: Any = None


class Gradients(NamedTuple):
    """The results of the backward kernel. Each input's gradient has that input's layout."""

    query: Tensor
    key: Tensor | None = None
    value: Tensor | None = None
    y_query: Tensor | None = None
    y_key: Tensor | None = None
    y_value: Tensor | None = None
    scores: Any = None  # float32 [batch_size, num_heads, seqlen_q, seqlen_k], with Options.score_gradients
    y_scores: Any = None


class WindowSize(NamedTuple):
    """A sliding window: query i attends to keys i - left to i + right. left <= seqlen_q and right <= seqlen_k."""

    left: int
    right: int


class AttentionProblem(NamedTuple):
    """One direction of attention, with [batch_size, num_heads, seqlen, head_dim] tensors. Co-attention has two."""

    tensors: Inputs
    options: Options
    seed: Seed
    direction: int  # 0, or 1 for y attending to x

    @property
    def scores_shape(self) -> tuple[int, int, int, int]:
        batch_size, num_heads, seqlen_q, _ = self.tensors.query.shape
        return batch_size, num_heads, seqlen_q, self.tensors.key.shape[2]

    @property
    def scale(self) -> float:
        return int(self.tensors.query.shape[3]) ** -0.5 if self.options.scale is None else self.options.scale

    @property
    def is_local(self) -> bool:
        return self.options.keys_before != NO_LIMIT or self.options.keys_after != NO_LIMIT

    @property
    def window_size(self) -> WindowSize | None:
        """The sliding window combined with the causal flag, or None if every query attends to every key."""
        options, (_, _, seqlen_q, seqlen_k) = self.options, self.scores_shape
        if not options.causal and not self.is_local:
            return None
        left = seqlen_q if options.keys_before == NO_LIMIT else sym_min(options.keys_before, seqlen_q)
        right = seqlen_k if options.keys_after == NO_LIMIT else sym_min(options.keys_after, seqlen_k)
        return WindowSize(left=left, right=0 if options.causal else right)

    @property
    def expanded_mask(self) -> Tensor | None:
        return None if self.tensors.mask is None else self.tensors.mask.expand(self.scores_shape)


class AttentionGradients(NamedTuple):
    """The gradients of one AttentionProblem. The backward kernel reads the first two and writes the rest."""

    output: Tensor
    window_log_prob: Tensor | None
    query: Tensor
    key: Tensor
    value: Tensor
    scores: Tensor | None


def split_problems(options: Options, seed: Seed, inputs: Inputs) -> list[AttentionProblem]:
    x_to_y, *y_to_x = _split_qkv(options, inputs)
    problems = [AttentionProblem(inputs._replace(**x_to_y), options, seed, direction=0)]
    if y_to_x:
        tensors = inputs._replace(**y_to_x[0], padding=inputs.query_padding, query_padding=inputs.padding)
        problems.append(AttentionProblem(tensors, options, seed, direction=1))
    return problems


def split_results(options: Options, results: Results) -> list[Results]:
    """Return each problem's results as the kernels take them: with a head dimension and contiguous statistics."""
    x_stats, y_stats = (
        None if stats is None else stats.contiguous() for stats in (results.softmax_stats, results.y_softmax_stats)
    )
    problem_results = [results._replace(output=split_heads(results.output, options), softmax_stats=x_stats)]
    if options.co_attention:
        problem_results.append(Results(output=split_heads(results.y_output, options), softmax_stats=y_stats))
    return problem_results


def split_gradients(options: Options, grad_outputs: Results, grads: Gradients) -> list[AttentionGradients]:
    grad_groups = split_results(options, grad_outputs), _split_qkv(options, grads), (grads.scores, grads.y_scores)
    return [
        AttentionGradients(grad_output.output, grad_output.window_log_prob, **grad_qkv, scores=grad_scores)
        for grad_output, grad_qkv, grad_scores in zip(*grad_groups, strict=False)
    ]


def split_heads[TensorT: (Tensor, None)](tokens: TensorT, options: Options) -> TensorT:
    """Return a [batch_size, num_heads, seqlen, head_dim] view of `tokens`, whose layout `options` describes."""
    if not options.heads or tokens is None:
        return tokens
    head_view = tokens.unflatten(2, (options.heads, tokens.shape[2] // options.heads))
    return head_view.permute(0, 2, 1, 3) if options.batch_first else head_view.permute(1, 2, 0, 3)


def merge_heads(tokens: Tensor, options: Options) -> Tensor:
    """Invert split_heads."""
    if not options.heads:
        return tokens
    return (tokens.transpose(1, 2) if options.batch_first else tokens.permute(2, 0, 1, 3)).flatten(2)


def count_packed_tensors(key: Tensor | None, value: Tensor | None) -> tuple[int, ...]:
    """Return how many of query, key and value are packed into each tensor that is not None."""
    if key is None:
        return (3,) if value is None else (2, 1)
    return (1, 2) if value is None else (1, 1, 1)


def unpack_qkv(query: Tensor | None, key: Tensor | None, value: Tensor | None) -> Sequence[Tensor]:
    """Return views of the query, the key and the value, which may be packed along the last dimension."""
    packed_tensors = [tensor for tensor in (query, key, value) if tensor is not None]
    return [
        chunk
        for tensor, count in zip(packed_tensors, count_packed_tensors(key, value), strict=True)
        for chunk in (tensor.chunk(count, -1) if count > 1 else [tensor])
    ]


def _split_qkv(options: Options, tensors: Inputs | Gradients) -> list[dict[str, Tensor]]:
    query, key, value = (split_heads(chunk, options) for chunk in unpack_qkv(tensors.query, tensors.key, tensors.value))
    if not options.co_attention:
        return [{"query": query, "key": key, "value": value}]
    y_chunks = unpack_qkv(tensors.y_query, tensors.y_key, tensors.y_value)
    y_query, y_key, y_value = (split_heads(chunk, options) for chunk in y_chunks)
    return [{"query": query, "key": y_key, "value": y_value}, {"query": y_query, "key": key, "value": value}]
