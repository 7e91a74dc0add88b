"""swap on torch's transformer layers and on nn.Dropout."""

import copy
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import vgkern
from benchmarks.memory import measure_saved_bytes
from python_tests.utils.accuracy import compute_outputs_and_grads
from python_tests.utils.profiling import record_op_names
from vgkern.nn import fused_dropout

EMBED_DIM, INPUT_SHAPE = 32, (40, 4, 32)  # at least fused_dropout.MIN_NUMEL elements


def make_encoder_layer(dropout=0.1, **options):
    return nn.TransformerEncoderLayer(EMBED_DIM, 2, 4 * EMBED_DIM, dropout, **options)


@pytest.mark.parametrize("cls", [nn.TransformerEncoderLayer, nn.TransformerDecoderLayer])
@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("activation", ["relu", "gelu", nn.GELU("tanh"), F.silu], ids=["relu", "gelu", "tanh", "silu"])
def test_layer_matches_torch_for_each_dropout(cls, norm_first, activation):
    """Check the position of each dropout with p=1, whose mask is deterministic."""
    baseline, fused = (cls(EMBED_DIM, 2, 4 * EMBED_DIM, 0.0, activation, 0.1, norm_first=norm_first) for _ in range(2))
    for parameter in baseline.parameters():
        nn.init.normal_(parameter, std=0.2)
    vgkern.swap(fused, verbose=False).load_state_dict(baseline.state_dict())
    padding_mask, causal_mask = (
        torch.arange(40) >= torch.tensor([[40], [9], [30], [1]]),
        torch.ones(40, 40).bool().triu(1),
    )
    inputs, grad_output = [torch.randn(INPUT_SHAPE)], torch.randn(INPUT_SHAPE)
    masks = {"src_mask": causal_mask, "src_key_padding_mask": padding_mask}
    if cls is nn.TransformerDecoderLayer:
        inputs, masks = (
            [*inputs, torch.randn(INPUT_SHAPE)],
            {"tgt_mask": causal_mask, "memory_key_padding_mask": padding_mask},
        )
    names = [name for name, module in baseline.named_children() if isinstance(module, nn.Dropout)]
    for active_name in [None, *names]:
        for name in names:
            fused.get_submodule(name).p = baseline.get_submodule(name).p = float(name == active_name)
        actual, expected = (
            compute_outputs_and_grads(lambda *x, layer=layer: layer(*x, **masks), inputs, grad_output)
            for layer in (fused, baseline)
        )
        torch.testing.assert_close(actual, expected)


def test_training_layer_is_fused_and_saves_less_memory():
    baseline, tokens = make_encoder_layer(), torch.randn(INPUT_SHAPE, requires_grad=True)
    fused = vgkern.swap(copy.deepcopy(baseline), verbose=False)
    with record_op_names() as op_names:
        fused(tokens)
    assert op_names == ["attention_forward", "add_norm_forward", "dropout_forward", "add_norm_forward"]
    assert measure_saved_bytes(lambda: fused(tokens)) < 0.6 * measure_saved_bytes(lambda: baseline(tokens))


@pytest.mark.parametrize("name", ["self_attn", "linear1", "linear2", "dropout", "dropout1", "norm2", "activation"])
def test_submodule_hook_runs(name):
    layer, calls = vgkern.swap(make_encoder_layer(activation=nn.ReLU()), verbose=False), []
    layer.get_submodule(name).register_forward_hook(lambda *_: calls.append(1))
    layer(torch.randn(INPUT_SHAPE))
    assert calls == [1]


def test_replaced_block_method_runs():
    layer, calls = vgkern.swap(make_encoder_layer(), verbose=False), []
    layer._ff_block = functools.wraps(layer._ff_block)(lambda tokens: calls.append(1) or tokens)
    layer(torch.randn(INPUT_SHAPE))
    assert calls == [1]


def test_swapped_dropout_uses_kernel(capsys):
    dropout, ones = vgkern.swap(nn.Dropout(0.25)), torch.ones(100, 100, requires_grad=True)
    assert "also swapped 1 nn.Dropout" in capsys.readouterr().out
    with record_op_names() as op_names:
        output = dropout(ones)
    assert op_names == ["dropout_forward"]
    torch.testing.assert_close(output.unique(), torch.tensor([0, 4 / 3]))
    assert abs(output.mean() - 1) < 0.03
    assert torch.equal(torch.autograd.grad(output.sum(), ones)[0], output)
    assert dropout.eval()(ones) is ones
    assert type(pickle.loads(pickle.dumps(dropout))) is fused_dropout.Dropout
    assert type(vgkern.unswap(dropout)) is nn.Dropout


def test_swapped_dropout_supports_strides_float64_vmap_and_inplace():
    dropout, x = vgkern.swap(nn.Dropout(0.5), verbose=False), torch.ones(2, 100, 100)
    assert dropout(x.mT).stride() == x.mT.stride()
    assert dropout(x.double()).dtype == torch.float64
    assert not torch.equal(*torch.vmap(dropout, randomness="different")(x))
    assert vgkern.swap(nn.Dropout(0.5, inplace=True), verbose=False)(x) is x


@pytest.mark.parametrize("cls, call_count", [(nn.Dropout, 3), (nn.LayerNorm, 2), (nn.TransformerEncoderLayer, 1)])
def test_patched_torch_class_runs(cls, call_count, monkeypatch):
    layer, calls, original_forward = vgkern.swap(make_encoder_layer(), verbose=False), [], cls.forward
    monkeypatch.setattr(
        cls, "forward", functools.wraps(original_forward)(lambda *args: calls.append(1) or original_forward(*args))
    )
    layer(torch.randn(INPUT_SHAPE))
    assert len(calls) == call_count


def test_replaced_attention_receives_float_masks():
    layer, masks = vgkern.swap(make_encoder_layer(), verbose=False), []
    layer.self_attn = nn.MultiheadAttention(EMBED_DIM, 2)
    layer.self_attn.register_forward_pre_hook(
        lambda _, args, kwargs: masks.append(kwargs["attn_mask"]), with_kwargs=True
    )
    layer(torch.randn(INPUT_SHAPE), torch.ones(40, 40).bool().triu(1))
    assert masks[0].dtype == torch.float32


class ResidualModel(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.attention, self.dropout = nn.MultiheadAttention(EMBED_DIM, 2, **options), nn.Dropout(0.5)
        self.encoder = make_encoder_layer(0.0, **options)
        self.decoder = nn.TransformerDecoderLayer(EMBED_DIM, 2, EMBED_DIM, 0.0, **options)

    def forward(self, x):
        x = self.dropout(x) * 1
        x += self.attention(x, x, x)[0]
        x += self.encoder(x)
        x += self.decoder(x, x)
        return x


def test_fx_traces_swapped_modules_as_leaves():
    baseline, x = ResidualModel(), torch.randn(INPUT_SHAPE)
    traced_model = torch.fx.symbolic_trace(vgkern.swap(copy.deepcopy(baseline), verbose=False))
    assert not torch.equal(traced_model(x), traced_model(x))
    torch.testing.assert_close(traced_model.eval()(x), baseline.eval()(x))


@pytest.mark.parametrize("batch_first, is_frozen", [(True, False), (False, True)])
def test_in_place_residual_matches_torch(batch_first, is_frozen):
    baseline, x = ResidualModel(batch_first=batch_first).eval().requires_grad_(not is_frozen), torch.randn(INPUT_SHAPE)
    fused = vgkern.swap(copy.deepcopy(baseline), verbose=False)
    torch.testing.assert_close(compute_outputs_and_grads(fused, [x], x), compute_outputs_and_grads(baseline, [x], x))
