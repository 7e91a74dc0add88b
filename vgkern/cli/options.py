"""Command-line flags shared by several commands."""

import argparse
from typing import Any


def add_device_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="cpu, cuda or cuda:N (default: a GPU if available)")


def add_workers_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--workers", type=int, help="DataLoader worker processes (default: 0 on a CPU, up to 8 for a GPU)"
    )


def add_durations_flag(parser: argparse.ArgumentParser | argparse._ArgumentGroup) -> None:
    parser.add_argument(
        "--durations",
        nargs="+",
        metavar="FILE",
        help="video durations, for annotations that lack them: a CSV file with id and length columns, or JSON",
    )


def add_feature_flags(
    parser: argparse.ArgumentParser | argparse._ArgumentGroup,
    required: bool = False,
    help_text: str = "clip features: an HDF5, .npz or .pt file of all videos, or a directory with one file per video",
    is_single_value: bool = False,
) -> None:
    """Add --features and --feature-key.

    With `is_single_value`, each occurrence takes one value, so it does not consume the positional arguments after it.
    """
    action_options: dict[str, Any] = {"action": "append"} if is_single_value else {"action": "extend", "nargs": "+"}
    parser.add_argument(
        "--features",
        metavar="PATH",
        required=required,
        help=f"{help_text}; repeat the flag to concatenate features, such as SlowFast and CLIP",
        **action_options,
    )
    parser.add_argument(
        "--feature-key",
        metavar="NAME",
        help="the array to read if a video has several, such as c3d_features; one name, or one per --features",
        **action_options,
    )


def add_checkpoint_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--checkpoint",
        metavar="PATH",
        required=True,
        help="a run directory (its last epoch is used), or a file such as runs/prvg/best.pt",
    )
    parser.add_argument(
        "--glove",
        metavar="FILE",
        help="the GloVe file used in training, if it has moved; out-of-vocabulary words are looked up in it",
    )


def add_scoring_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--annotations", metavar="FILE", required=True, help="the queries and their ground-truth spans")
    parser.add_argument(
        "--subset", metavar="NAME", help="the subset to use if the file has several, such as validation"
    )
    add_durations_flag(parser)
    parser.add_argument(
        "--inclusive",
        action="store_true",
        help="count IoU >= threshold as a hit, as Moment-DETR does (default: IoU > threshold)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
