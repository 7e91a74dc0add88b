"""Whole-model pickles of swapped models from an earlier release.

swapped-0.1.0.pt was written by vgkern 0.1.0 on torch 2.11. It is a dict with two swapped copies of make_model():
"default", and "no_weights" with need_weights=False.
"""

from pathlib import Path

import pytest
import torch
from torch import nn

import vgkern
from python_tests.utils import third_party
from python_tests.utils.profiling import record_op_names

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
ATTENTION_NAMES = "attention", "subclass", "copy", "dummy_token"


def make_model():
    return nn.ModuleDict(
        {
            "attention": nn.MultiheadAttention(16, 2),
            "subclass": third_party.AttentionSubclass(),
            "copy": third_party.UnprojectedAttention(vdim=16),
            "dummy_token": third_party.DummyTokenAttention(vdim=16),
            "encoder": nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 4, batch_first=True), 1),
            "decoder_layer": nn.TransformerDecoderLayer(16, 2, 4),
            "dropout": nn.Dropout(),
            "prelu": nn.PReLU(),
            "context_query": third_party.TrilinearAttention(16),
            "matcher": third_party.ScipyMatcher(),
        }
    ).eval()


def load_models(name):
    """Return the stored swapped model and an unswapped model with the same parameters."""
    stored_model = torch.load(Path(__file__).with_name("swapped-0.1.0.pt"), weights_only=False)[name]
    baseline = make_model()
    baseline.load_state_dict(stored_model.state_dict())
    return stored_model, baseline


def compute_outputs(model):
    torch.manual_seed(1)
    x, spans = torch.randn(3, 5, 16), torch.rand(3, 5, 2)
    valid_mask = torch.arange(5) < torch.tensor([[5], [2], [4]])
    return {
        **{name: model[name](x, x, x) for name in ATTENTION_NAMES},
        "encoder": model.encoder(x, src_key_padding_mask=~valid_mask),
        "decoder_layer": model.decoder_layer(x, x),
        "dropout": model.dropout(x),
        "prelu": model.prelu(x),
        "context_query": model.context_query(x, x, valid_mask, valid_mask),
        "matcher": model.matcher(
            {"pred_spans": spans, "pred_logits": x[..., :2]}, {"span_labels": [{"spans": torch.rand(2, 2)}] * 3}
        ),
    }


@pytest.mark.parametrize("name", ["default", "no_weights"])
def test_stored_model_runs_kernels_and_matches_unswapped_model(name):
    stored_model, baseline = load_models(name)
    with record_op_names() as op_names:
        actual = compute_outputs(stored_model)
    expected = compute_outputs(baseline)
    if name == "no_weights":
        expected |= {key: (expected[key][0], None) for key in ("attention", "subclass", "copy")}
    torch.testing.assert_close(actual, expected)
    assert (op_names.count("attention_forward"), op_names.count("pair_spans")) == (10, 1)


@pytest.mark.parametrize("name", ["default", "no_weights"])
def test_unswap_restores_stored_model(name):
    stored_model, baseline = load_models(name)
    for actual, expected in zip(vgkern.unswap(stored_model).modules(), baseline.modules(), strict=True):
        assert type(actual) is type(expected)
        assert not actual._forward_pre_hooks
        assert not [key for key in vars(actual).keys() - vars(expected).keys() if not key.startswith("_")]
    with torch.no_grad():
        torch.testing.assert_close(compute_outputs(stored_model), compute_outputs(baseline), rtol=0, atol=0)


def test_swapping_stored_model_again_restores_nested_tensor_path():
    stored_model, baseline = load_models("default")
    with torch.no_grad():
        torch.testing.assert_close(compute_outputs(vgkern.swap(stored_model, verbose=False)), compute_outputs(baseline))
