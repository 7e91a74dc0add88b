"""Checkpoints: the state required for prediction and resuming, in types that load with weights_only=True."""

import contextlib
import itertools
from pathlib import Path
from typing import Any, NamedTuple

import torch

from vgkern import environment
from vgkern.data.arrays import load_tensors, wrap_load_errors
from vgkern.data.files import FilePath, InputError
from vgkern.data.output_files import open_output
from vgkern.data.vocabulary import Vocabulary
from vgkern.training.baselines import LocationPrior
from vgkern.training.feature_order import FeatureSetInfo
from vgkern.training.model_wrapper import GroundingModel, make_grounding_model
from vgkern.training.provenance import Provenance
from vgkern.training.run_files import resolve_file_settings
from vgkern.training.settings import SETTINGS_FILE_NAME, Settings, read_toml

FORMAT_VERSION = 2
LAST_FILE_NAME, BEST_FILE_NAME = "checkpoint.pt", "best.pt"


class Checkpoint(NamedTuple):
    """A trained model with its baseline, trainer state and provenance."""

    grounding_model: GroundingModel
    prior: LocationPrior
    trainer_state: dict[str, Any]  # Trainer.state_dict(), plus the run's history
    provenance: Provenance
    sorted_epochs: int = 0  # epochs trained under format 1, whose trainer sorted sentences by their ground-truth spans
    versions: dict[str, str] | None = None  # of the packages that wrote the loaded file; None before vgkern 0.2.0

    def get_warning(self) -> str | None:
        """Return a warning if the model was trained with label leakage."""
        if not self.sorted_epochs:
            return None
        return (
            f"warning: vgkern 0.1.0 trained this PRVG's first {self.sorted_epochs} epochs on sentences sorted by their "
            "ground-truth spans, which inflated the recorded scores; retrain it before publishing a score"
        )


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    grounding_model, provenance = checkpoint.grounding_model, checkpoint.provenance
    contents = {
        "format_version": FORMAT_VERSION,
        "settings": grounding_model.settings.to_flat_dict(),
        "clip_dim": grounding_model.clip_dim,
        "words": grounding_model.vocabulary.words,
        "word_vectors": grounding_model.vocabulary.vectors,
        "absent_words": sorted(grounding_model.vocabulary.missing_words),
        "knows_paragraphs": grounding_model.trained_on_paragraphs,
        "model": grounding_model.model.state_dict(),
        "prior": {"constant": checkpoint.prior.constant_span, "by_place": checkpoint.prior.spans_by_position},
        "progress": checkpoint.trainer_state,
        "sources": {
            "glove": provenance.glove,
            "feature_keys": provenance.feature_keys,
            "feature_widths": provenance.feature_dims,
            "digests": provenance.digests,
        },
        "sorted_epochs": checkpoint.sorted_epochs,
        # Optional keys, which earlier readers of format 2 ignore.
        "feature_sets": [info._asdict() for info in provenance.feature_sets],
        "versions": environment.get_versions(),
    }
    with open_output(path) as file:
        torch.save(contents, file)


def resolve_checkpoint_path(path: FilePath) -> Path:
    """Return `path` if it is a file, or the last epoch's checkpoint if it is a run directory."""
    return Path(path) / LAST_FILE_NAME if Path(path).is_dir() else Path(path)


def is_checkpoint_file(path: Path) -> bool:
    return _get_format_version(load_tensors(path, mmap=True)) is not None


def load_checkpoint(path: FilePath) -> Checkpoint:
    """Load a checkpoint onto the CPU. `path` is a .pt file, or a run directory for its last epoch."""
    path = resolve_checkpoint_path(path)
    with wrap_load_errors(str(path)):
        contents = load_tensors(path)
    if (version := _get_format_version(contents)) is None:
        raise InputError(f"{path}: has no format_version key, expected a checkpoint written by `vgkern train`")
    if version not in (1, FORMAT_VERSION):
        raise InputError(f"{path}: has format version {version}, expected at most {FORMAT_VERSION}; upgrade vgkern")
    try:
        if version == 1:
            contents = _migrate_format_1(contents, path)
        vocabulary = Vocabulary(contents["words"], contents["word_vectors"], contents["absent_words"])
        settings = Settings().apply_changes(contents["settings"], str(path))
        with torch.random.fork_rng([]):  # weight initialization must not advance the caller's generator
            grounding_model = make_grounding_model(settings, contents["clip_dim"], vocabulary)
        grounding_model.trained_on_paragraphs = contents["knows_paragraphs"]
        grounding_model.model.load_state_dict(contents["model"])
        return Checkpoint(
            grounding_model,
            prior=LocationPrior(contents["prior"]["constant"], contents["prior"]["by_place"]),
            trainer_state=contents["progress"],
            provenance=_load_provenance(contents, path),
            sorted_epochs=contents["sorted_epochs"],
            versions=contents.get("versions"),
        )
    except (KeyError, TypeError, RuntimeError) as error:
        raise InputError(f"{path}: corrupt checkpoint ({' '.join(str(error).split())[:200]})") from error


def _get_format_version(contents: Any) -> Any:
    return contents.get("format_version") if isinstance(contents, dict) else None


def _load_provenance(contents: dict[str, Any], path: Path) -> Provenance:
    sources = contents["sources"]
    if "feature_sets" in contents:
        feature_sets = [FeatureSetInfo(**fields) for fields in contents["feature_sets"]]
    else:  # vgkern 0.1.0 stored the feature paths only in settings.toml
        feature_paths = _read_file_settings(path).get("features", [])
        if len(feature_paths) != len(sources["feature_widths"]):
            feature_paths = itertools.repeat(None)
        keys = itertools.cycle(sources["feature_keys"] or [None])
        feature_sets = [
            FeatureSetInfo(feature_path, key, feature_dim, statistics=[])
            for feature_path, key, feature_dim in zip(feature_paths, keys, sources["feature_widths"], strict=False)
        ]
    return Provenance(sources["glove"], sources["feature_keys"], feature_sets, sources["digests"])


def _migrate_format_1(contents: dict[str, Any], path: Path) -> dict[str, Any]:
    """Add the keys that format 1 lacks. Its GloVe path is stored only in settings.toml."""
    settings, glove_path = contents["settings"], _read_file_settings(path).get("glove")
    used_sentence_order = settings["model"] == "prvg" and max(settings["sentences"], settings["eval_sentences"]) > 1
    return contents | {
        "absent_words": [],
        "knows_paragraphs": True,
        "sources": {"glove": glove_path, "feature_keys": [], "feature_widths": [], "digests": {}},
        "sorted_epochs": contents["progress"].get("epoch", 0) if used_sentence_order else 0,
    }


def _read_file_settings(checkpoint_path: Path) -> dict[str, Any]:
    """Return the paths in the settings.toml beside a checkpoint, or {} if that file is missing or invalid."""
    with contextlib.suppress(ValueError):
        return resolve_file_settings(read_toml(checkpoint_path.with_name(SETTINGS_FILE_NAME)), checkpoint_path.parent)
    return {}
