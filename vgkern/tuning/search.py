"""Evaluation of candidates in subprocesses, and selection of the fastest."""

import multiprocessing
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

from vgkern.ops.attention.triton.configs import BlockConfig, ConfigPair
from vgkern.tuning.candidates import Candidate
from vgkern.tuning.evaluation import Evaluation

TIMEOUT_SECONDS = 180
MIN_SPEEDUP = 1.02  # a smaller gain over the default is within the timing noise


def run_in_subprocesses[T](
    evaluate: Callable[[T], Evaluation], tasks: Sequence[T], worker_count: int, timeout: float = TIMEOUT_SECONDS
) -> Iterator[Evaluation]:
    """Yield evaluate(task) for each task. Each runs in its own process, so a crash affects no other."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])

    def run_process(task: T) -> Evaluation:
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=_send_evaluation, args=(evaluate, task, sender), daemon=True)
        with receiver:
            with sender:
                process.start()
            try:
                if not receiver.poll(timeout):
                    return Evaluation(failure=f"timed out after {timeout} s")
                return receiver.recv()
            except EOFError:
                process.join()
                return Evaluation(failure=f"crashed with exit code {process.exitcode}")
            finally:
                process.kill()
                process.join()

    with ThreadPoolExecutor(worker_count) as pool:
        yield from pool.map(run_process, tasks)


def _send_evaluation[T](evaluate: Callable[[T], Evaluation], task: T, sender: Connection) -> None:
    try:
        evaluation = evaluate(task)
    except Exception as error:  # such as a compilation error, too little shared memory or an illegal access
        evaluation = Evaluation(failure=f"{type(error).__name__}: {' '.join(str(error).split())[-200:]}")
    sender.send(evaluation)


class Timings:
    """The evaluations of one dtype and head dimension, restricted to the shapes of one shape class."""

    def __init__(self, evaluations: Mapping[Candidate, Evaluation], shapes: Sequence[str]) -> None:
        self._microseconds = {
            (candidate.stage, candidate.config): [evaluation.microseconds[shape] for shape in shapes]
            for candidate, evaluation in evaluations.items()
            if evaluation.microseconds.keys() >= set(shapes)
        }

    def get_microseconds(self, stage: str, config: BlockConfig | None) -> float:
        """Return the geometric mean over the shapes, or inf if the candidate failed. SDPA's `config` is None."""
        return statistics.geometric_mean(self._microseconds.get((stage, config), [float("inf")]))

    def get_total_microseconds(self, pair: ConfigPair) -> float:
        return self.get_microseconds("forward", pair.forward) + self.get_microseconds("backward", pair.backward)

    def select_fastest(self, default: ConfigPair) -> ConfigPair:
        """Return the fastest forward and backward that have the same precision, unless `default` is about as fast."""
        forward_configs, backward_configs = map(self._get_configs, ConfigPair._fields)
        pairs = [
            ConfigPair(forward_config, backward_config)
            for forward_config in forward_configs
            for backward_config in backward_configs
            if forward_config.precision == backward_config.precision
        ]
        fastest_pair = min(pairs, key=self.get_total_microseconds, default=default)
        is_faster = self.get_total_microseconds(fastest_pair) * MIN_SPEEDUP < self.get_total_microseconds(default)
        return fastest_pair if is_faster else default

    def _get_configs(self, stage: str) -> list[BlockConfig]:
        return [config for config_stage, config in self._microseconds if config and config_stage == stage]
