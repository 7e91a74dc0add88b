"""DETR-VG and Language DETR-VG, the baselines of the PRVG paper (its figure 5), as a standard PyTorch training script.

    python examples/detr_vg.py [--model language] [--vgkern [--compile]]
    python examples/detr_vg.py --train FILE --val FILE --durations CSV... --features PATH --glove FILE

Only `vgkern.swap` and `compute_fused_set_loss` use the kernels; vgkern.data only reads files. The baseline matcher
requires scipy and synchronizes with the device. With --vgkern there is no sync, so a step compiles as one graph.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import vgkern
from vgkern.data import arrays, paragraphs, synthetic
from vgkern.data.batches import Batch, BatchSpec, GroundingDataset
from vgkern.data.output_files import open_output, require_replaceable
from vgkern.data.vocabulary import PADDING, read_glove

QUERY_COUNT, CLIP_COUNT, BATCH_SIZE, CANDIDATE_COUNT, BEAM_WIDTH = 10, 32, 64, 3, 16
type SetLoss = Callable[[Tensor, Tensor, Tensor], Tensor]


class DetrVG(nn.Module):
    """A DETR with temporal queries. With `language_queries`, the sentence is added to the queries."""

    def __init__(
        self, clip_dim: int, word_vectors: Tensor, language_queries: bool, dropout: float, embed_dim: int = 64
    ) -> None:
        super().__init__()
        self.language_queries = language_queries
        self.embedding = nn.Embedding.from_pretrained(word_vectors)
        self.lstm = nn.LSTMCell(word_vectors.shape[1], embed_dim)  # torch.compile does not support nn.LSTM
        self.clip_projection = nn.Linear(clip_dim, embed_dim)
        self.positions = nn.Parameter(0.2 * torch.randn(CLIP_COUNT, embed_dim))
        self.queries = nn.Parameter(torch.randn(QUERY_COUNT, embed_dim))
        self.transformer = nn.Transformer(embed_dim, 4, 1, 2, 2 * embed_dim, dropout, batch_first=True)
        self.span_head = nn.Sequential(nn.Linear(embed_dim, embed_dim), nn.ReLU(), nn.Linear(embed_dim, 2))
        self.confidence_head = nn.Linear(embed_dim, 1)

    def encode_sentences(self, tokens: Tensor) -> Tensor:
        """Return the LSTM state after each sentence's last word."""
        state, hidden_states = None, []
        for word in self.embedding(tokens).unbind(1):
            state = self.lstm(word, state)
            hidden_states.append(state[0])
        last_word_indices = (tokens != PADDING).sum(1) - 1
        return torch.stack(hidden_states)[last_word_indices, torch.arange(len(tokens), device=tokens.device)]

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return QUERY_COUNT (start, end) spans and their logits for each sentence."""
        tokens = batch.words.flatten(0, 1)[batch.valid_indices]
        sentence = self.encode_sentences(tokens)[:, None]
        clips = self.clip_projection(batch.clips)[batch.valid_indices // batch.words.shape[1]]
        queries = self.queries.expand(len(tokens), -1, -1)
        if self.language_queries:
            decoder_output = self.transformer(clips + self.positions, queries + sentence)
        else:
            decoder_output = self.transformer(clips * sentence + self.positions, queries)
        center, width = self.span_head(decoder_output).sigmoid().unbind(-1)
        return torch.stack([center - width / 2, center + width / 2], -1), self.confidence_head(decoder_output)[..., 0]


def compute_giou(a: Tensor, b: Tensor) -> Tensor:
    intersection = a[..., 1].minimum(b[..., 1]) - a[..., 0].maximum(b[..., 0])
    return intersection / (a[..., 1].maximum(b[..., 1]) - a[..., 0].minimum(b[..., 0]))


def compute_torch_set_loss(spans: Tensor, logits: Tensor, targets: Tensor) -> Tensor:
    """Compute the set loss, matching each of the (sentences, moments, 2) `targets` to one query with scipy."""
    from scipy.optimize import linear_sum_assignment

    with torch.no_grad():
        gious = compute_giou(spans[:, :, None], targets[:, None])
        costs = 2 * torch.cdist(spans, targets, p=1) - 2 * gious - logits.sigmoid()[..., None]
        matched_indices = torch.tensor([linear_sum_assignment(cost.T)[1].tolist() for cost in costs.cpu().numpy()]).to(
            spans.device
        )
    matched_spans = spans.gather(1, matched_indices[..., None].expand(-1, -1, 2))
    confidence_loss = F.binary_cross_entropy_with_logits(
        logits, torch.zeros_like(logits).scatter(1, matched_indices, 1.0)
    )
    return (
        2 * (matched_spans - targets).abs().sum(-1).mean()
        + 2 * (1 - compute_giou(matched_spans, targets)).mean()
        + 4 * confidence_loss
    )


def compute_fused_set_loss(spans: Tensor, logits: Tensor, targets: Tensor) -> Tensor:
    """Compute the same loss with vgkern.set_loss. A sigmoid equals a softmax against a background logit of 0."""
    class_logits, valid_mask = F.pad(logits[..., None], (0, 1)), torch.ones_like(targets[..., 0], dtype=torch.bool)
    l1_loss, overlap_loss, confidence_loss = vgkern.set_loss(
        spans[None],
        class_logits[None],
        targets,
        valid_mask,
        fmt="start_end",
        cost_span=2,
        cost_giou=2,
        cost_class=1,
        eos_coef=1,
    )
    return (4 * l1_loss + 2 * overlap_loss + 4 * confidence_loss).sum()  # l1_loss averages over start and end


def compute_step_loss(model: DetrVG, batch: Batch, set_loss: SetLoss) -> Tensor:
    spans, logits = model(batch)
    return set_loss(spans, logits, batch.spans)


def run_ordered_beam_search(spans: Tensor, logits: Tensor) -> Tensor:
    """Select one of each sentence's top spans, minimizing start-time inversions and then maximizing confidence."""
    scores, candidates = F.logsigmoid(logits).topk(CANDIDATE_COUNT)
    beams: list[tuple[int, float, float, list[int]]] = [(0, 0.0, -1.0, [])]  # inversions, cost, last start, queries
    for sentence_spans, sentence_scores, sentence_candidates in zip(
        spans.tolist(), scores.tolist(), candidates.tolist(), strict=True
    ):
        beams = sorted(
            (
                inversion_count + (sentence_spans[query][0] < start),
                cost - score,
                sentence_spans[query][0],
                [*query_indices, query],
            )
            for inversion_count, cost, start, query_indices in beams
            for score, query in zip(sentence_scores, sentence_candidates, strict=True)
        )[:BEAM_WIDTH]
    return spans[range(len(spans)), beams[0][3]]


