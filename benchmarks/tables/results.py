"""Load the files in benchmarks/results/."""

import json
import re
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
RESULTS_DIRECTORY = ROOT / "benchmarks" / "results"

type ResultsFile = dict[str, Any]


def load_results(pattern: str) -> list[ResultsFile]:
    """Return the files that match the glob `pattern`, each with its stem under "name"."""
    return [json.loads(path.read_text()) | {"name": path.stem} for path in sorted(RESULTS_DIRECTORY.glob(pattern))]


def load_machine_results(prefix: str, device_type: str) -> list[ResultsFile]:
    """Return every machine's `prefix`*.json files that were measured on `device_type`, "cpu" or "cuda"."""
    return [
        results_file
        for results_file in load_results(f"*/{prefix}*.json")
        if is_gpu_file(results_file) == (device_type == "cuda")
    ]


def is_gpu_file(results_file: ResultsFile) -> bool:
    return "host" in results_file


def format_processor(device_name: str) -> str:
    return re.sub(r"\((R|TM)\)", "", device_name.split(",")[0])


def format_machine(results_file: ResultsFile) -> str:
    return ", ".join(
        filter(None, [format_processor(results_file["device"]), results_file["dtype"], results_file.get("setup")])
    )
