"""The training loop.

An epoch's batches and dropout depend only on the seed and the epoch index. A resumed run therefore ends with the
same weights as one that was never interrupted.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from vgkern.data.batches import Batch, BatchSpec, Features, GroundingDataset
from vgkern.data.paragraphs import group_by_paragraph, sample_sentences, shuffle_sentence_order, split_paragraphs
from vgkern.data.records import Annotation
from vgkern.ops.private_api import specialize_floats
from vgkern.training.distributed import DistributedContext
from vgkern.training.model_wrapper import GroundingModel

WARMUP_FRACTION = 0.05  # of all steps, in the cosine schedule
LOSS_SYNC_INTERVAL = 20  # in steps; reading the loss synchronizes the host with the GPU


class DivergedError(ArithmeticError):
    """The loss or the weights became NaN or infinite."""


def compile_step(module: Callable[..., Tensor], device: torch.device) -> Callable[..., Tensor]:
    """Compile `module` once for all shapes. On a GPU, each shape is then captured as a CUDA graph."""
    compiled_module = torch.compile(module, dynamic=True, mode="reduce-overhead" if device.type == "cuda" else None)
    # If floats were dynamic, a loss weight would become a CPU tensor in the graph, which cannot be replayed.
    return specialize_floats()(lambda *inputs: compiled_module(*inputs))


class TrainStep:
    """Runs optimizer steps, with mixed precision and DistributedDataParallel as configured."""

    def __init__(self, grounding_model: GroundingModel, context: DistributedContext) -> None:
        self.grounding_model = grounding_model.to(context.device)
        self.context, self.settings = context, grounding_model.settings
        self.optimizer = torch.optim.Adam(grounding_model.parameters(), self.settings.learning_rate, fused=True)
        self.scaler = torch.amp.GradScaler(
            context.device.type, enabled=grounding_model.get_compute_dtype() == torch.float16
        )
        self.compute_loss: Callable[[Batch], Tensor] = grounding_model
        if context.world_size > 1:
            self.compute_loss = DistributedDataParallel(grounding_model, broadcast_buffers=False)
        self.is_compiled = grounding_model.should_compile()
        if self.is_compiled:
            self.compute_loss = compile_step(self.compute_loss, context.device)

    def step(self, batch: Batch, loss_weight: float, learning_rate: float) -> Tensor:
        """Update the parameters on `batch`, and return its loss multiplied by `loss_weight`."""
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self.optimizer.zero_grad()
        if self.is_compiled:
            torch.compiler.cudagraph_mark_step_begin()
            batch = batch.pad_to_bucket(self.settings.sentences)
        with self.grounding_model.autocast():
            loss = self.compute_loss(batch) * loss_weight
        self.scaler.scale(loss).backward()
        if self.settings.max_grad_norm:
            self.scaler.unscale_(self.optimizer)
            torch.nn.utils.clip_grad_norm_(self.grounding_model.parameters(), self.settings.max_grad_norm, foreach=True)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss.detach()


class Trainer(TrainStep):
    """Runs training epochs over a list of annotations."""

    def __init__(
        self,
        grounding_model: GroundingModel,
        annotations: Sequence[Annotation],
        features: Features,
        context: DistributedContext,
    ) -> None:
        super().__init__(grounding_model, context)
        self.dataset = GroundingDataset(
            annotations, features, grounding_model.vocabulary, self.settings.clips, self.settings.sampling
        )
        self.paragraphs = group_by_paragraph(annotations)
        grounding_model.trained_on_paragraphs = any(len(paragraph) > 1 for paragraph in self.paragraphs)
        self.steps_per_epoch = math.ceil(
            len(split_paragraphs(self.paragraphs, self.settings.sentences)) / self.settings.batch_size
        )
        self.epoch = 0  # the number of finished epochs

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "optimizer": self.optimizer.state_dict(), "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch = state["epoch"]
        self.optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])

    def train_epoch(self, report_loss: Callable[[int, float], None]) -> float:
        """Train one epoch and return its mean loss.

        Every LOSS_SYNC_INTERVAL steps, this calls report_loss(total step count, mean loss since the previous call).
        """
        rng = np.random.default_rng([self.settings.seed, self.epoch])
        batch_specs, loss_weights = zip(*self._plan_epoch(rng), strict=True)
        torch.manual_seed(int(rng.integers(2**62)) + self.context.rank)
        self.grounding_model.train()
        loss_sum, pending_losses = 0.0, []
        batches = self.dataset.iterate_batches(batch_specs, self.context.device, self.context.num_workers)
        for index, (batch, loss_weight) in enumerate(zip(batches, loss_weights, strict=True)):
            step = self.epoch * self.steps_per_epoch + index
            pending_losses.append(self.step(batch, loss_weight, self._get_learning_rate(step)))
            if len(pending_losses) == LOSS_SYNC_INTERVAL or index + 1 == len(batch_specs):
                recent_loss_sum = (
                    self.context.all_reduce_sum(torch.stack(pending_losses).sum()).item() / self.context.world_size
                )
                self._require_finite(math.isfinite(recent_loss_sum), "the loss is")
                report_loss(step + 1, recent_loss_sum / len(pending_losses))
                loss_sum, pending_losses = loss_sum + recent_loss_sum, []
        self._require_finite(
            all(parameter.isfinite().all() for parameter in self.grounding_model.parameters()), "the weights are"
        )
        self.epoch += 1
        return loss_sum / len(batch_specs)

    def _plan_epoch(self, rng: np.random.Generator) -> list[tuple[BatchSpec, float]]:
        """Return this rank's BatchSpec and loss weight for each step of the epoch.

        DDP averages over ranks, which may have different numbers of sentences. The weight converts that average to
        the mean over sentences.
        """
        samples = sample_sentences(self.paragraphs, self.settings.sentences, rng)
        if self.settings.shuffle_sentences:
            samples = shuffle_sentence_order(samples, rng)
        samples = [samples[index] for index in rng.permutation(len(samples))]
        seeds = rng.integers(2**62, size=len(samples)).tolist()
        plan = []
        for start in range(0, len(samples), self.settings.batch_size):
            end = start + self.settings.batch_size
            local_slice = slice(start + self.context.rank, end, self.context.world_size)
            loss_weight = (
                self.context.world_size * sum(map(len, samples[local_slice])) / sum(map(len, samples[start:end]))
            )
            # A rank without samples must still join the all-reduce, so it runs one sample with weight 0.
            plan.append((BatchSpec(samples[local_slice] or [samples[start]], seeds[local_slice]), loss_weight))
        return plan

    def _get_learning_rate(self, step: int) -> float:
        if self.settings.schedule == "constant":
            return self.settings.learning_rate
        progress = (step + 0.5) / (self.settings.epochs * self.steps_per_epoch)
        return self.settings.learning_rate * min(progress / WARMUP_FRACTION, (1 + math.cos(math.pi * progress)) / 2)

    def _require_finite(self, is_finite: bool, subject: str) -> None:
        if not is_finite:
            raise DivergedError(
                f"{subject} not finite in epoch {self.epoch + 1}, which was not saved; use a learning_rate below "
                f"{self.settings.learning_rate}"
            )