@torch.no_grad()
def evaluate_model(
    model: DetrVG, dataset: GroundingDataset, samples: Sequence[tuple[int, ...]], device: torch.device
) -> str:
    batch_specs = [BatchSpec(samples[start : start + BATCH_SIZE]) for start in range(0, len(samples), BATCH_SIZE)]
    single_gious, paragraph_gious = [], []
    for batch_spec, batch in zip(batch_specs, dataset.iterate_batches(batch_specs, device), strict=True):
        spans, logits = model.eval()(batch)
        targets, sentence_counts = (
            batch.spans.flatten(0, 1)[batch.valid_indices],
            [len(sample) for sample in batch_spec.samples],
        )
        single_gious.append(compute_giou(spans[range(len(spans)), logits.argmax(1)], targets))
        paragraph_gious.append(
            compute_giou(
                torch.cat(
                    list(map(run_ordered_beam_search, spans.split(sentence_counts), logits.split(sentence_counts)))
                ),
                targets,
            )
        )
    single_miou, paragraph_miou = (
        100 * torch.cat(values).clamp(min=0).mean() for values in (single_gious, paragraph_gious)
    )
    return f"mIoU {single_miou:.2f} for single sentences, {paragraph_miou:.2f} for paragraphs"


def load_weights(path: Path) -> dict[str, Tensor]:
    """Load a state dict. Version 0.1.0 saved an nn.LSTM, whose parameter names differ only in the suffix "_l0"."""
    with arrays.wrap_load_errors(str(path)):
        return {name.removesuffix("_l0"): weights for name, weights in arrays.load_tensors(path).items()}


