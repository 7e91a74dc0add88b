"""A training run, which writes settings.toml, checkpoint.pt, best.pt, metrics.json and TensorBoard logs."""

import contextlib
import importlib.util
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from vgkern import environment
from vgkern.data.files import InputError
from vgkern.data.output_files import print_output, wrap_write_errors, write_text
from vgkern.data.paragraphs import clamp_to_videos
from vgkern.data.records import Annotation
from vgkern.data.vocabulary import UNKNOWN
from vgkern.training import metrics
from vgkern.training.baselines import LocationPrior
from vgkern.training.checkpoints import BEST_FILE_NAME, LAST_FILE_NAME, Checkpoint, save_checkpoint
from vgkern.training.distributed import DistributedContext
from vgkern.training.evaluation import predict_spans_in_seconds, score_baselines
from vgkern.training.inputs import count_scorable_queries
from vgkern.training.loop import Trainer
from vgkern.training.model_wrapper import make_grounding_model
from vgkern.training.resume import require_same_data, require_same_settings
from vgkern.training.run_directory import METRICS_FILE_NAME, RunDirectory
from vgkern.training.run_files import RunFiles, read_run_data, read_vocabulary
from vgkern.training.settings import SETTINGS_FILE_NAME, Settings, format_toml
from vgkern.training.validation_split import measure_overlap


