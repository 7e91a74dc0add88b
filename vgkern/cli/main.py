"""The entry point. It imports only the selected subcommand, so that `vgkern --help` does not import torch."""

import argparse
import importlib
import sys
from collections.abc import Sequence

COMMANDS = {
    "demo": "train a small model on synthetic data and time the kernels; requires no download",
    "check": "show the build and compare every kernel with the reference on this machine",
    "tune": "verify and time the attention kernels' configurations on your GPU, and store the fastest",
    "train": "train ViGT or PRVG on your annotations and features",
    "eval": "score a checkpoint, compare it with simple baselines, and write its predictions",
    "score": "score a predictions file from any model",
    "predict": "predict the start and end time of each sentence in one video",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser("vgkern", description="Fused kernels and reference models for video grounding.")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if argv and argv[0] == name:
            command = importlib.import_module(f"vgkern.cli.{name}")
            command.add_arguments(subparser)
    arguments = parser.parse_args(argv)

    from vgkern.data.files import InputError

    try:
        return command.run_command(arguments) or 0
    except (InputError, OSError) as error:
        print(f"vgkern {argv[0]}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"vgkern {argv[0]}: interrupted", file=sys.stderr)
        return 130