def main(argv: Sequence[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=["detr", "language"], default="detr")
    parser.add_argument("--vgkern", action="store_true", help="use the kernels")
    parser.add_argument("--compile", action="store_true", help="with --vgkern: compile the step, with fullgraph=True")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--dropout", type=float, default=0.1)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    for name in "train", "val", "features", "glove", "load", "save":
        parser.add_argument(f"--{name}", metavar="PATH")
    parser.add_argument("--durations", nargs="+", metavar="CSV")
    arguments = parser.parse_args(argv)
    if arguments.compile and not arguments.vgkern:
        parser.error("--compile requires --vgkern, since scipy's matcher breaks the graph")

    if any(input_paths := [arguments.train, arguments.val, arguments.features, arguments.glove]):
        if not all(input_paths):
            parser.error(f"--train, --val, --features and --glove must be passed together, got {input_paths}")
        train_annotations, val_annotations = (
            vgkern.data.read_annotations(path, arguments.durations) for path in input_paths[:2]
        )
        if unlabeled_count := sum(not record.windows for record in val_annotations):
            parser.error(f"--val has {unlabeled_count} sentences without a span, expected a span for each")
        train_annotations, features = (
            paragraphs.clamp_to_videos(train_annotations).annotations,
            vgkern.data.open_features(arguments.features),
        )
        vocabulary = read_glove(arguments.glove, (record.sentence for record in train_annotations + val_annotations))
    else:
        print("The clips and sentences are synthetic.")
        annotations, features, vocabulary = synthetic.generate_dataset(1200)  # type: ignore[assignment]
        train_annotations, val_annotations = annotations[:-600], annotations[-500:]

    torch.manual_seed(0)
    model = DetrVG(
        features[train_annotations[0].video_id].shape[1],
        vocabulary.make_embedding_table(),
        arguments.model == "language",
        arguments.dropout,
    )
    optimizer = torch.optim.Adam(model.to(arguments.device).parameters(), 2e-4)
    set_loss = compute_torch_set_loss
    if arguments.vgkern:
        vgkern.swap(model)
        set_loss = compute_fused_set_loss
    compute_loss = torch.compile(compute_step_loss, fullgraph=True) if arguments.compile else compute_step_loss
    if arguments.load:
        model.load_state_dict(load_weights(Path(arguments.load)))
    if arguments.save:
        parameter_names = model.state_dict().keys()
        require_replaceable(
            Path(arguments.save), lambda path: load_weights(path).keys() == parameter_names, "a DetrVG state dict"
        )

    batch_specs = [
        BatchSpec([(index,) for index in row])
        for row in torch.randint(len(train_annotations), (arguments.steps, BATCH_SIZE)).tolist()
    ]
    batches = GroundingDataset(train_annotations, features, vocabulary, CLIP_COUNT, "average").iterate_batches(
        batch_specs, arguments.device
    )
    losses, start_time = [], time.perf_counter()
    for step, batch in enumerate(batches, 1):
        if arguments.compile:  # each word count triggers a recompilation, so pad to a multiple of 16
            batch = batch._replace(words=F.pad(batch.words, (0, -batch.words.shape[2] % 16), value=PADDING))
        loss = compute_loss(model, batch, set_loss)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
        if step % 50 == 0:
            print(
                f"step {step}: loss {losses[-1]:.6f}, {(time.perf_counter() - start_time) / step * 1e3:.1f} ms per step"
            )
    if arguments.save:
        with open_output(Path(arguments.save)) as file:
            torch.save(model.state_dict(), file)
    samples = paragraphs.split_paragraphs(paragraphs.group_by_paragraph(val_annotations), 8)
    print(
        evaluate_model(
            model,
            GroundingDataset(val_annotations, features, vocabulary, CLIP_COUNT, "average"),
            samples,
            arguments.device,
        )
    )
    return losses


if __name__ == "__main__":
    main()
