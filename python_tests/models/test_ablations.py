"""Each model option matches its paper's equations, which are reimplemented here from the state dict."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F

from python_tests.utils.moment_detr import compute_naive_giou
from vgkern.models import PRVG, PRVGOptions, ViGT, ViGTOptions

CLIP_COUNT, CLIP_DIM, WORD_DIM = 10, 7, 6
WORD_COUNTS = (5, 2, 3)
TARGETS = torch.tensor([[0.12, 0.47], [0.83, 0.99], [0.25, 0.95]])
OVERLAPPED_CLIPS = (range(1, 5), range(8, 10), range(2, 10))

SMALL_OPTIONS = {"width": 16, "heads": 2, "hidden": 24}
SMALL_VIGT_OPTIONS = SMALL_OPTIONS | {"layers": 2, "convolutions": 2, "kernel_size": 3}
SMALL_PRVG_OPTIONS = SMALL_OPTIONS | {"lstm_layers": 2}
SIZE_CHANGES = [{}, {"width": 12}, {"heads": 4}, {"hidden": 8}]
VIGT_CHANGES = [
    *SIZE_CHANGES,
    {"layers": 3},
    {"convolutions": 0},
    {"kernel_size": 5},
    {"reg_token": False},
    {"feature_encoder": False},
    {"co_attention": False},
    {"feature_encoder": False, "co_attention": False},
    {"shared_encoder": False},
    {"co_attention_first": True},
    {"co_attention_first": True, "shared_encoder": False},
    {"l1_weight": 0.0},
    {"overlap_weight": 0.0},
    {"foreground_weight": 0.0},
]
PRVG_CHANGES = [
    *SIZE_CHANGES,
    {"lstm_layers": 1},
    {"l1_weight": 0.0},
    {"overlap_weight": 0.0},
    {"overlap": "iou"},
    {"overlap": "diou"},
    {"attention_loss": "positionwise"},
    {"attention_loss": "none"},
    {"attention_weight": 1.443},
]


def compute_affine(x, weight, bias=None):
    return x @ weight.T + (0 if bias is None else bias)


def add_sinusoids(x):
    length, width = x.shape
    angles = [[position / 10000 ** (column // 2 * 2 / width) for column in range(width)] for position in range(length)]
    angles = torch.tensor(angles, dtype=x.dtype)
    return x + torch.where(torch.arange(width) % 2 == 0, angles.sin(), angles.cos())


class Reference:
    """A float64 implementation for one unpadded sample. It records the weights that it uses, and checks their sizes."""

    def __init__(self, model, options):
        self.options, self.state, self.used_names = options, model.state_dict(), set()

    def get_weight(self, name):
        self.used_names.add(name)
        return self.state[name].double()

    def apply_linear(self, name, x):
        return compute_affine(x, self.get_weight(f"{name}.weight"), self.get_weight(f"{name}.bias"))

    def apply_norm(self, name, x):
        return F.layer_norm(x, [self.options.width], self.get_weight(f"{name}.weight"), self.get_weight(f"{name}.bias"))

    def apply_feed_forward(self, name, x):
        hidden_states = self.apply_linear(f"{name}.feed_forward.expand", x).relu()
        assert hidden_states.shape[-1] == self.options.hidden
        return self.apply_linear(f"{name}.feed_forward.contract", hidden_states)

    def compute_attention(self, query, key, value):
        """Return the concatenated head outputs and the head-averaged weights."""
        heads = list(zip(*(x.chunk(self.options.heads, 1) for x in (query, key, value)), strict=True))
        weights = torch.stack([(q @ k.T / math.sqrt(q.shape[1])).softmax(1) for q, k, _ in heads])
        return torch.cat(
            [head_weights @ v for head_weights, (_, _, v) in zip(weights, heads, strict=True)], 1
        ), weights.mean(0)

    def apply_multihead_attention(self, name, x, context):
        projection = self.get_weight(f"{name}.in_proj_weight"), self.get_weight(f"{name}.in_proj_bias")
        (query, _, _), (_, key, value) = (compute_affine(tokens, *projection).chunk(3, 1) for tokens in (x, context))
        attention_output, weights = self.compute_attention(query, key, value)
        return self.apply_linear(f"{name}.out_proj", attention_output), weights

    def apply_post_norm(self, name, x, attention_output):
        x = self.apply_norm(f"{name}.attention_norm", x + attention_output)
        return self.apply_norm(f"{name}.feed_forward_norm", x + self.apply_feed_forward(name, x))

    def apply_span_head(self, x):
        return self.apply_linear(
            "span_head.4", self.apply_linear("span_head.2", self.apply_linear("span_head.0", x).relu()).relu()
        ).sigmoid()


class ViGTReference(Reference):
    def apply_pre_norm(self, name, x):
        norm_output = self.apply_norm(f"{name}.attention_norm", x)
        x = x + self.apply_multihead_attention(f"{name}.attention", norm_output, norm_output)[0]
        return x + self.apply_feed_forward(name, self.apply_norm(f"{name}.feed_forward_norm", x))

    def apply_feature_encoder(self, name, x):
        """Apply eq. 2."""
        x, kernel_size = add_sinusoids(x), self.options.kernel_size
        conv_output = self.apply_norm(f"{name}.norm", x)
        for index in range(self.options.convolutions):
            neighbors = F.pad(conv_output, (0, 0, kernel_size // 2, kernel_size // 2)).unfold(0, kernel_size, 1)
            depthwise_output = (neighbors * self.get_weight(f"{name}.convolutions.{index}.depthwise.weight")[:, 0]).sum(
                2
            )
            conv_output = self.apply_linear(f"{name}.convolutions.{index}.pointwise", depthwise_output).relu()
        return self.apply_pre_norm(f"{name}.layer", x + conv_output)

    def encode_inputs(self, clips, words):
        """Apply eq. 3. In the unshared model of table 7, the words use a separate encoder."""
        word_encoder_name = "encoders.0" if self.options.shared_encoder else "encoders.1"
        return self.apply_feature_encoder("encoders.0", clips), self.apply_feature_encoder(word_encoder_name, words)

    def apply_co_attention(self, clips, words):
        """Apply eq. 4 and 5."""
        clip_query, *clip_memory = self.apply_linear("co_attention.attention.x_in_proj", clips).chunk(3, 1)
        word_query, *word_memory = self.apply_linear("co_attention.attention.y_in_proj", words).chunk(3, 1)
        clip_context = self.apply_linear(
            "co_attention.attention.x_out_proj", self.compute_attention(clip_query, *word_memory)[0]
        )
        word_context = self.apply_linear(
            "co_attention.attention.y_out_proj", self.compute_attention(word_query, *clip_memory)[0]
        )
        return (
            self.apply_post_norm("co_attention.clip_tail", clips, clip_context),
            self.apply_post_norm("co_attention.word_tail", words, word_context),
        )

    def predict_span_and_foreground(self, clips, words):
        options = self.options
        clips, words = self.apply_linear("clip_projection", clips), self.apply_linear("word_projection", words)
        stages = [self.encode_inputs] * options.feature_encoder + [
            self.apply_co_attention
        ] * options.co_attention  # table 4
        for stage in reversed(stages) if options.co_attention_first else stages:  # table 8
            clips, words = stage(clips, words)
        reg_tokens = [self.get_weight("reg_token")[0]] if options.reg_token else []
        tokens = add_sinusoids(torch.cat([*reg_tokens, clips, words]))
        for index in range(options.layers):  # eq. 6
            tokens = self.apply_pre_norm(f"layers.{index}", tokens)
        clips, pooled_token = tokens[len(reg_tokens) : len(reg_tokens) + CLIP_COUNT], tokens[0]
        if not options.reg_token:  # section 4.3.1: attentive regression from the transformed clips
            scores = compute_affine(
                self.apply_linear("pooling.score.0", clips).tanh(), self.get_weight("pooling.score.2.weight")
            )
            pooled_token = scores[:, 0].softmax(0) @ clips
        center, width = self.apply_span_head(pooled_token)
        return torch.stack([center - width / 2, center + width / 2]), self.apply_linear("foreground_head", clips)[:, 0]

    def compute_loss(self, span, foreground, target, overlapped_clips):
        """Compute eq. 9 to 12. All errors are below 1, where smooth L1 is half the squared error."""
        likelihoods = [
            probability if clip in overlapped_clips else 1 - probability
            for clip, probability in enumerate(foreground.sigmoid())
        ]
        return (
            self.options.l1_weight * (span - target).square().sum() / 2
            + self.options.overlap_weight * (1 - compute_naive_giou(span, target, "start_end"))
            - self.options.foreground_weight * torch.stack(likelihoods).log().mean()
        )


class PRVGReference(Reference):
    def encode_sentence(self, words):
        """Return the top LSTM layer's state after the last word (section 3.2)."""
        for layer in range(self.options.lstm_layers):
            input_weights, state_weights = (
                [
                    self.get_weight(f"sentence_encoder.lstm.{parameter_name}_{side}_l{layer}")
                    for parameter_name in ("weight", "bias")
                ]
                for side in ("ih", "hh")
            )
            states = [cell := words.new_zeros(self.options.width)]
            for word in words:
                input_gate, forget_gate, cell_gate, output_gate = (
                    compute_affine(word, *input_weights) + compute_affine(states[-1], *state_weights)
                ).chunk(4)
                cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * cell_gate.tanh()
                states.append(output_gate.sigmoid() * cell.tanh())
            words = torch.stack(states[1:])
        return words[-1]

    def apply_layer(self, name, x, context=None):
        """Apply eq. 3 or, with the clips as `context`, eq. 4."""
        x = add_sinusoids(x)
        attention_output, weights = self.apply_multihead_attention(
            f"{name}.attention", x, x if context is None else context
        )
        return self.apply_norm(f"{name}.norm", self.apply_post_norm(f"{name}.tail", x, attention_output)), weights

    def predict_spans_and_attention(self, clips, sentences):
        video, _ = self.apply_layer(
            "video_encoder", self.apply_linear("clip_projection", clips / clips.norm(dim=1, keepdim=True))
        )
        paragraph, _ = self.apply_layer("paragraph_encoder", torch.stack([*map(self.encode_sentence, sentences)]))
        decoder_output, attention = self.apply_layer("decoder", paragraph, video)
        return self.apply_span_head(decoder_output), attention

    def compute_loss(self, span, attention, target, overlapped_clips):
        """Compute eq. 5 to 8 for one sentence."""
        (start, end), (true_start, true_end) = span, target
        assert start < end
        intersection = (min(end, true_end) - max(start, true_start)).clamp(min=0)
        iou = intersection / (end - start + true_end - true_start - intersection)
        enclosing_length = max(end, true_end) - min(start, true_start)
        diou = iou - ((span.mean() - target.mean()) / enclosing_length) ** 2
        iou_score = {"iou": iou, "diou": diou, "giou": compute_naive_giou(span, target, "start_end")}[
            self.options.overlap
        ]
        window_attention = attention[list(overlapped_clips)]
        attention_losses = {
            "positionwise": -window_attention.log().mean(),
            "proposal": -window_attention.sum().log(),
            "none": 0,
        }
        return (
            self.options.l1_weight * (span - target).abs().sum()
            + self.options.overlap_weight * (1 - iou_score)
            + self.options.attention_weight * attention_losses[self.options.attention_loss]
        )


