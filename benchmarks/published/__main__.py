"""Time a training step of each published model that has a clone in a directory, with and without vgkern."""

import argparse
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from benchmarks import fast_mkl_malloc, report
from benchmarks.options import DEFAULT_ROUNDS, add_common_options
from benchmarks.published.measure import measure_workload
from benchmarks.published.providers import PROVIDERS, Provider
from benchmarks.published.repositories import REPOSITORIES, activate_clone, get_commit


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """Parse `argv`, and add `clones` (paths by model name) and `providers` to the result."""
    sources = ", ".join(f"{source.github_path} (tested at {source.tested_commit})" for source in REPOSITORIES.values())
    parser = argparse.ArgumentParser("python -m benchmarks.published", description=__doc__)
    parser.add_argument("directory", type=Path, help=f"contains clones, whose code is run, of GitHub's {sources}")
    parser.add_argument("--model", choices=REPOSITORIES, action="append", help="repeatable (default: every clone)")
    parser.add_argument(
        "--provider",
        choices=PROVIDERS,
        action="append",
        help="repeatable: the unmodified model, vgkern.swap, torch.compile with vgkern's backend, or torch.compile "
        "alone (default: published and swap)",
    )
    parser.add_argument("--compile", action="store_true", help="add the providers backend and compile")
    add_common_options(parser)
    arguments = parser.parse_args(argv)

    github_paths = {name: REPOSITORIES[name].github_path for name in arguments.model or REPOSITORIES}
    clones = {name: arguments.directory / Path(path).name for name, path in github_paths.items()}
    arguments.clones = {name: clone.resolve() for name, clone in clones.items() if clone.is_dir()}
    missing_repositories = [path for name, path in github_paths.items() if name not in arguments.clones]
    if missing_repositories and (arguments.model or not arguments.clones):
        parser.error(f"directory={arguments.directory} contains no clone of {', '.join(missing_repositories)}")
    provider_keys = arguments.provider or ["published", "swap"]
    arguments.providers = [
        provider
        for key, provider in PROVIDERS.items()
        if key in provider_keys or (arguments.compile and provider.is_compiled)
    ]
    return arguments


def measure_clone(
    name: str, clone: Path, providers: Sequence[Provider], device: torch.device, rounds: int
) -> Iterator[report.Row]:
    """Yield the model's row as it grows. After an error, the last row has "failure" and keeps its measurements."""
    row: report.Row = {"label": name, "mode": "setup"}
    torch.manual_seed(0)
    try:
        if commit := get_commit(clone):
            row["commit"] = commit
        with activate_clone(clone, device):
            workload = REPOSITORIES[name].build_workload(device)
            row["mode"] = workload.batch_description
            for measurements in measure_workload(workload, providers, device, rounds):
                row = {key: row[key] for key in ("label", "mode", "commit") if key in row} | measurements
                yield row
    except Exception as error:
        traceback.print_exc()
        yield row | {"failure": repr(error)}


def main(argv: Sequence[str]) -> int:
    arguments = parse_arguments(argv)
    if arguments.fast_mkl_malloc and not fast_mkl_malloc.is_enabled():
        return fast_mkl_malloc.run_module("benchmarks.published", argv)
    rounds = DEFAULT_ROUNDS if arguments.rounds is None else arguments.rounds
    header = report.make_header(arguments.device, torch.float32)
    rows: dict[str, report.Row] = {}
    for name, clone in arguments.clones.items():
        for row in measure_clone(name, clone, arguments.providers, arguments.device, rounds):
            rows[name] = row
            if arguments.out:
                report.save_results(arguments.out, header, list(rows.values()))
        print(report.format_row(rows[name]), flush=True)
    return any("failure" in row or row["skipped"] for row in rows.values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
