"""Validation shared by the set loss and the matcher."""

from collections.abc import Sequence

from torch import Tensor

from vgkern.ops.checks import check_choice, validate_number
from vgkern.ops.set_loss.params import Options, PairingOptions
from vgkern.ops.spans.checks import check_real_dtype
from vgkern.ops.spans.params import FORMATS

COSTS = ("cost_span", "cost_giou", "cost_class")


def check_predictions(
    spans: Tensor, logits: Tensor, dim_names: Sequence[str], names: Sequence[str] = ("spans", "logits")
) -> None:
    check_real_dtype(names[0], spans)
    check_real_dtype(names[1], logits, spans.device)
    if spans.dim() != len(dim_names) + 1 or spans.shape[-1] != 2:
        raise ValueError(f"{names[0]} must be ({', '.join(dim_names)}, 2), got {tuple(spans.shape)}")
    if logits.shape != spans.shape:
        raise ValueError(
            f"{names[1]} must be ({', '.join(dim_names)}, 2) = {tuple(spans.shape)},"
            f" for the foreground and the background, got {tuple(logits.shape)}"
        )


def validate_options[OptionsT: (Options, PairingOptions)](options: OptionsT, float_fields: Sequence[str]) -> OptionsT:
    check_choice("fmt", options.fmt, FORMATS)
    return options._replace(**{name: validate_number(name, getattr(options, name)) for name in float_fields})  # type: ignore[arg-type]
