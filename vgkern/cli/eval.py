"""The `vgkern eval` command."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from vgkern.cli import options, scoring
from vgkern.data.features import open_features
from vgkern.data.files import InputError
from vgkern.data.output_files import print_output
from vgkern.data.records import Annotation
from vgkern.training import metrics
from vgkern.training.checkpoints import BEST_FILE_NAME, Checkpoint, load_checkpoint, resolve_checkpoint_path
from vgkern.training.distributed import init_distributed_context
from vgkern.training.evaluation import predict_spans_in_seconds, score_baselines
from vgkern.training.feature_order import require_training_order
from vgkern.training.inputs import count_scorable_queries, read_split, validate_features
from vgkern.training.oov import look_up_words
from vgkern.training.predictions import require_replaceable_predictions, reserve_predictions_path, write_predictions
from vgkern.training.provenance import compute_annotation_digest

OVERRIDABLE_SETTINGS = ("batch_size", "eval_sentences", "eval_shuffle_sentences")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_checkpoint_flags(parser)
    options.add_scoring_flags(parser)
    options.add_feature_flags(parser, required=True)
    parser.add_argument(
        "--predictions",
        metavar="FILE",
        type=Path,
        help="output path of the predictions (default: ANNOTATIONS.predictions.jsonl beside the checkpoint)",
    )
    parser.add_argument("--batch-size", type=int, metavar="N", help="samples per batch (default: as in training)")
    parser.add_argument("--eval-sentences", type=int, metavar="N", help="maximum sentences per PRVG sample")
    parser.add_argument(
        "--eval-shuffle-sentences",
        action=argparse.BooleanOptionalAction,
        help="pass each paragraph's sentences to PRVG in random order",
    )
    options.add_device_flag(parser)
    options.add_workers_flag(parser)


def run_command(arguments: argparse.Namespace) -> None:
    if arguments.predictions:
        _validate_predictions_path(arguments)
    checkpoint = load_checkpoint(arguments.checkpoint)
    model = checkpoint.grounding_model
    overrides = {name: value for name in OVERRIDABLE_SETTINGS if (value := getattr(arguments, name)) is not None}
    model.settings = model.settings.apply_changes(overrides, "flags")
    annotations = read_split(arguments.annotations, arguments.durations, arguments.subset)
    scorable_count = count_scorable_queries(annotations)
    feature_keys = arguments.feature_key or checkpoint.provenance.get_feature_keys(len(arguments.features))
    features = open_features(arguments.features, feature_keys)
    word_report = look_up_words(checkpoint, (record.sentence for record in annotations), arguments.glove)
    with init_distributed_context(arguments.device, arguments.workers) as context:
        summary = validate_features(features, annotations, model.clip_dim, quiet=not context.is_main_process)
        require_training_order(summary.feature_sets, checkpoint.provenance.feature_sets)
        spans = predict_spans_in_seconds(model.to(context.device), annotations, features, context)
        scores, baseline_scores = {}, {}
        if scorable_count:
            scores = metrics.score_spans(annotations, spans, arguments.inclusive)
            baseline_scores = score_baselines(
                model, checkpoint.prior, annotations, features, context, arguments.inclusive
            )
    if not context.is_main_process:
        return

    warnings = [checkpoint.get_warning(), _get_selection_warning(arguments, checkpoint, annotations), str(word_report)]
    print(*filter(None, warnings), sep="\n", file=sys.stderr)
    if arguments.json:
        report = scoring.make_report(annotations, scores, arguments.inclusive)
        report |= {"words_without_vector": len(word_report.words_without_vector), "controls": baseline_scores}
        print_output(json.dumps(report))
    elif scorable_count:
        print_output(metrics.format_table({"model": scores, **baseline_scores}, arguments.inclusive))

    def print_note(text: str) -> None:
        if arguments.json:
            print(text, file=sys.stderr)
        else:
            print_output(text)

    if scorable_count < len(annotations):
        print_note(scoring.describe_unscored_queries(arguments.annotations, annotations))
    output_path = arguments.predictions or _reserve_default_path(arguments, annotations)
    write_predictions(output_path, annotations, spans)
    print_note(f"wrote {len(annotations)} predictions to {output_path}")


def _validate_predictions_path(arguments: argparse.Namespace) -> None:
    require_replaceable_predictions(arguments.predictions)
    # An annotation or duration file may also contain predictions, and then has the expected type.
    input_paths = [arguments.annotations, *(arguments.durations or ())]
    if arguments.predictions.resolve() in [Path(path).resolve() for path in input_paths]:
        raise InputError(f"--predictions={arguments.predictions} is also an input file; use another path")


def _reserve_default_path(arguments: argparse.Namespace, annotations: Sequence[Annotation]) -> Path:
    checkpoint_path = resolve_checkpoint_path(arguments.checkpoint)
    stem = "-".join(filter(None, [Path(arguments.annotations).stem, arguments.subset]))
    if checkpoint_path.name == BEST_FILE_NAME:
        stem += ".best"
    inputs = {
        "checkpoint": checkpoint_path.name,
        "annotations": os.path.realpath(arguments.annotations),
        "durations": [os.path.realpath(path) for path in arguments.durations or ()],
        "features": [os.path.realpath(path) for path in arguments.features],
    }
    for name in "subset", "feature_key", "eval_sentences", "eval_shuffle_sentences":
        inputs[name] = getattr(arguments, name)
    return reserve_predictions_path(checkpoint_path.parent, stem, inputs, annotations)


def _get_selection_warning(
    arguments: argparse.Namespace, checkpoint: Checkpoint, annotations: Sequence[Annotation]
) -> str | None:
    """Return a warning if best.pt is evaluated on the split that selected it."""
    is_best = resolve_checkpoint_path(arguments.checkpoint).name == BEST_FILE_NAME
    if not is_best or compute_annotation_digest(annotations) != checkpoint.provenance.digests.get("val"):
        return None
    return (
        f"warning: {arguments.checkpoint} was selected on these annotations (the run's --val), so its scores are "
        "optimistic; report another split, or train without --val"
    )
