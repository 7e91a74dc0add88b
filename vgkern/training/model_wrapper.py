"""A common interface to ViGT and PRVG with their word vectors, which maps a Batch to the loss or the spans."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vgkern.data.batches import Batch
from vgkern.data.paragraphs import Sample, group_by_paragraph, group_by_video, split_paragraphs
from vgkern.data.records import Annotation
from vgkern.data.vocabulary import PADDING, Vocabulary
from vgkern.models import PRVG, ViGT
from vgkern.ops.backends import get_triton_unsupported_reason
from vgkern.training.settings import Settings


class GroundingModel(nn.Module):
    """The base class of the model wrappers."""

    model_class: type[nn.Module]
    word_table: Tensor
    trained_on_paragraphs = True  # False if the training data had only standalone sentences

    def __init__(self, settings: Settings, clip_dim: int, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.settings, self.clip_dim, self.vocabulary = settings, clip_dim, vocabulary
        self.register_buffer("word_table", vocabulary.make_embedding_table(), persistent=False)
        self.model: Any = self.model_class(clip_dim, vocabulary.vectors.shape[1], **settings.options)

    @property
    def device(self) -> torch.device:
        return self.word_table.device

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        """Replace the vocabulary. Word vectors are frozen, so this is valid after training."""
        self.vocabulary, self.word_table = vocabulary, vocabulary.make_embedding_table().to(self.device)

    def make_eval_samples(self, annotations: Sequence[Annotation]) -> list[Sample]:
        """Group sentences into evaluation samples: paragraph chunks, or single sentences if trained without them."""
        return split_paragraphs(
            group_by_paragraph(annotations), self.settings.eval_sentences if self.trained_on_paragraphs else 1
        )

    def forward(self, batch: Batch) -> Tensor:
        """Return the mean loss over the sentences of `batch`."""
        raise NotImplementedError

    def predict_spans(self, batch: Batch) -> Tensor:
        """Return (valid sentences, 2) normalized (start, end) spans, neither clamped nor sorted."""
        raise NotImplementedError

    def compute_attention(self, batch: Batch) -> list[Tensor | None]:
        """Return each sentence's (layers, clips) head-averaged attention, for a `batch` of one video."""
        raise NotImplementedError

    def get_compute_dtype(self) -> torch.dtype:
        if self.settings.precision != "auto":
            return getattr(torch, self.settings.precision)
        return torch.bfloat16 if self._is_on_supported_gpu() else torch.float32

    def should_compile(self) -> bool:
        return self._is_on_supported_gpu() if self.settings.compile == "auto" else self.settings.compile == "on"

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        dtype = self.get_compute_dtype()
        return contextlib.nullcontext() if dtype == torch.float32 else torch.autocast(self.device.type, dtype)

    def _is_on_supported_gpu(self) -> bool:
        """Return True if the device is a GPU with bfloat16 and Triton support."""
        return self.device.type == "cuda" and get_triton_unsupported_reason(self.device) is None

    def _embed_words(self, words: Tensor) -> tuple[Tensor, Tensor]:
        """Return the vectors and the padding mask of the word ids in `words`."""
        return F.embedding(words, self.word_table), words == PADDING


class ViGTGroundingModel(GroundingModel):
    """The wrapper for ViGT."""

    model_class = ViGT

    def make_eval_samples(self, annotations: Sequence[Annotation]) -> list[Sample]:
        """Group sentences by video, so that each video is encoded once. ViGT processes sentences independently."""
        return split_paragraphs(group_by_video(annotations), self.settings.eval_sentences)

    def forward(self, batch: Batch) -> Tensor:
        """Return the mean loss of `batch`, whose samples each have one video and one sentence."""
        return self.model.loss(self.model(batch.clips, *self._embed_words(batch.words[:, 0])), batch.spans[:, 0])

    def predict_spans(self, batch: Batch) -> Tensor:
        words = self._embed_words(batch.words.flatten(0, 1)[batch.valid_indices])
        return self.model.predict(batch.clips, *words, video_of=batch.valid_indices // batch.words.shape[1])

    def compute_attention(self, batch: Batch) -> list[Tensor | None]:
        if not self.model.options.reg_token:
            return [None] * len(batch.valid_indices)
        attention_maps: list[Tensor | None] = []
        for words in batch.words[0]:
            with _capture_attention_weights([layer.attention for layer in self.model.layers]) as weights:
                self.model(batch.clips, self._embed_words(words[words != PADDING][None])[0])
            attention_maps.append(torch.cat(weights)[:, 0, 1 : 1 + batch.clips.shape[1]].cpu())
        return attention_maps


class PRVGGroundingModel(GroundingModel):
    """The wrapper for PRVG."""

    model_class = PRVG

    def forward(self, batch: Batch) -> Tensor:
        return self.model.loss(self.model(batch.clips, *self._embed_words(batch.words), batch.spans), batch.spans)

    def predict_spans(self, batch: Batch) -> Tensor:
        return self.model(batch.clips, *self._embed_words(batch.words)).spans.flatten(0, 1)[batch.valid_indices]

    def compute_attention(self, batch: Batch) -> list[Tensor | None]:
        with _capture_attention_weights([self.model.decoder.attention]) as weights:
            self.predict_spans(batch)
        return list(weights[0].cpu().unbind(1))


@contextlib.contextmanager
def _capture_attention_weights(modules: Sequence[nn.MultiheadAttention]) -> Iterator[list[Tensor]]:
    """Yield a list that receives the head-averaged weights of each call to `modules`. Inputs must be unpadded."""
    weights: list[Tensor] = []

    def record_weights(module: Any, inputs: tuple[Any, ...]) -> None:
        weights.append(cast(Tensor, nn.MultiheadAttention.forward(module, *inputs[:3])[1]))

    with contextlib.ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(record_weights))
        yield weights


def make_grounding_model(settings: Settings, clip_dim: int, vocabulary: Vocabulary) -> GroundingModel:
    return {"vigt": ViGTGroundingModel, "prvg": PRVGGroundingModel}[settings.model](settings, clip_dim, vocabulary)
