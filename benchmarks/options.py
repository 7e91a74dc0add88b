"""The command-line options that `benchmarks` and `benchmarks.published` share."""

import argparse
from pathlib import Path

import torch

DEFAULT_ROUNDS = 9


def add_common_options(parser: argparse.ArgumentParser) -> None:
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=torch.device, default=default_device, help=f"default: {default_device}")
    parser.add_argument("--rounds", type=int, help=f"timing rounds (default: {DEFAULT_ROUNDS}); 0 only checks results")
    parser.add_argument(
        "--tuned",
        dest="fast_mkl_malloc",
        action="store_true",
        help="on a CPU, enable MKL's fastest code on AMD processors, and make malloc retain freed memory",
    )
    parser.add_argument("--out", type=Path, metavar="FILE", help="write the results to this JSON file")
