"""The `vgkern predict` command."""

import argparse
import json
import sys
from pathlib import Path

from vgkern.cli import options
from vgkern.data.output_files import print_output
from vgkern.training.checkpoints import load_checkpoint
from vgkern.training.inference import load_video_clips, predict_sentences, split_sentences
from vgkern.training.oov import look_up_words
from vgkern.training.plots import plot_predictions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("text", nargs="+", help="a sentence or paragraph in quotes, or several quoted sentences")
    options.add_checkpoint_flags(parser)
    options.add_feature_flags(
        parser,
        required=True,
        help_text="the video's feature file or, with --video, a file or directory of many videos",
        is_single_value=True,
    )
    parser.add_argument("--video", metavar="ID", help="the video's id, if --features contains many videos")
    parser.add_argument("--duration", metavar="SECONDS", type=float, required=True, help="the video's duration")
    parser.add_argument(
        "--plot", metavar="FILE", type=Path, help="plot the spans and the attention: .png, .pdf or .svg"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    options.add_device_flag(parser)


def run_command(arguments: argparse.Namespace) -> None:
    checkpoint = load_checkpoint(arguments.checkpoint)
    clips = load_video_clips(checkpoint, arguments.features, arguments.feature_key, arguments.video)
    sentences = split_sentences(arguments.text[0] if len(arguments.text) == 1 else arguments.text)
    print(look_up_words(checkpoint, sentences, arguments.glove), file=sys.stderr)
    predictions = predict_sentences(
        checkpoint.grounding_model,
        clips,
        sentences,
        arguments.duration,
        device=arguments.device,
        with_attention=bool(arguments.plot),
    )
    if arguments.json:
        print_output(
            json.dumps([{"sentence": sentence, "start": start, "end": end} for sentence, start, end, _ in predictions])
        )
    else:
        print_output("\n".join(f"{start:8.2f} {end:8.2f}  {sentence}" for sentence, start, end, _ in predictions))
    if arguments.plot:
        plot_predictions(arguments.plot, predictions, arguments.duration, checkpoint.grounding_model.settings.model)
