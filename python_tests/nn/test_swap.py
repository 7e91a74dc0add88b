"""swap and unswap on torch's attention."""

import copy

import pytest
import torch
from torch import nn

import vgkern
from python_tests.utils.profiling import record_op_names


class NegatedValueAttention(nn.MultiheadAttention):
    def forward(self, query, key, value):
        return super().forward(query, key, -value)


def test_swap_preserves_hooks_optimizer_and_tied_weights(capsys):
    attention = nn.MultiheadAttention(16, 2)
    model = nn.ModuleDict(
        {
            "shared": attention,
            "alias": attention,
            "tied": nn.MultiheadAttention(16, 2).eval(),
            "modified": NegatedValueAttention(16, 2),
        }
    )
    model.tied.in_proj_weight = attention.in_proj_weight
    attention.in_proj_bias.requires_grad_(False)
    calls = []
    attention.register_forward_hook(lambda *_: calls.append(1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    parameters, initial_state = list(model.parameters()), copy.deepcopy(model.state_dict())

    assert vgkern.swap(model) is model
    report = capsys.readouterr().out
    assert "swapped 2 attention modules: shared, tied" in report
    assert "skipped 1 attention module: modified" in report
    assert [type(model[name]) for name in model] == [vgkern.nn.MultiheadAttention] * 3 + [NegatedValueAttention]
    assert all(
        parameter is original_parameter
        for parameter, original_parameter in zip(model.parameters(), parameters, strict=True)
    )
    assert (model.shared.training, model.tied.training, list(model.state_dict())) == (True, False, list(initial_state))
    x = torch.randn(5, 2, 16)
    model.shared(x, x, x)[0].square().sum().backward()
    optimizer.step()
    assert calls == [1]
    assert not torch.equal(model.tied.in_proj_weight, initial_state["shared.in_proj_weight"])
    assert torch.equal(model.shared.in_proj_bias, initial_state["shared.in_proj_bias"])


def test_swap_is_idempotent(capsys):
    model = vgkern.swap(vgkern.swap(nn.MultiheadAttention(16, 2)))
    assert type(model) is vgkern.nn.MultiheadAttention
    assert "already a vgkern module" in capsys.readouterr().out.splitlines()[-1]


def test_need_weights_false_discards_weights():
    x = torch.randn(5, 2, 16)
    with record_op_names() as op_names:
        assert vgkern.swap(nn.MultiheadAttention(16, 2), need_weights=False)(x, x, x)[1] is None
    assert op_names == ["attention_forward"]


@pytest.mark.filterwarnings("ignore:enable_nested_tensor", "ignore:The PyTorch API of nested")
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_swapped_transformer_matches_torch(kernel_backend, batch_first, training):
    device = kernel_backend.device
    baseline = nn.Transformer(16, 2, 2, 1, 32, 0.0, batch_first=batch_first, device=device).train(training)
    fused = vgkern.swap(copy.deepcopy(baseline))
    source, target = (
        torch.randn((2, length, 16) if batch_first else (length, 2, 16), device=device) for length in (9, 5)
    )
    padding_mask = torch.arange(9, device=device) >= torch.tensor([[9], [4]], device=device)
    masks = {"src_key_padding_mask": padding_mask, "memory_key_padding_mask": padding_mask}
    masks["tgt_mask"] = nn.Transformer.generate_square_subsequent_mask(5, device)
    with torch.set_grad_enabled(training):
        with record_op_names() as op_names:
            actual = fused(source, target, **masks)
        torch.testing.assert_close(actual, baseline(source, target, **masks))
    # In inference, a batch-first encoder stays on torch's nested-tensor path.
    assert op_names == ["attention_forward"] * (2 if batch_first and not training else 4)
    assert torch.backends.mha.get_fastpath_enabled()


def test_layer_does_not_read_mask_values():
    layer = vgkern.swap(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, device="meta")).eval()
    with torch.no_grad(), record_op_names() as op_names:
        layer(
            torch.empty(2, 9, 16, device="meta"),
            src_key_padding_mask=torch.empty(2, 9, dtype=torch.bool, device="meta"),
        )
    assert op_names == ["attention_forward"]


def test_unswap_restores_only_swapped_modules():
    baseline = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1)
    model = nn.ModuleList([copy.deepcopy(baseline), vgkern.nn.MultiheadAttention(16, 2)])
    encoder, constructed_attention = vgkern.unswap(copy.deepcopy(vgkern.swap(model, need_weights=False, verbose=False)))
    assert (type(constructed_attention), constructed_attention.discard_weights) == (vgkern.nn.MultiheadAttention, False)
    assert encoder.use_nested_tensor
    for actual, expected in zip(encoder.modules(), baseline.modules(), strict=True):
        assert (type(actual), vars(actual).keys(), actual._forward_pre_hooks) == (
            type(expected),
            vars(expected).keys(),
            {},
        )
