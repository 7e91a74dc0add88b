"""Install, benchmark, test and sanitize on a GPU machine with no network, within a time limit.

    python -m tools.gpu_check [--out gpu-report] [--minutes 9] [--published DIRECTORY]

Timings come first, and are written to results/ in the layout of benchmarks/results/<machine>/. Each step writes its
log as it runs, and summary.json is rewritten as steps end. A step that fails or times out does not stop the others.
With no GPU, the same steps run on the CPU with small shapes.
This file imports only the standard library, since nothing is installed yet.
"""

import argparse
import contextlib
import itertools
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tools.exclusive import REGISTRY_VARIABLE, lock_registry, signal_other_groups

ROOT = Path(__file__).resolve().parents[1]
SANITIZERS = ("memcheck", "racecheck", "synccheck")
DTYPES = ("float32", "bfloat16")
GPU_BYTES_PER_STEP = 4 * 2**30


class Step(NamedTuple):
    name: str
    command: Sequence[str]
    environment: Mapping[str, str] = {}
    results_file: str | None = None  # the file in results/ that receives the rows that the step writes to --out


class Benchmark(NamedTuple):
    suite: str
    small_shape: str  # replaces the papers' shapes when there is no GPU
    modes: Sequence[str] = ("",)  # regular expressions; each gets a process
    dtypes: Sequence[str] = DTYPES
    results_prefix: str = "papers"
    options: Sequence[str] = ()


BENCHMARKS = [
    Benchmark("attention", "2x2x9x40x16", (r"dropout 0\.1$", r"dropout 0\.125", "backward$", "forward$")),
    Benchmark("multihead", "2x2x9x16"),
    Benchmark("co_attention", "2x2x9x5x16"),
    Benchmark("models", "2x8", ("training",), results_prefix="models-eager", options=("--no-compile",)),
    Benchmark("set_loss", "2x6x4x5", dtypes=("float32",)),
    Benchmark("span_loss", "10", dtypes=("float32",)),
    Benchmark("attention_loss", "2x2x3x20", ("proposal",)),
    Benchmark("proposal_attention", "2x2x3x20x16", ("dropout",)),
    Benchmark("swap", "2x2x9x16", ("training",)),
    Benchmark("host", "2x2x8x16", dtypes=("float32",), results_prefix="host"),
]
# Full steps in graph replay take minutes to compile, so they continue while the tests run.
COMPILED_BENCHMARKS = [Benchmark("models", "2x8", ("vigt training", "prvg training"), results_prefix="models")]

PUBLISHED_MODELS = ("Moment-DETR", "QD-DETR")


class Runner:
    def __init__(self, output_directory: Path, registry: Path, timeout: float) -> None:
        self.output_directory, self.registry = output_directory, registry
        self.start_time = time.monotonic()
        self.deadline = self.start_time + timeout
        self.outcomes: dict[str, dict[str, str | int]] = {}
        self._lock = threading.Lock()

    def run_steps(self, steps: Sequence[Step], worker_count: int = 1) -> None:
        with ThreadPoolExecutor(worker_count) as pool:
            list(pool.map(self._run_step, steps))

    def _run_step(self, step: Step) -> None:
        start_time = time.monotonic()
        log_path = self.output_directory / "logs" / f"{re.sub(r'[^\w.]+', '-', step.name).strip('-')}.log"
        log_path.parent.mkdir(exist_ok=True)
        rows_path = log_path.with_suffix(".json")
        command = [*step.command, f"--out={rows_path}"] if step.results_file else step.command
        outcome = self._run_command(command, step.environment, log_path)
        end_time = time.monotonic()
        with self._lock:
            if step.results_file and rows_path.exists():
                merge_results(rows_path, self.output_directory / "results" / step.results_file)
            self.outcomes[step.name] = {
                "outcome": outcome,
                "seconds": round(end_time - start_time),
                "ended_at": round(end_time - self.start_time),
                "log": log_path.name,
            }
            (self.output_directory / "summary.json").write_text(json.dumps(self.outcomes, indent=1) + "\n")
            print(f"{end_time - self.start_time:4.0f} s  {step.name}: {outcome}", flush=True)

    def _run_command(self, command: Sequence[str], variables: Mapping[str, str], log_path: Path) -> str:
        environment = {
            **os.environ,
            "PYTHONUNBUFFERED": "1",
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            REGISTRY_VARIABLE: str(self.registry),
            **variables,
        }
        with log_path.open("w") as log:
            print(f"$ {shlex.join(command)}", file=log, flush=True)
            try:
                with lock_registry(self.registry):
                    process = subprocess.Popen(
                        command, stdout=log, stderr=log, cwd=ROOT, env=environment, process_group=0
                    )
                    (self.registry / str(process.pid)).touch()
            except OSError as error:
                return f"failed to start: {error}"
        try:
            return "passed" if process.wait(max(self.deadline - time.monotonic(), 0)) == 0 else "failed"
        except subprocess.TimeoutExpired:
            return "timed out"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with lock_registry(self.registry):
                (self.registry / str(process.pid)).unlink()
                signal_other_groups(self.registry, signal.SIGCONT)  # the step may have exited while timing


def merge_results(source: Path, destination: Path) -> None:
    """Move the rows of the results file `source` to the end of `destination`."""
    results = json.loads(source.read_text())
    if destination.exists():
        results["rows"] = json.loads(destination.read_text())["rows"] + results["rows"]
    results["rows"].sort(key=lambda row: (row.get("suite", ""), row["mode"]))
    destination.parent.mkdir(exist_ok=True)
    destination.write_text(json.dumps(results, indent=1) + "\n")
    source.unlink()


