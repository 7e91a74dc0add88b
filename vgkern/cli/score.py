"""The `vgkern score` command."""

import argparse
import json
import sys

from vgkern.cli import options, scoring
from vgkern.data.files import InputError
from vgkern.data.output_files import print_output
from vgkern.training import metrics
from vgkern.training.inputs import count_scorable_queries, read_split
from vgkern.training.predictions import MAX_NORMALIZED_END, is_likely_normalized, read_predictions, scale_to_seconds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_scoring_flags(parser)
    parser.add_argument(
        "--predictions",
        metavar="FILE",
        required=True,
        help="JSON Lines with qid, vid and pred_relevant_windows, as Moment-DETR writes",
    )
    parser.add_argument(
        "--unit",
        choices=("seconds", "shares"),
        help="the unit of the predicted times; shares are fractions of the video, from 0 to 1 "
        "(default: seconds, with an error if all times appear normalized)",
    )


def run_command(arguments: argparse.Namespace) -> None:
    is_normalized = arguments.unit == "shares"
    annotations = read_split(
        arguments.annotations, arguments.durations, arguments.subset, requires_durations=is_normalized
    )
    if not (scorable_count := count_scorable_queries(annotations)):
        raise InputError(scoring.describe_unscored_queries(arguments.annotations, annotations))
    predictions = read_predictions(arguments.predictions, annotations)
    if is_normalized:
        predictions = scale_to_seconds(predictions, annotations)
    elif arguments.unit is None and is_likely_normalized(predictions, annotations):
        raise InputError(
            f"{arguments.predictions}: all windows end by {MAX_NORMALIZED_END}, so the times may be fractions of "
            "the video instead of seconds; pass --unit shares or --unit seconds"
        )
    scores = metrics.score_ranked_spans(annotations, predictions, arguments.inclusive)
    unanswered_count = sum(not spans for record, spans in zip(annotations, predictions, strict=True) if record.windows)
    if arguments.json:
        print_output(
            json.dumps(scoring.make_report(annotations, scores, arguments.inclusive) | {"unanswered": unanswered_count})
        )
    else:
        print_output(metrics.format_table({f"{scorable_count} queries": scores}, arguments.inclusive))
        if unanswered_count:
            print_output(f"{unanswered_count} queries have no predicted window, and count as misses")
        if scorable_count < len(annotations):
            print_output(scoring.describe_unscored_queries(arguments.annotations, annotations))
    if unsorted_count := sum(spans != metrics.sort_by_confidence(spans) for spans in predictions):
        print(
            f"warning: the windows of {unsorted_count} queries are not sorted by descending score; R1, R5 and mIoU "
            "use the file order",
            file=sys.stderr,
        )