def make_model(model_class, options):
    """Build a model with noise added to every parameter, so that no LayerNorm is the identity and no bias is zero."""
    model = model_class(CLIP_DIM, WORD_DIM, **options).eval().requires_grad_(False)
    for weight in model.parameters():
        weight += 0.1 * torch.randn_like(weight)
    return model


def make_padded_sentences():
    words = torch.randn(len(WORD_COUNTS), max(WORD_COUNTS), WORD_DIM)
    padding = torch.arange(max(WORD_COUNTS)) >= torch.tensor(WORD_COUNTS)[:, None]
    return words, padding, [sentence[:count].double() for sentence, count in zip(words, WORD_COUNTS, strict=True)]


def assert_matches(actual, expected):
    torch.testing.assert_close(actual, expected.float())


@pytest.mark.parametrize("changes", VIGT_CHANGES, ids=str)
def test_vigt_matches_paper_equations(changes):
    model = make_model(ViGT, SMALL_VIGT_OPTIONS | changes)
    reference = ViGTReference(model, ViGTOptions(**SMALL_VIGT_OPTIONS | changes))
    clips, (words, padding, sentences) = torch.randn(len(TARGETS), CLIP_COUNT, CLIP_DIM), make_padded_sentences()
    spans, foreground = zip(*map(reference.predict_span_and_foreground, clips.double(), sentences), strict=True)
    losses = list(map(reference.compute_loss, spans, foreground, TARGETS.double(), OVERLAPPED_CLIPS))

    output = model(clips, words, padding)
    assert_matches(output.spans, torch.stack(spans))
    assert_matches(output.foreground, torch.stack(foreground))
    assert_matches(model.loss(output, TARGETS), torch.stack(losses).mean())
    assert reference.used_names == reference.state.keys()