class Run:
    """One training run. The constructor reads and validates every input; only `train` writes files."""

    def __init__(
        self, output_directory: Path, settings: Settings, run_files: RunFiles, context: DistributedContext, resume: bool
    ) -> None:
        self.settings, self.run_files, self.context = settings, run_files, context
        self.directory = RunDirectory(output_directory, resume)
        if saved_checkpoint := self.directory.load_last_checkpoint():
            require_same_settings(output_directory, settings, saved_checkpoint.grounding_model.settings)
        self.run_data = read_run_data(run_files, quiet=not context.is_main_process)
        train_annotations = self._clamp_training_spans()
        self.split_overlap = measure_overlap(train_annotations, self.run_data.val)
        self._log_validation_split(train_annotations)

        if saved_checkpoint:
            warnings = [
                require_same_data(output_directory, run_files, self.run_data, saved_checkpoint),
                saved_checkpoint.get_warning(),
            ]
            for warning in filter(None, warnings):
                self._log(warning)
            saved_checkpoint.grounding_model.settings = settings
            self.checkpoint = saved_checkpoint._replace(provenance=self.run_data.provenance)
        else:
            vocabulary = read_vocabulary(run_files, self.run_data)
            torch.manual_seed(settings.seed)
            grounding_model = make_grounding_model(settings, sum(self.run_data.provenance.feature_dims), vocabulary)
            self.checkpoint = Checkpoint(
                grounding_model, LocationPrior.fit(train_annotations), {}, self.run_data.provenance
            )
        self.grounding_model = self.checkpoint.grounding_model
        for split_name, annotations in ("training", train_annotations), ("validation", self.run_data.val):
            encoded_sentences = [self.grounding_model.vocabulary.encode(record.sentence) for record in annotations]
            unknown_count = sum(word_ids.count(UNKNOWN) for word_ids in encoded_sentences)
            self._log(f"{unknown_count} of {sum(map(len, encoded_sentences))} {split_name} words have no vector")
        self.trainer = Trainer(self.grounding_model, train_annotations, self.run_data.features, context)
        trainer_state = self.checkpoint.trainer_state
        self.history: list[dict[str, float]] = trainer_state.get("history", [])
        self.best_epoch: int | None = trainer_state.get("best_epoch")
        self.previous_versions: list[dict[str, Any]] = trainer_state.get("previous_versions", [])
        self.provenance_changed = (
            saved_checkpoint is not None and saved_checkpoint.provenance != self.run_data.provenance
        )
        if saved_checkpoint:
            self.trainer.load_state_dict(trainer_state)
            if saved_checkpoint.versions != environment.get_versions():
                self.previous_versions.append({"last_epoch": self.trainer.epoch, **(saved_checkpoint.versions or {})})
            self._log(f"resuming after epoch {self.trainer.epoch}")

    def train(self) -> None:
        """Train the remaining epochs, then score the baselines."""
        self.context.wait_for_all_ranks()  # every rank must inspect the directory before rank 0 writes to it
        with self.directory.acquire_lock() if self.context.is_main_process else contextlib.nullcontext():
            self._write_settings()
            if self.history:
                self._sync_run_directory()
            self._train_epochs()
            baseline_scores = score_baselines(
                self.grounding_model, self.checkpoint.prior, self.run_data.val, self.run_data.features, self.context
            )
            self._write_metrics(baseline_scores)
        path = self.directory.path
        self._log(metrics.format_table({"model": self._get_last_scores(), **baseline_scores}))
        self._log(f"wrote {path / LAST_FILE_NAME} and {path / METRICS_FILE_NAME}")
        self._log(f"{path / BEST_FILE_NAME} is epoch {self.best_epoch}, with val mIoU {self._get_best_miou():.2f}")

    def _train_epochs(self) -> None:
        trainer = self.trainer
        with (
            self._open_tensorboard() as log_scalars,
            open_progress_bar(trainer, quiet=not self.context.is_main_process) as update_progress,
        ):

            def report_loss(step: int, loss: float) -> None:
                update_progress(step, loss)
                log_scalars({"train/loss": loss}, step)

            while trainer.epoch < self.settings.epochs:
                loss = trainer.train_epoch(report_loss)
                scores = self._finish_epoch(loss)
                step = trainer.epoch * trainer.steps_per_epoch
                log_scalars({f"val/{name}": value for name, value in scores.items()}, step)
                self._log(
                    f"epoch {trainer.epoch}/{self.settings.epochs}: loss {loss:.4f}, val mIoU {scores['mIoU']:.2f}"
                )

    def _clamp_training_spans(self) -> list[Annotation]:
        train_annotations, clamped_count, dropped_count = clamp_to_videos(self.run_data.train)
        if not train_annotations:
            raise InputError(
                f"--train={self.run_files.train}: expected a span inside its video, "
                f"got none in {dropped_count} sentences"
            )
        self._log(
            f"train: {len(train_annotations)} sentences ({clamped_count} clamped to their video; "
            f"{dropped_count} more dropped as empty)"
        )
        return train_annotations

    def _log_validation_split(self, train_annotations: list[Annotation]) -> None:
        split_overlap = self.split_overlap
        unscored_count = split_overlap.sentences - count_scorable_queries(self.run_data.val)
        self._log(f"val: {split_overlap.sentences} sentences ({unscored_count} have no span and are not scored)")
        if self.run_files.val is None:
            video_count = split_overlap.videos + len({record.video_id for record in train_annotations})
            self._log(
                f"no --val: {split_overlap.videos} of the {video_count} videos in --train are held out for validation"
            )
        if split_overlap.videos_in_train:
            self._log(
                f"warning: {split_overlap.sentences_in_train} of {split_overlap.sentences} validation sentences are "
                f"also training sentences, and {split_overlap.videos_in_train} of {split_overlap.videos} "
                "validation videos are also training videos, which inflates the validation scores; "
                "omit --val to hold out videos of --train"
            )

    def _sync_run_directory(self) -> None:
        """Update a resumed run's files, even if no epoch remains."""
        if self.best_epoch is None:  # format 1 stored only the last epoch, scored with sorted sentences
            self._finish_epoch(self.history.pop()["loss"])
        elif self.provenance_changed:
            self._save_checkpoint(LAST_FILE_NAME)
        if self.best_epoch == self.trainer.epoch:  # the process may have been killed between the two saves
            self._save_checkpoint(BEST_FILE_NAME)

    def _finish_epoch(self, loss: float) -> metrics.Scores:
        """Score the validation split, then write the checkpoints and the metrics."""
        val_annotations = self.run_data.val
        scores = metrics.score_spans(
            val_annotations,
            predict_spans_in_seconds(self.grounding_model, val_annotations, self.run_data.features, self.context),
        )
        self.history.append({"epoch": self.trainer.epoch, "loss": loss, **scores})
        if self.best_epoch is None or scores["mIoU"] > self._get_best_miou():
            self.best_epoch = self.trainer.epoch
        self._save_checkpoint(LAST_FILE_NAME)
        if self.best_epoch == self.trainer.epoch:
            self._save_checkpoint(BEST_FILE_NAME)
        self._write_metrics({})
        return scores

    def _get_best_miou(self) -> float:
        return next(scores["mIoU"] for scores in self.history if scores["epoch"] == self.best_epoch)

    def _get_last_scores(self) -> metrics.Scores:
        return {name: value for name, value in self.history[-1].items() if name not in ("epoch", "loss")}

    def _get_run_state(self) -> dict[str, Any]:
        """Return the entries that both the checkpoints and metrics.json store."""
        return {"best_epoch": self.best_epoch, "previous_versions": self.previous_versions, "history": self.history}

    def _save_checkpoint(self, file_name: str) -> None:
        if self.context.is_main_process:
            trainer_state = self.trainer.state_dict() | self._get_run_state()
            save_checkpoint(self.directory.path / file_name, self.checkpoint._replace(trainer_state=trainer_state))

    def _write_settings(self) -> None:
        if self.context.is_main_process:
            # The versions are a comment, so that the file remains a valid --config.
            toml = format_toml(self.run_files.to_flat_dict() | self.settings.to_flat_dict())
            write_text(self.directory.path / SETTINGS_FILE_NAME, f"# {environment.format_versions()}\n{toml}")

    def _write_metrics(self, baseline_scores: Mapping[str, metrics.Scores]) -> None:
        if self.context.is_main_process:
            report = {
                **self.history[-1],
                "rule": metrics.describe_iou_comparison(inclusive=False),
                "controls": baseline_scores,
                "validation": self.split_overlap._asdict(),
                "versions": environment.get_versions(),
                **self._get_run_state(),
            }
            write_text(self.directory.path / METRICS_FILE_NAME, json.dumps(report, indent=2) + "\n")

    @contextlib.contextmanager
    def _open_tensorboard(self) -> Iterator[Callable[[Mapping[str, float], int], None]]:
        """Yield a function that logs {tag: value} at a step."""
        if not self.context.is_main_process or importlib.util.find_spec("tensorboard") is None:
            self._log("TensorBoard logging is disabled; install vgkern's `train` extra to enable it")
            yield lambda scalars, step: None
            return
        from torch.utils.tensorboard import SummaryWriter

        def log_scalars(scalars: Mapping[str, float], step: int) -> None:
            with wrap_write_errors(log_directory):
                for tag, value in scalars.items():
                    writer.add_scalar(tag, value, step)

        log_directory = self.directory.path / "tensorboard"
        # purge_step hides the events that a killed run logged after its last checkpoint.
        first_step = self.trainer.epoch * self.trainer.steps_per_epoch + 1
        with wrap_write_errors(log_directory):
            writer = SummaryWriter(str(log_directory), purge_step=first_step)
        try:
            yield log_scalars
        finally:
            with wrap_write_errors(log_directory):
                writer.close()

    def _log(self, message: str) -> None:
        if self.context.is_main_process:
            with tqdm.external_write_mode():
                print_output(message)


@contextlib.contextmanager
def open_progress_bar(trainer: Trainer, quiet: bool = False) -> Iterator[Callable[[int, float], None]]:
    """Show a progress bar, and yield the `report_loss` callback for Trainer.train_epoch."""
    with tqdm(
        desc="training",
        total=trainer.settings.epochs * trainer.steps_per_epoch,
        initial=trainer.epoch * trainer.steps_per_epoch,
        unit="step",
        disable=quiet,
        mininterval=1,
    ) as progress_bar:

        def update_progress(step: int, loss: float) -> None:
            progress_bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
            progress_bar.update(step - progress_bar.n)

        yield update_progress
