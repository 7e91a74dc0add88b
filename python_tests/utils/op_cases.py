"""Each op and module as a function from float tensors to one flat tensor, with the same dropout mask in every call."""

import copy

import pytest
import torch

import vgkern

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class FlatOutputModule(torch.nn.Module):
    def __init__(self, function, module=None, dropout_p=0.0):
        super().__init__()
        self.function, self.module, self.reseeds = function, module, dropout_p > 0

    def forward(self, *inputs):
        if self.reseeds:
            torch.manual_seed(7)
        outputs = self.function(*inputs) if self.module is None else self.function(self.module, *inputs)
        return torch.cat([output.flatten() for output in (outputs if isinstance(outputs, tuple) else [outputs])])


def make_float64_reference(case):
    """Return a float64 copy of `case` that runs on the reference backend."""
    float64_case = copy.deepcopy(case).double()
    return vgkern.backend("reference")(lambda *inputs: float64_case(*inputs))


def _make_random_tensors(count, *shape):
    return tuple(torch.randn(shape, device=DEVICE) for _ in range(count))


def _make_padding_mask():
    return torch.tensor([[False] * 5, [False, True, False, False, True]], device=DEVICE)


def _make_windows():
    return torch.tensor([[0, 2], [2, 5], [0, 0], [1, 4], [0, 5]], device=DEVICE).repeat(2, 1, 1)


def _make_attention_case(dropout_p=0.2):
    padding = _make_padding_mask()

    def run_op(query, key, value, mask):
        return vgkern.attention(query, key, value, mask, dropout_p, key_padding_mask=padding)

    return FlatOutputModule(run_op, dropout_p=dropout_p), (
        *_make_random_tensors(3, 2, 2, 5, 8),
        *_make_random_tensors(1, 5, 5),
    )


def _make_co_attention_case(dropout_p=0.2):
    padding = _make_padding_mask()

    def run_op(x, y):
        return vgkern.co_attention((x, x, x), (y, y * 0.5, y), y_padding_mask=padding, dropout_p=dropout_p)

    return FlatOutputModule(run_op, dropout_p=dropout_p), _make_random_tensors(2, 2, 2, 5, 8)


def _make_proposal_attention_case(dropout_p=0.2):
    padding, windows = _make_padding_mask(), _make_windows()

    def run_op(query, key, value):
        return vgkern.proposal_attention(query, key, value, windows, key_padding_mask=padding, dropout_p=dropout_p)

    return FlatOutputModule(run_op, dropout_p=dropout_p), _make_random_tensors(3, 2, 2, 5, 8)


def _make_activation_dropout_factory(activation):
    def make_case(dropout_p=0.2):
        case = FlatOutputModule(
            lambda x: vgkern.activation_dropout(x, dropout_p, activation).square(), dropout_p=dropout_p
        )
        return case, _make_random_tensors(1, 2, 5, 8)

    return make_case


def _make_layer_norm_case(dropout_p=0.2):
    case = FlatOutputModule(lambda *inputs: vgkern.dropout_add_layer_norm(*inputs, dropout_p), dropout_p=dropout_p)
    return case, (*_make_random_tensors(2, 2, 5, 8), *_make_random_tensors(2, 8))


def _make_module_factory(module_class, function, **options):
    def make_case(dropout_p=0.2):
        module, padding, windows = (
            module_class(16, 2, dropout_p, device=DEVICE, **options),
            _make_padding_mask(),
            _make_windows(),
        )
        return FlatOutputModule(
            lambda module, x, y: function(module, x, y, padding, windows), module, dropout_p
        ), _make_random_tensors(2, 2, 5, 16)

    return make_case


def _make_attention_loss_factory(loss, from_logits):
    def make_case(dropout_p=None):
        windows, (logits,) = _make_windows(), _make_random_tensors(1, 2, 2, 5, 5)
        return FlatOutputModule(lambda x: loss(x, windows, from_logits=from_logits)), (
            logits if from_logits else logits.sigmoid(),
        )

    return make_case


def _make_span_op_factory(op):
    # The spans overlap, and all endpoints are further apart than a finite-difference step.
    def make_case(dropout_p=None):
        spans = torch.tensor([[0.1, 0.5], [0.2, 0.9], [0.45, 0.6]], device=DEVICE)
        return FlatOutputModule(op), (spans, spans.flip(0) * 0.9 + 0.03)

    return make_case


def _make_set_loss_case(dropout_p=None):
    # A finite-difference step changes neither the matching nor the order of the endpoints.
    spans = torch.tensor([[0.1, 0.15], [0.5, 0.3], [0.82, 0.2]], device=DEVICE)
    targets = torch.tensor([[[0.75, 0.23], [0.2, 0.1]], [[0.43, 0.4], [0.6, 0.6]]], device=DEVICE)
    valid = torch.tensor([[True, True], [True, False]], device=DEVICE)
    inputs = (
        torch.stack([spans, spans.flip(0) * 1.02]).repeat(2, 1, 1, 1),
        0.1 * _make_random_tensors(1, 2, 2, 3, 2)[0],
        targets,
    )
    return FlatOutputModule(lambda *inputs: vgkern.set_loss(*inputs, valid)), inputs


OP_CASES = {
    "attention": _make_attention_case,
    "co_attention": _make_co_attention_case,
    "proposal_attention": _make_proposal_attention_case,
    **{f"activation_dropout, {name}": _make_activation_dropout_factory(name) for name in ("none", "relu", "gelu")},
    "dropout_add_layer_norm": _make_layer_norm_case,
    "MultiheadAttention": _make_module_factory(
        vgkern.nn.MultiheadAttention, lambda module, x, y, padding, _: module(x, x, y, padding), batch_first=True
    ),
    "CoAttention": _make_module_factory(
        vgkern.nn.CoAttention, lambda module, x, y, padding, _: module(x, y, None, padding)
    ),
    **{
        f"ProposalAttention, fold={fold}": _make_module_factory(
            vgkern.nn.ProposalAttention,
            lambda module, x, y, padding, windows: module(x, y, y, windows, padding),
            fold=fold,
        )
        for fold in (False, True)
    },
    "proposal_attention_loss": _make_attention_loss_factory(vgkern.proposal_attention_loss, from_logits=False),
    "positionwise_attention_loss": _make_attention_loss_factory(vgkern.positionwise_attention_loss, from_logits=True),
    **{
        name: _make_span_op_factory(getattr(vgkern, name))
        for name in ("iou_1d", "giou_1d", "diou_1d", "pairwise_giou_1d", "giou_loss_1d", "span_loss")
    },
    "set_loss": _make_set_loss_case,
}
parametrize_op_cases = pytest.mark.parametrize("name", OP_CASES)
