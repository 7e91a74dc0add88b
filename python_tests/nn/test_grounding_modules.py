"""ProposalAttention, CoAttention and the loss modules."""

import pytest
import torch

import vgkern
from benchmarks.torch_models import split_co_attention_state
from python_tests.utils.modules import assert_all_close, make_attention_pair, run_forward_backward
from python_tests.utils.profiling import record_op_names


def make_proposal_inputs(device, seqlen_q=3, num_clips=40, kv_dim=16):
    query, video = (
        torch.randn(2, length, feature_dim, device=device, requires_grad=True)
        for length, feature_dim in ((seqlen_q, 16), (num_clips, kv_dim))
    )
    windows = vgkern.spans_to_windows(torch.rand(2, seqlen_q, 2, device=device).sort().values, num_clips)
    windows[1, -1] = 0
    padding_mask = torch.zeros(2, num_clips, dtype=torch.bool, device=device)
    padding_mask[0, 5:7] = True
    return query, video, video, windows, padding_mask


@pytest.mark.parametrize("fold", [False, True])
@pytest.mark.parametrize("options", [{}, {"bias": False}, {"kdim": 10, "vdim": 10}, {"batch_first": False}], ids=str)
def test_proposal_attention_matches_torch_attention_and_loss(backend_config, fold, options):
    options = {"batch_first": True} | options
    _, baseline = make_attention_pair(backend_config.device, 16, 2, **options)
    fused = vgkern.nn.ProposalAttention(16, 2, **options, fold=fold, device=backend_config.device)
    fused.load_state_dict(baseline.state_dict())
    *tokens, windows, padding_mask = make_proposal_inputs(backend_config.device, kv_dim=options.get("kdim", 16))
    tokens = [x if options["batch_first"] else x.transpose(0, 1) for x in tokens]

    def append_loss(module, inputs, outputs):
        return outputs[0], vgkern.proposal_attention_loss(outputs[1], windows, reduction="none")

    baseline.register_forward_hook(append_loss)
    assert_all_close(
        run_forward_backward(fused, (*tokens, windows, padding_mask)),
        run_forward_backward(baseline, (*tokens, padding_mask)),
    )


def test_folding_is_exact_under_dropout(kernel_backend):
    module = vgkern.nn.ProposalAttention(16, 2, 0.4, device=kernel_backend.device)
    module.load_state_dict(make_attention_pair(kernel_backend.device, 16, 2)[1].state_dict())
    inputs = make_proposal_inputs(kernel_backend.device)
    results = []
    for module.fold in True, False:
        results.append(run_forward_backward(module, inputs))
    assert_all_close(*results)


@pytest.mark.parametrize("seqlen_q, op_name", [(8, "attention_loss_forward"), (200, "attention_forward")])
def test_folding_depends_on_query_count(seqlen_q, op_name):
    query, video = torch.randn(1, seqlen_q, 512), torch.randn(1, 256, 512)
    with record_op_names() as op_names:
        vgkern.nn.ProposalAttention(512, 8)(query, video, video, torch.tensor([0, 9]).expand(1, seqlen_q, 2))
    assert op_names[0] == op_name


def test_co_attention_matches_two_torch_modules(backend_config):
    fused = vgkern.nn.CoAttention(16, 2, device=backend_config.device)
    for parameter in fused.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    baseline = [torch.nn.MultiheadAttention(16, 2, batch_first=True, device=backend_config.device) for _ in range(2)]
    for module, state in zip(baseline, split_co_attention_state(fused.state_dict()), strict=True):
        module.load_state_dict(state)
    x, y = (torch.randn(2, length, 16, device=backend_config.device, requires_grad=True) for length in (40, 9))
    padding_mask = torch.arange(9, device=backend_config.device) >= torch.tensor(
        [[9], [4]], device=backend_config.device
    )

    def append_grads(x_output, y_output):
        return [
            x_output,
            y_output[~padding_mask],
            *torch.autograd.grad(x_output.sin().sum() + y_output[~padding_mask].sin().sum(), (x, y)),
        ]

    assert_all_close(
        append_grads(*fused(x, y, None, padding_mask)),
        append_grads(baseline[0](x, y, y, padding_mask)[0], baseline[1](y, x, x)[0]),
    )


def test_loss_modules_forward_options():
    pred, target = torch.rand(2, 9, 2)
    valid = torch.rand(9) < 0.5
    options = {"fmt": "center_width", "reduction": "none"}
    assert torch.equal(
        vgkern.nn.GIoULoss(**options)(pred, target, valid), vgkern.giou_loss_1d(pred, target, valid=valid, **options)
    )
    options |= {"l1_weight": 2, "beta": 0.1, "overlap_weight": 3, "overlap": "iou"}
    assert torch.equal(
        vgkern.nn.SpanLoss(**options)(pred, target, valid), vgkern.span_loss(pred, target, valid=valid, **options)
    )


@pytest.mark.parametrize("batch_size, num_clips, expects_folding", [(1, 8, False), (1, 256, True), (64, 16, True)])
def test_folding_accounts_for_python_overhead(batch_size, num_clips, expects_folding):
    video = torch.randn(batch_size, num_clips, 512)
    with record_op_names() as op_names:
        vgkern.nn.ProposalAttention(512, 8)(torch.randn(batch_size, 1, 512), video, video)
    assert ("attention_forward" not in op_names) == expects_folding