def make_module_command(*arguments: str) -> list[str]:
    return [sys.executable, "-m", *arguments]


def make_benchmark_steps(benchmarks: Sequence[Benchmark], has_gpu: bool) -> list[Step]:
    steps = []
    for benchmark in benchmarks:
        options = [*benchmark.options, *([] if has_gpu else [f"--shape={benchmark.small_shape}", "--no-compile"])]
        for mode, dtype in itertools.product(benchmark.modes, benchmark.dtypes):
            command = ["benchmarks", benchmark.suite, f"--mode={mode}", f"--dtype={dtype}", "--rounds=5", *options]
            steps.append(
                Step(
                    name=" ".join(filter(None, [benchmark.suite, mode, dtype, *benchmark.options])),
                    command=make_module_command(*command),
                    environment={"TORCHINDUCTOR_COMPILE_THREADS": "1"},  # the steps already use every core
                    results_file=f"{benchmark.results_prefix}-{dtype}.json",
                )
            )
    return steps


def make_published_steps(directory: Path | None, options: Sequence[str], results_file: str) -> list[Step]:
    """Return one step of benchmarks.published for each of PUBLISHED_MODELS, or none if `directory` is None."""
    return [
        Step(
            name=" ".join([Path(results_file).stem, model]),
            command=make_module_command("benchmarks.published", str(directory), f"--model={model}", *options),
            environment={"TORCHINDUCTOR_COMPILE_THREADS": "4"},
            results_file=results_file,
        )
        for model in (PUBLISHED_MODELS if directory else ())
    ]


def make_test_steps(has_gpu: bool, core_count: int) -> list[Step]:
    selection = ["-m", "not slow", "-k", "not (cpu-avx or cpu-portable or reference-cpu)"]  # CI tests the CPU builds
    pytest_command = make_module_command("pytest", "-v", "--tb=short", f"-n{max(core_count - 4, 2)}", *selection)
    test_step = Step("tests", pytest_command, {"VGKERN_REPORT_FAILURES_AT_ONCE": "1"})
    self_check_command = make_module_command("vgkern", "check", "--device", "cuda" if has_gpu else "cpu")
    if not has_gpu:
        return [test_step, Step("vgkern check", self_check_command)]
    sanitizer = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    kernel_filters = [
        f"--kernel-name=kns={name}" for name in ("vgkern", "attention_", "add_norm_", "activation_dropout")
    ]
    # Without torch's caching allocator, an access out of bounds is also outside its allocation.
    environment = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return [test_step] + [
        Step(
            tool, [sanitizer, f"--tool={tool}", "--error-exitcode=1", *kernel_filters, *self_check_command], environment
        )
        for tool in SANITIZERS
    ]


def get_gpu_bytes() -> int:
    """Return the memory size of torch's GPU, or 0 if it has none."""
    script = "import torch; print(torch.cuda.mem_get_info()[1] if torch.cuda.is_available() else 0)"
    return int(subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, check=True).stdout)


def main() -> int:
    parser = argparse.ArgumentParser("python -m tools.gpu_check", description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default="gpu-report", help="the output directory")
    parser.add_argument("--minutes", type=float, default=9, help="the time limit (default: 9)")
    parser.add_argument(
        "--published",
        type=lambda path: Path(path).resolve(),
        metavar="DIRECTORY",
        help=f"also time {' and '.join(PUBLISHED_MODELS)}, from their clones in this directory",
    )
    arguments = parser.parse_args()
    if arguments.published and not arguments.published.is_dir():
        parser.error(f"--published={arguments.published} is not a directory")
    output_directory = arguments.out.resolve()
    output_directory.mkdir(parents=True, exist_ok=True)
    if (output_directory / "summary.json").exists():
        parser.error(f"--out={output_directory} already has a report; expected a new or empty directory")

    with tempfile.TemporaryDirectory() as registry, ThreadPoolExecutor(2) as background_pool:
        runner = Runner(output_directory, Path(registry), timeout=60 * arguments.minutes - 5)
        gpu_bytes, core_count = get_gpu_bytes(), len(os.sched_getaffinity(0))
        has_gpu = gpu_bytes > 0
        worker_count = max(min(core_count, gpu_bytes // GPU_BYTES_PER_STEP) if has_gpu else core_count, 1)
        install_command = make_module_command("pip", "install", "--no-index", "--no-build-isolation", "-e", ".")
        runner.run_steps([Step("install", install_command, {"CUDAARCHS": "native" if has_gpu else "90"})])
        compiled_options = ["--rounds=7", "--compile"] if has_gpu else ["--rounds=1"]
        published_steps = make_published_steps(arguments.published, compiled_options, "published.json")
        published_run = background_pool.submit(runner.run_steps, published_steps, len(PUBLISHED_MODELS))
        eager_steps = make_published_steps(arguments.published, ["--rounds=5"], "published-eager.json")
        runner.run_steps(eager_steps + make_benchmark_steps(BENCHMARKS, has_gpu), worker_count)
        compiled_steps = make_benchmark_steps(COMPILED_BENCHMARKS, has_gpu) if has_gpu else []
        compiled_run = background_pool.submit(runner.run_steps, compiled_steps, max(worker_count // 4, 1))
        runner.run_steps(make_test_steps(has_gpu, core_count), max(worker_count // 4, 1))
        compiled_run.result()
        published_run.result()
    return any(step["outcome"] != "passed" for step in runner.outcomes.values())


if __name__ == "__main__":
    sys.exit(main())
