"""The `vgkern demo` command."""

import argparse
import statistics
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from vgkern import environment
from vgkern.cli import options
from vgkern.data.output_files import print_output
from vgkern.data.synthetic import generate_dataset
from vgkern.ops.attention.api import attention
from vgkern.ops.spans import reference
from vgkern.ops.spans.api import span_loss
from vgkern.timing import run_benchmark
from vgkern.training import metrics
from vgkern.training.baselines import LocationPrior
from vgkern.training.distributed import DistributedContext, init_distributed_context
from vgkern.training.evaluation import predict_spans_in_seconds, score_baselines
from vgkern.training.loop import Trainer
from vgkern.training.model_wrapper import make_grounding_model
from vgkern.training.run import open_progress_bar
from vgkern.training.settings import PRESETS

TRAINING_VIDEO_COUNT, HELD_OUT_VIDEO_COUNT = 1500, 200


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--epochs", type=int, default=8, help="number of training epochs (default: 8)")
    options.add_device_flag(parser)


def run_command(arguments: argparse.Namespace) -> None:
    with init_distributed_context(arguments.device, num_workers=0) as context:
        _train_model(arguments.epochs, context)
        print_output(f"\nOn {environment.get_device_name(context.device)}:")
        for op_family, backend_name in environment.get_backend_names(context.device).items():
            print_output(f"  backend of {op_family}: {backend_name}")
        _time_kernels(context.device)


def _train_model(epoch_count: int, context: DistributedContext) -> None:
    settings = PRESETS["vigt-small"].apply_changes({"epochs": epoch_count}, "flags")
    annotations, features, vocabulary = generate_dataset(TRAINING_VIDEO_COUNT + HELD_OUT_VIDEO_COUNT)
    held_out_video_ids = set(list(features)[TRAINING_VIDEO_COUNT:])
    train_annotations = [record for record in annotations if record.video_id not in held_out_video_ids]
    held_out_annotations = annotations[len(train_annotations) :]
    print_output(
        f"Training a small ViGT on {len(train_annotations)} sentences, such as {train_annotations[0].sentence!r}."
    )
    print_output("The clips and sentences are synthetic, so the scores show only that the model learns.")
    torch.manual_seed(settings.seed)
    grounding_model = make_grounding_model(settings, features[train_annotations[0].video_id].shape[1], vocabulary)
    trainer = Trainer(grounding_model, train_annotations, features, context)
    with open_progress_bar(trainer) as update_progress:
        for _ in range(settings.epochs):
            trainer.train_epoch(update_progress)
    scores = metrics.score_spans(
        held_out_annotations, predict_spans_in_seconds(grounding_model, held_out_annotations, features, context)
    )
    print_output(f"\nScores on {len(held_out_annotations)} sentences of held-out videos:")
    print_output(
        metrics.format_table(
            {
                "model": scores,
                **score_baselines(
                    grounding_model, LocationPrior.fit(train_annotations), held_out_annotations, features, context
                ),
            }
        )
    )


def _time_kernels(device: torch.device) -> None:
    query, key, value = qkv = [
        torch.randn(32, 161, 8, 64, device=device).transpose(1, 2).requires_grad_() for _ in range(3)
    ]
    key_padding_mask = torch.arange(161, device=device) >= torch.randint(135, 162, (32, 1), device=device)
    attn_mask = ~key_padding_mask[:, None, None]
    pred, target = torch.rand(2, 100, 2, device=device).sort().values.unbind()
    pred.requires_grad_()

    print_output(f"\n{'Forward + backward in float32, measured now:':<46}{'vgkern':>10}{'torch':>10}")
    _print_timings(
        "attention, 32 x 8 x 161 x 64, dropout 0.1",
        lambda: attention(query, key, value, dropout_p=0.1, key_padding_mask=key_padding_mask),
        lambda: F.scaled_dot_product_attention(query, key, value, attn_mask, 0.1),
        qkv,
    )
    _print_timings(
        "attention, 32 x 8 x 161 x 64, no dropout",
        lambda: attention(query, key, value, key_padding_mask=key_padding_mask),
        lambda: F.scaled_dot_product_attention(query, key, value, attn_mask),
        qkv,
    )
    _print_timings(
        "span_loss, 100 spans",
        lambda: span_loss(pred, target),
        lambda: reference.compute_baseline_span_loss(pred, target),
        [pred],
    )


def _print_timings(
    label: str, vgkern_forward: Callable[[], Tensor], torch_forward: Callable[[], Tensor], inputs: list[Tensor]
) -> None:
    grad_output = torch.randn_like(vgkern_forward())
    providers = {
        "vgkern": lambda: torch.autograd.grad(vgkern_forward(), inputs, grad_output),
        "torch": lambda: torch.autograd.grad(torch_forward(), inputs, grad_output),
    }
    vgkern_seconds, torch_seconds = (
        statistics.median(times) for times in run_benchmark(providers, grad_output.device, round_count=5).values()
    )
    speedup = torch_seconds / vgkern_seconds
    print_output(f"  {label:<44}{vgkern_seconds * 1e3:7.2f} ms{torch_seconds * 1e3:7.2f} ms{speedup:7.1f}x")
