"""attn_implementation="vgkern" gives the results of "eager", with padding, causal masks and position biases."""

import sys

import pytest
import torch

import vgkern

CONFIGS = {
    "distilbert": {"dim": 16, "hidden_dim": 16, "n_heads": 2, "n_layers": 1},
    "llama": {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_hidden_layers": 1,
    },
    "t5": {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_heads": 2, "num_layers": 1},
}


def build_model(model_type, implementation):
    transformers = pytest.importorskip("transformers")
    vgkern.register_transformers()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, vocab_size=20, initializer_range=0.3, **CONFIGS[model_type])
    return transformers.AutoModel.from_config(config, attn_implementation=implementation).eval()


@pytest.mark.parametrize("has_padding", [False, True])
@pytest.mark.parametrize("model_type", CONFIGS)
def test_matches_eager(model_type, has_padding):
    inputs = {"input_ids": torch.randint(20, (2, 6))}
    if has_padding:
        inputs["attention_mask"] = torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 0]])
    if model_type == "t5":
        inputs["decoder_input_ids"] = torch.randint(20, (2, 4))
    results = {}
    for implementation in "vgkern", "eager":
        model = build_model(model_type, implementation)
        with torch.profiler.profile() as profile:
            output = model(**inputs).last_hidden_state
        assert any("vgkern::attention" in event.name for event in profile.events()) == (implementation == "vgkern")
        results[implementation] = output, torch.autograd.grad(output.sin().mean(), list(model.parameters()))
    torch.testing.assert_close(results["vgkern"], results["eager"])


def test_output_attentions_is_rejected():
    with pytest.raises(ValueError, match="does not support output_attentions"):
        build_model("distilbert", "vgkern")(torch.ones(1, 3, dtype=torch.long), output_attentions=True)


def test_missing_transformers_is_reported(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match="pip install -U transformers"):
        vgkern.register_transformers()
