"""The `vgkern train` command."""

import argparse
from pathlib import Path
from typing import Any

from vgkern.cli import options
from vgkern.data.files import InputError, wrap_parse_errors
from vgkern.training.distributed import init_distributed_context
from vgkern.training.loop import DivergedError
from vgkern.training.run import Run
from vgkern.training.run_files import FILE_KEYS, RunFiles, resolve_file_settings
from vgkern.training.settings import PRESETS, SETTINGS_FILE_NAME, Settings, get_all_fields, read_toml
from vgkern.training.validation_split import HELD_OUT_PERCENT

MODEL_OPTION_HELP = {
    "width": "embedding dimension",
    "heads": "number of attention heads",
    "hidden": "hidden dimension of each feed-forward network",
    "dropout": "dropout probability",
    "l1_weight": "loss weight of the L1 distance between spans",
    "overlap_weight": "loss weight of 1 - overlap",
    "layers": "ViGT: number of layers in the joint transformer",
    "convolutions": "ViGT: number of convolutions in the feature encoder",
    "kernel_size": "ViGT: convolution kernel size; must be odd",
    "reg_token": "ViGT: regress from the [REG] token instead of pooled clips",
    "feature_encoder": "ViGT: encode clips and words separately, before fusing them",
    "shared_encoder": "ViGT: share the feature encoder between clips and words",
    "co_attention": "ViGT: apply clip-word co-attention before the joint transformer",
    "co_attention_first": "ViGT: apply co-attention before the feature encoder",
    "foreground_weight": "ViGT: weight of the foreground classification loss",
    "lstm_layers": "PRVG: number of LSTM layers in the sentence encoder",
    "overlap": "PRVG: overlap measure in the loss",
    "attention_loss": "PRVG: loss that supervises the decoder's attention with the ground-truth span",
    "attention_weight": "PRVG: weight of the attention loss",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--preset", choices=PRESETS, help="a paper's settings for a dataset; the small presets are for CPUs"
    )
    parser.add_argument(
        "--config",
        metavar="TOML",
        help="a TOML file that sets any flag under 'files' or 'settings', such as epochs = 20",
    )
    parser.add_argument(
        "--out", metavar="DIR", type=Path, required=True, help="output directory for checkpoints and metrics"
    )
    parser.add_argument("--resume", action="store_true", help="continue the run in --out after its last finished epoch")
    options.add_device_flag(parser)
    options.add_workers_flag(parser)

    file_group = parser.add_argument_group("files")
    file_group.add_argument("--train", metavar="FILE", help="annotations to train on")
    file_group.add_argument(
        "--val",
        metavar="FILE",
        help=f"annotations to score after each epoch (default: hold out {HELD_OUT_PERCENT}%% of the videos in --train)",
    )
    options.add_feature_flags(file_group)
    file_group.add_argument(
        "--glove", metavar="FILE", help="word vectors: a GloVe text file, such as glove.6B.300d.txt"
    )
    options.add_durations_flag(file_group)
    file_group.add_argument(
        "--train-subset", metavar="NAME", help="the subset of --train, if it has several (default: training or train)"
    )
    file_group.add_argument(
        "--val-subset", metavar="NAME", help="the subset of --val, if it has several (default: validation or val)"
    )

    settings_group = parser.add_argument_group(
        "settings", "Each overrides the preset. Those from --width on are model options: see docs/models.md."
    )
    for field in get_all_fields():
        help_text = field.metadata.get("help") or MODEL_OPTION_HELP[field.name]
        flag, value_type = "--" + field.name.replace("_", "-"), type(field.default)
        if value_type is bool:
            settings_group.add_argument(flag, action=argparse.BooleanOptionalAction, help=help_text)
        else:
            metavar = None if field.metadata.get("choices") else {int: "N", float: "X", str: "NAME"}[value_type]
            settings_group.add_argument(
                flag, type=value_type, metavar=metavar, choices=field.metadata.get("choices"), help=help_text
            )


def run_command(arguments: argparse.Namespace) -> None:
    settings, run_files = resolve_settings(arguments)
    with init_distributed_context(arguments.device, arguments.workers) as context:
        try:
            Run(arguments.out, settings, run_files, context, arguments.resume).train()
        except DivergedError as error:
            raise InputError(str(error)) from error


def resolve_settings(arguments: argparse.Namespace) -> tuple[Settings, RunFiles]:
    """Merge, in increasing precedence: the preset, a resumed run's settings, --config and the flags."""
    saved_settings_path = arguments.out / SETTINGS_FILE_NAME
    config_paths = [
        path
        for path in (
            saved_settings_path if arguments.resume and saved_settings_path.exists() else None,
            arguments.config,
        )
        if path
    ]
    config_layers = [(str(path), Path(path).parent, read_toml(path)) for path in config_paths]
    keys = [*FILE_KEYS, *(field.name for field in get_all_fields())]
    config_layers.append(
        ("flags", Path(), {key: getattr(arguments, key) for key in keys if getattr(arguments, key) is not None})
    )

    presets = [values.pop("preset") for _, _, values in config_layers if "preset" in values]
    preset = arguments.preset or (presets[-1] if presets else None)
    if preset is None and not any("model" in values for _, _, values in config_layers):
        raise InputError(f"--preset is required; expected one of {', '.join(PRESETS)}")
    if preset is not None and (not isinstance(preset, str) or preset not in PRESETS):
        raise InputError(f"{arguments.config}: preset must be one of {', '.join(PRESETS)}, got {preset!r}")
    settings = PRESETS[preset] if preset else Settings()
    file_settings: dict[str, Any] = {}
    for source, base_directory, values in config_layers:
        with wrap_parse_errors(source):
            file_settings |= resolve_file_settings(values, base_directory)
        settings = settings.apply_changes({key: value for key, value in values.items() if key not in FILE_KEYS}, source)
    if missing_flags := [f"--{key}" for key in ("train", "features", "glove") if not file_settings.get(key)]:
        raise InputError(f"missing required flags: {', '.join(missing_flags)}")
    return settings, RunFiles(**file_settings)
