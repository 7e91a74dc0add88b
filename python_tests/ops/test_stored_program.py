"""A program that vgkern 0.1.0 exported with torch 2.11 still loads and runs, so the forward ops' schemas are stable."""

from pathlib import Path

import torch

import vgkern

PROGRAM_PATH = Path(__file__).with_name("exported-0.1.0.pt2")


class EveryForwardOp(torch.nn.Module):
    """The module that was exported to PROGRAM_PATH."""

    def __init__(self):
        super().__init__()
        self.matcher = vgkern.nn.HungarianMatcher()

    def forward(self, tokens, spans, windows, padding):
        qkv = tokens, tokens, tokens
        labels = {"span_labels": [{"spans": spans[0]}]}
        return (
            vgkern.attention(*qkv, dropout_p=0.25, key_padding_mask=padding, window_size=(1, 2)),
            *vgkern.co_attention(qkv, qkv, y_padding_mask=padding),
            *vgkern.proposal_attention(*qkv, windows),
            vgkern.positionwise_attention_loss(tokens, windows, from_logits=True),
            vgkern.activation_dropout(tokens, 0.25, "gelu"),
            vgkern.dropout_add_layer_norm(tokens, tokens, None, None, 0.25),
            vgkern.span_loss(spans, spans.flip(1), valid=~padding),
            *vgkern.set_loss(spans[None], spans[None], spans.flip(2), ~padding),
            vgkern.assign(tokens[0]),
            vgkern.nms_1d(spans[0], tokens[0, 0, 0], 0.3),
            *self.matcher({"pred_spans": spans.flip(2), "pred_logits": spans}, labels)[0],
        )


def make_inputs():
    tokens, spans = torch.randn(1, 2, 4, 4), torch.rand(1, 4, 2).sort().values
    return tokens, spans, torch.tensor([[[0, 2], [1, 4], [0, 0], [3, 4]]]), torch.tensor([[False, False, True, False]])


def compute_outputs_and_grads(module, tokens, spans, *other_inputs):
    torch.manual_seed(1)
    leaves = tokens.clone().requires_grad_(), spans.clone().requires_grad_()
    outputs = module(*leaves, *other_inputs)
    return outputs, torch.autograd.grad(sum(output.sin().sum() for output in outputs), leaves)


def test_stored_program_matches_eager():
    inputs = make_inputs()
    expected = compute_outputs_and_grads(EveryForwardOp(), *inputs)  # this imports the ops, which registers them
    program = torch.export.load(PROGRAM_PATH)
    op_names = {str(node.target).split(".")[1] for node in program.graph.nodes if "vgkern" in str(node.target)}
    assert op_names == {
        *(f"{op}_forward" for op in ("attention", "attention_loss", "dropout", "add_norm", "span", "set_loss")),
        *("assign", "nms", "pair_spans"),
    }
    torch.testing.assert_close(compute_outputs_and_grads(program.module(), *inputs), expected)
