import dataclasses

import pytest
import torch

from vgkern.data.synthetic import FEATURE_DIM, generate_dataset
from vgkern.training import metrics
from vgkern.training.baselines import LocationPrior
from vgkern.training.distributed import DistributedContext
from vgkern.training.evaluation import predict_spans_in_seconds, score_baselines
from vgkern.training.loop import Trainer
from vgkern.training.model_wrapper import make_grounding_model
from vgkern.training.settings import PRESETS

TINY_SETTINGS = {
    "width": 32,
    "heads": 2,
    "hidden": 32,
    "clips": 12,
    "dropout": 0,
    "batch_size": 32,
    "learning_rate": 5e-3,
}


@pytest.mark.parametrize(
    "model, changes", [("vigt", {"epochs": 6, "layers": 1, "convolutions": 1}), ("prvg", {"epochs": 6})]
)
def test_trained_model_outperforms_baselines(model, changes):
    annotations, features, vocabulary = generate_dataset(500)
    # Remove the paragraphs, so that sentence position carries no information.
    annotations = [dataclasses.replace(record, paragraph=None) for record in annotations]
    train_annotations = [record for record in annotations if not record.video_id.endswith("0")]
    val_annotations = [record for record in annotations if record.video_id.endswith("0")]
    grounding_model = make_grounding_model(
        PRESETS[f"{model}-small"].apply_changes(TINY_SETTINGS | changes), FEATURE_DIM, vocabulary
    )
    context = DistributedContext(torch.device("cpu"))
    trainer = Trainer(grounding_model, train_annotations, features, context)
    for _ in range(grounding_model.settings.epochs):
        trainer.train_epoch(lambda step, loss: None)
    miou = metrics.score_spans(
        val_annotations, predict_spans_in_seconds(grounding_model, val_annotations, features, context)
    )["mIoU"]
    baseline_scores = score_baselines(
        grounding_model, LocationPrior.fit(train_annotations), val_annotations, features, context
    )
    assert miou > max(scores["mIoU"] for scores in baseline_scores.values()) + 15
