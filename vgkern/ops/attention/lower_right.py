"""Local attention under torch's causal_lower_right bias, where the window follows the shifted diagonal.

Query i attends to keys i + offset - left to i + offset, with offset = seqlen_k - seqlen_q. The kernels' window contains
key i, so the leading tokens that take part in no score are sliced off. No dense mask is built.
"""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from vgkern.ops.attention import checks
from vgkern.ops.attention.params import NO_LIMIT, Inputs, Options, Results
from vgkern.ops.checks import is_causal_bias


def is_lower_right_bias(attn_mask: Any) -> bool:
    return is_causal_bias(attn_mask) and attn_mask.variant.name == "LOWER_RIGHT"


def attend_lower_right(
    attend: Callable[[Options, Inputs], Results], options: Options, inputs: Inputs, causal_bias: Any
) -> Tensor:
    """Return the output of `attend` with the window of `options` aligned to `causal_bias`."""
    checks.validate_inputs(options, inputs)  # before slicing, so that errors report the caller's shapes
    seqlen_q, seqlen_k = inputs.query.shape[2], inputs.key.shape[2]
    if (causal_bias.seq_len_q, causal_bias.seq_len_kv) != (seqlen_q, seqlen_k):
        raise ValueError(
            f"attn_mask must have lengths (queries, keys) = ({seqlen_q}, {seqlen_k}),"
            f" got causal_lower_right({causal_bias.seq_len_q}, {causal_bias.seq_len_kv})"
        )
    offset = seqlen_k - seqlen_q
    if offset <= 0:  # the first -offset queries attend to no key
        output = attend(options._replace(causal=True), inputs._replace(query=inputs.query[:, :, -offset:])).output
        return F.pad(output, (0, 0, -offset, 0)) if offset else output

    window_size_left = options.keys_before
    first_key = 0 if window_size_left == NO_LIMIT else max(offset - window_size_left, 0)
    offset -= first_key
    options = options._replace(
        keys_before=NO_LIMIT if window_size_left == NO_LIMIT else window_size_left - offset, keys_after=offset
    )
    if options.causal and first_key > 0:  # is_causal masks every key after i, and each window starts after i
        first_key = seqlen_k
    padding = None if inputs.padding is None else inputs.padding[:, first_key:]
    inputs = inputs._replace(key=inputs.key[:, :, first_key:], value=inputs.value[:, :, first_key:], padding=padding)
    return attend(options, inputs).output