@pytest.mark.parametrize("changes", PRVG_CHANGES, ids=str)
def test_prvg_matches_paper_equations(changes):
    model = make_model(PRVG, SMALL_PRVG_OPTIONS | changes)
    # Bias the spans to be ordered and disjoint from the second target, since GIoU and IoU differ only then.
    model.state_dict()["span_head.4.bias"].copy_(torch.tensor([-1.5, 0.5]))
    reference = PRVGReference(model, PRVGOptions(**SMALL_PRVG_OPTIONS | changes))
    clips, (words, padding, sentences) = torch.randn(CLIP_COUNT, CLIP_DIM), make_padded_sentences()
    spans, attention = reference.predict_spans_and_attention(clips.double(), sentences)
    assert spans[1, 1] < TARGETS[1, 0]
    losses = list(map(reference.compute_loss, spans, attention, TARGETS.double(), OVERLAPPED_CLIPS))

    output = model(clips[None], words[None], padding[None], TARGETS[None])
    assert_matches(output.spans[0], spans)
    assert_matches(model.loss(output, TARGETS[None]), torch.stack(losses).mean())
    assert reference.used_names == reference.state.keys()


@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize(
    "model_class, options, attention_count", [(ViGT, SMALL_VIGT_OPTIONS, 4), (PRVG, SMALL_PRVG_OPTIONS, 3)]
)
def test_dropout_applies_to_every_attention(model_class, options, attention_count, dropout):
    model = make_model(model_class, options | {"dropout": dropout}).train()
    attentions = [module for name, module in model.named_modules() if name.endswith(".attention")]
    assert [module.dropout for module in attentions] == [dropout] * attention_count
    words, padding, _ = make_padded_sentences()
    words, padding = (words, padding) if model_class is ViGT else (words[None], padding[None])
    inputs = torch.randn(len(words), CLIP_COUNT, CLIP_DIM), words, padding
    assert torch.equal(model(*inputs).spans, model(*inputs).spans) == (dropout == 0)


@pytest.mark.parametrize("options, changes", [(ViGTOptions, VIGT_CHANGES), (PRVGOptions, PRVG_CHANGES)])
def test_every_option_is_covered(options, changes):
    assert {field.name for field in dataclasses.fields(options)} == {"dropout"}.union(*changes)
