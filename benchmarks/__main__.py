"""Run the suites. Each row is printed and saved immediately, and a failed case does not stop the others."""

import argparse
import importlib
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from benchmarks import fast_mkl_malloc, quick, report, roofline
from benchmarks.case import BenchmarkConfig, Shape
from benchmarks.measure import measure_case
from benchmarks.options import DEFAULT_ROUNDS, add_common_options

SUITES = (
    "attention",
    "local_attention",
    "co_attention",
    "proposal_attention",
    "attention_loss",
    "span_loss",
    "span_overlaps",
    "assign",
    "set_loss",
    "nms",
    "multihead",
    "swap",
    "dropout_norm",
    "co_attention_module",
    "proposal_module",
    "context_query",
    "models",
    "loading",
    "host",
)
SUITE_ALIASES = {"glue": "dropout_norm"}
SUITE_MODULES: dict[str, str] = {}  # for the suites whose module has another name


def parse_shape(text: str) -> Shape:
    sizes = text.lower().replace(",", "x").split("x")
    if not all(size.isdigit() for size in sizes):
        raise argparse.ArgumentTypeError(f"expected sizes joined by x, such as 32x8x128x128x64; got {text!r}")
    return tuple(map(int, sizes))


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Time vgkern against its baselines.")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--quick", action="store_true", help="run a few cases, and print a summary table")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="default: bfloat16 on a GPU")
    parser.add_argument(
        "--shape", type=parse_shape, action="append", default=[], help="a custom shape; needs one SUITE"
    )
    parser.add_argument("--wide", action="store_true", help="run a sweep of shapes instead of the papers' shapes")
    parser.add_argument("--mode", default="", help="run only the modes that match this regular expression")
    parser.add_argument("--no-compile", action="store_true", help="omit the baselines that need torch.compile")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="plot the speedups to this file")
    add_common_options(parser)
    arguments = parser.parse_args(argv)
    arguments.suites = [SUITE_ALIASES.get(suite, suite) for suite in arguments.suites]
    if unknown_suites := set(arguments.suites) - set(SUITES):
        parser.error(f"got SUITE={unknown_suites.pop()!r}, expected one of {', '.join(SUITES)}")
    if arguments.shape and len(arguments.suites) != 1:
        parser.error(f"--shape requires exactly one SUITE, got {len(arguments.suites)}")
    if arguments.quick and (arguments.suites or arguments.wide):
        parser.error("--quick cannot be combined with SUITE or --wide")
    if arguments.rounds is None:
        arguments.rounds = quick.ROUNDS if arguments.quick else DEFAULT_ROUNDS
    return arguments


def run_suite(suite: str, config: BenchmarkConfig, arguments: argparse.Namespace) -> Iterator[report.Row]:
    def make_failure_row(label: str, mode: str, error: Exception) -> report.Row:
        traceback.print_exc()
        return {"label": label, "mode": mode, "failure": repr(error)}

    torch.manual_seed(0)
    try:
        module = importlib.import_module(f"benchmarks.{SUITE_MODULES.get(suite, suite)}")
        cases = module.generate_cases(config)
        for case in quick.select_cases(suite, cases) if arguments.quick else cases:
            if re.search(arguments.mode, case.mode):
                try:
                    yield getattr(module, "measure_case", measure_case)(case, config, arguments.rounds)
                except Exception as error:
                    yield make_failure_row(case.label, case.mode, error)
    except Exception as error:
        yield make_failure_row("the remaining cases", "setup", error)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse_arguments(argv)
    if arguments.fast_mkl_malloc and not fast_mkl_malloc.is_enabled():
        return fast_mkl_malloc.run_module("benchmarks", list(argv or sys.argv[1:]))
    device = arguments.device
    dtype = arguments.dtype or ("bfloat16" if device.type == "cuda" else "float32")
    config = BenchmarkConfig(
        device,
        getattr(torch, dtype),
        shapes=arguments.shape,
        use_sweep_shapes=arguments.wide,
        compile_baselines=not (arguments.no_compile or arguments.quick),
        count_launches=not arguments.quick,
    )
    header = report.make_header(device, config.dtype)
    if arguments.rounds > 0:
        flops = roofline.measure_peak_flops(device, config.dtype)
        header["roofline"] = f"{flops / 1e9:.0f} GFLOP/s, {roofline.measure_bandwidth(device) / 1e9:.0f} GB/s"
    print(", ".join(f"{name}: {value}" for name, value in header.items()), end="\n\n")

    rows: list[report.Row] = []
    for suite in quick.list_suites(device) if arguments.quick else arguments.suites or SUITES:
        for row in run_suite(suite, config, arguments):
            rows.append({"suite": suite, **row})
            print(f"{suite}: {report.format_row(row)}", flush=True)
            if arguments.out:
                report.save_results(arguments.out, header, rows)
    summary = report.format_summary(rows)
    if arguments.quick:
        print(f"\n{header['device']}; {dtype}; torch {header['torch']}\n{quick.format_table(rows)}")
    elif summary:
        print(f"\nGeometric mean of the speedup over the fastest baseline\n{summary}")
    if summary and arguments.plot:
        from benchmarks import plot

        plot.plot_speedups(arguments.plot, plot.format_title(header), rows)
    return any("failure" in row for row in rows)


if __name__ == "__main__":
    sys.exit(main())
