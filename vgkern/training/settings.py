"""A run's settings and the papers' presets. Each setting is a TOML key (batch_size) and a flag (--batch-size)."""

import dataclasses
import difflib
import json
import math
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from vgkern.data.files import FilePath, InputError, read_text, wrap_parse_errors
from vgkern.data.sampling import SAMPLING_METHODS
from vgkern.models import PRVGOptions, ViGTOptions

SETTINGS_FILE_NAME = "settings.toml"  # in the run directory
MODEL_OPTIONS: dict[str, Any] = {"vigt": ViGTOptions, "prvg": PRVGOptions}


def _define_setting(default: Any, help_text: str, choices: tuple[str, ...] | None = None) -> Any:
    return field(default=default, metadata={"help": help_text, "choices": choices})


@dataclass(frozen=True)
class Settings:
    """The trainer's settings, and the model options that differ from their defaults."""

    model: str = _define_setting("vigt", "the model to train", tuple(MODEL_OPTIONS))
    clips: int = _define_setting(128, "the number of clips that each video is resampled to")
    sampling: str = _define_setting(
        "average", "average pools the clips of each segment; tsn samples one clip from each", SAMPLING_METHODS
    )
    sentences: int = _define_setting(1, "maximum sentences per training sample")
    eval_sentences: int = _define_setting(8, "maximum sentences per evaluation sample")
    shuffle_sentences: bool = _define_setting(False, "shuffle each paragraph's sentences in training")
    eval_shuffle_sentences: bool = _define_setting(False, "shuffle each paragraph's sentences in evaluation")
    batch_size: int = _define_setting(100, "samples per step, summed over all processes")
    epochs: int = _define_setting(50, "passes over the training set")
    learning_rate: float = _define_setting(1e-4, "Adam's learning rate")
    schedule: str = _define_setting(
        "constant", "the learning-rate schedule; cosine starts with a warm-up", ("constant", "cosine")
    )
    max_grad_norm: float = _define_setting(0.0, "maximum gradient norm; 0 disables clipping")
    precision: str = _define_setting(
        "auto",
        "auto is bfloat16 on a GPU that supports it, otherwise float32",
        ("auto", "float32", "bfloat16", "float16"),
    )
    compile: str = _define_setting(
        "auto", "compile the step and, on a GPU, replay it as CUDA graphs; auto is on for a GPU", ("auto", "on", "off")
    )
    seed: int = _define_setting(0, "the random seed for initial weights, batches and dropout")
    options: Mapping[str, Any] = field(default_factory=dict)  # model options that differ from their defaults

    def to_flat_dict(self) -> dict[str, Any]:
        """Return all trainer settings and model options in one dict."""
        trainer_values = {setting.name: getattr(self, setting.name) for setting in _TRAINER_FIELDS}
        return trainer_values | dataclasses.asdict(MODEL_OPTIONS[self.model](**self.options))

    def apply_changes(self, changes: Mapping[str, Any], source: str = "settings") -> "Settings":
        """Return a validated copy with `changes`, such as {"epochs": 3}. Error messages start with `source`."""
        with wrap_parse_errors(source):
            model = _validate_setting(_TRAINER_FIELDS[0], changes.get("model", self.model))
            fields_by_name = {
                setting.name: setting for setting in (*dataclasses.fields(MODEL_OPTIONS[model]), *_TRAINER_FIELDS)
            }
            for name in changes:
                if name not in fields_by_name:
                    close_matches = difflib.get_close_matches(name, fields_by_name, 1)
                    raise ValueError(
                        f"{model} has no setting {name!r}"
                        + (f"; did you mean {close_matches[0]!r}?" if close_matches else "")
                    )
            values = {name: _validate_setting(fields_by_name[name], value) for name, value in changes.items()}
            trainer_values = {name: value for name, value in values.items() if fields_by_name[name] in _TRAINER_FIELDS}
            options = dict(self.options if model == self.model else {})
            options |= {name: value for name, value in values.items() if name not in trainer_values}
            MODEL_OPTIONS[model](**options)
            settings = dataclasses.replace(self, **trainer_values, options=options)
            if model == "vigt" and settings.sentences != 1:
                raise ValueError(f"sentences must be 1 for model vigt, got {settings.sentences}")
            return settings


_TRAINER_FIELDS = dataclasses.fields(Settings)[:-1]
_NON_NEGATIVE_SUFFIXES = ("seed", "convolutions", "max_grad_norm", "dropout", "_weight")


def get_all_fields() -> list[dataclasses.Field[Any]]:
    """Return the fields of Settings and of all model options, without duplicate names."""
    options = {
        option.name: option for options_class in MODEL_OPTIONS.values() for option in dataclasses.fields(options_class)
    }
    return [*_TRAINER_FIELDS, *options.values()]


def _validate_setting(setting: dataclasses.Field[Any], value: Any) -> Any:
    expected_type: Any = type(setting.default)
    if expected_type is float and type(value) is int:
        value = float(value)
    if type(value) is not expected_type:
        description = {bool: "true or false", int: "an integer", float: "a number", str: "a string"}[expected_type]
        raise ValueError(f"{setting.name} must be {description}, got {value!r}")
    if (choices := setting.metadata.get("choices")) and value not in choices:
        raise ValueError(f"{setting.name} must be one of {', '.join(choices)}, got {value!r}")
    allows_zero = setting.name.endswith(_NON_NEGATIVE_SUFFIXES)
    if expected_type in (int, float) and not (0 < value < math.inf or (value == 0 and allows_zero)):
        raise ValueError(f"{setting.name} must be {'non-negative' if allows_zero else 'positive'}, got {value}")
    return value


def read_toml(path: FilePath) -> dict[str, Any]:
    """Read a TOML file, replacing hyphens in its top-level keys with underscores."""
    try:
        return {name.replace("-", "_"): value for name, value in tomllib.loads(read_text(path)).items()}
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: {error}") from error


def format_toml(values: Mapping[str, Any]) -> str:
    # JSON's syntax for strings, numbers, booleans and flat lists is valid TOML.
    return "".join(f"{name} = {json.dumps(value, ensure_ascii=False)}\n" for name, value in values.items())


_VIGT_SETTINGS = Settings(eval_sentences=100)
_PRVG_SETTINGS = Settings("prvg", clips=256, sampling="tsn", sentences=8, batch_size=32, max_grad_norm=10.0)
_SMALL_MODEL_OPTIONS = {"width": 64, "heads": 4, "hidden": 128}

PRESETS = {
    "vigt-activitynet": _VIGT_SETTINGS,
    "vigt-tacos": _VIGT_SETTINGS,
    "vigt-youcook2": _VIGT_SETTINGS,
    "vigt-small": Settings(
        clips=32,
        compile="off",  # compilation would take longer than training
        batch_size=64,
        epochs=22,
        max_grad_norm=1.0,
        learning_rate=2e-3,
        schedule="cosine",
        options=_SMALL_MODEL_OPTIONS | {"layers": 2, "convolutions": 2},
    ),
    "prvg-activitynet": _PRVG_SETTINGS,
    "prvg-tacos": dataclasses.replace(_PRVG_SETTINGS, clips=512, batch_size=16, epochs=100),
    "prvg-small": dataclasses.replace(
        _PRVG_SETTINGS,
        clips=32,
        compile="off",
        epochs=40,
        learning_rate=2e-3,
        schedule="cosine",
        max_grad_norm=1.0,
        options=_SMALL_MODEL_OPTIONS | {"lstm_layers": 1},
    ),
}
