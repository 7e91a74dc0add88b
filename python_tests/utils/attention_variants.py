"""A seeded generator of attention implementations, optionally with a step that the compiler must not fuse."""

import math
import random

import numpy as np
import torch
import torch.nn.functional as F

NUM_HEADS = 2

FIRST_PRODUCTS = {
    "4-D": [
        "q @ k.transpose(-2, -1)",
        "torch.matmul(q, k.permute(0, 1, 3, 2))",
        "q.matmul(k.mT)",
        "torch.einsum('bhid,bhjd->bhij', q, k)",
        "torch.einsum('b j h d, b i h d -> b h i j', k.transpose(1, 2), q.transpose(1, 2))",
        "torch.einsum('...di,...dj->...ij', [q.mT.contiguous(), k.mT.contiguous()])",
        "(k @ q.mT).transpose(2, 3).contiguous()",
        "q @ k[:, :1].mT",
    ],
    "folded": [
        "torch.bmm(q, k.transpose(1, 2))",
        "q.bmm(k.mT)",
        "torch.baddbmm(bias[0, 0], q, k.mT, beta=0.5, alpha=0.7)",
        "torch.baddbmm(q.new_empty(1), q, k.mT, beta=0)",
    ],
}
SCALES = [
    "pass",
    "s = s / math.sqrt(q.size(-1))",
    "s = 0.3 * s",
    "s *= q.shape[-1] ** -0.5",
    "s.div_(3)",
    "s = s / np.sqrt(8)",
    "s = s * bias[0, :, :1, :1].exp()",
    "s = s / (2 + bias[:, :1, :1].sigmoid())",
]
# `attn_mask` and `padding` leave one key in each row. `empty` masks every key of sample 0.
INFINITE_MASKS = [
    "s = s.masked_fill(padding[:, None, None], float('-inf'))",
    "s.masked_fill_(attn_mask, -math.inf)",
    "s = torch.where(~attn_mask, s, -math.inf)",
    "s = s.masked_fill(padding[:, None, None].expand_as(s), torch.tensor(-math.inf))",
]
ADDED_MASKS = [
    "s = s + bias",
    "s += bias[:1, :, :1]",
    "s = bias[0, 0] + s",
    "s = torch.sub(s, bias, alpha=2)",
    "s = s + empty[:, None, None].float() * -1e30",
    "s = s.masked_fill(empty[:, None, None], -1e4)",
    "s = s.masked_fill(padding[:, None, None], -2.0)",
    "s = torch.where(empty[:, None, None], torch.finfo(s.dtype).min, s)",
    "s = s.masked_fill(attn_mask[:, 1:2], -1e9)",
]
FINITE_MASKS = [
    "s = s.masked_fill(attn_mask | empty[:, None, None], -1e9)",
    "s.masked_fill_(attn_mask[:, 1:2] | padding[:, None, None], -1e4)",
    "s = s.masked_fill(empty[:, None, None], -1e30)",
]
SHIFTS = ["pass", "s = s - s.max(dim=-1, keepdim=True)[0]", "s = s - s.amax(-1, keepdim=True).detach()"]
SOFTMAXES = [
    "w = s.softmax(-1)",
    "w = F.softmax(s, dim=s.dim() - 1)",
    "w = torch.softmax(s.float(), -1).type_as(v)",
    "w = F.softmax(s, dim=-1, dtype=torch.float32).to(v.dtype)",
    "w = s.mT.softmax(-2).mT",
]
DROPOUTS = ["d = w", "d = F.dropout(w, 0.5, training=False)", "d = F.dropout(w, p=0.0)"]
SECOND_PRODUCTS = [
    "o = d @ v",
    "o = torch.einsum('...ij,...jd->...id', d, v)",
    "o = (v.mT @ d.mT).mT",
    "o = torch.matmul(d[..., 2:], v[..., 2:, :])",
    "o = d[..., 1:4] @ v[..., :3, :]",
]
RESULTS = [
    "return o",
    "return o.transpose(1, 2).contiguous().view(batch_size, -1)",
    "return o.permute(0, 2, 1, 3).reshape(batch_size, o.size(2), -1)",
    "return o, w",
    "return o, {weights}.mean(1)",
    "return o, {weights}.sum(dim=1) / NUM_HEADS",
    "return o, w[..., :2].sum(-1), s.sigmoid()",
    "unused = {weights}.mean(1); return o",
]
# Each value is (the stage that the step precedes, its code, a substring of the expected reason).
UNSUPPORTED_STEPS = {
    "clamp": ("softmax", "s = s.clamp(-1, 1)", "`clamp` is applied to the scores"),
    "soft cap": ("softmax", "s = torch.tanh(s)", "`tanh` is applied to the scores"),
    "assignment": ("softmax", "s[..., 0] = 0.0", "modified in place"),
    "write to a view": ("softmax", "s[:1].zero_()", "modified in place"),
    "gate": ("scale", "s = s * bias", "depends on both the query and the key"),
    "small fill": ("softmax", "s = s.masked_fill(attn_mask, -2.0)", "fill"),
    "modified mask": ("mask", "mask = bias.clone(); s = s + mask; mask.zero_()", "modified in place after"),
    "modified key": ("softmax", "k.data.zero_()", "the key is modified in place"),
    "wrong axis": ("dropout", "w = s.softmax(-2)", "not over the axis that the product"),
    "squared weights": ("dropout", "w = w * w", "`mul` is applied to the weights"),
    "reordered keys": ("dropout", "w = w[..., [1, 0, 2, 3, 4]]", "other than a range of keys"),
    "half precision": ("dropout", "w = w.bfloat16().float()", "rounded to torch.bfloat16"),
    "no_grad": ("dropout", "with torch.no_grad(): w = s.softmax(-1)", "grad mode"),
    "second consumer": ("second", "d = F.dropout(w, 1.0); v = v + 0 * (w + d).sum()", "before and after dropout"),
}


def generate_source(seed, unsupported_step=None):
    random_choice = random.Random(seed).choice
    layout = random_choice(list(FIRST_PRODUCTS))
    is_folded = layout == "folded"
    masks = [random_choice([*INFINITE_MASKS, "pass"]), random_choice([*ADDED_MASKS, *FINITE_MASKS, "pass"])]
    if unsupported_step:
        masks = [masks[0] if unsupported_step != "wrong axis" else "pass"]
    stages = {
        "fold": "batch_size = q.size(0); k = k.clone()"
        + ("; q, k, v = (x.flatten(0, 1) for x in (q, k, v))" if is_folded else ""),
        "first": f"s = {random_choice(FIRST_PRODUCTS[layout])}",
        "unfold": "s = s.view(batch_size, NUM_HEADS, *s.shape[1:])" if is_folded else "pass",
        "scale": random_choice(SCALES),
        "mask": "; ".join(masks),
        "softmax": "; ".join(
            ["s = s.flatten(0, 1)" if is_folded else "pass", random_choice(SHIFTS), random_choice(SOFTMAXES)]
        ),
        "dropout": random_choice(DROPOUTS),
        "second": random_choice(SECOND_PRODUCTS[: 3 if unsupported_step else None]),
        "result": "o = o.unflatten(0, (batch_size, NUM_HEADS))" if is_folded else "pass",
        "return": random_choice(RESULTS[: 3 if unsupported_step else None]).format(
            weights="d.reshape(batch_size, NUM_HEADS, *d.shape[-2:])"
        ),
    }
    if "beta=0.5" in stages["first"]:  # its bias precedes the scale and the masks
        stages["scale"] = random_choice(SCALES[:6])
        stages["mask"] = masks[0]
    if stages["return"].endswith("s.sigmoid()"):  # an in-place step would have a second consumer
        stages["softmax"] = "s = s.clone(); " + stages["softmax"]
    if unsupported_step:
        stage, code, _ = UNSUPPORTED_STEPS[unsupported_step]
        stages[stage] = f"{code}\n    {stages[stage]}"
    return "def compute_attention(q, k, v, bias, padding, attn_mask, empty):\n    " + "\n    ".join(stages.values())


def load_function(source):
    namespace = {"torch": torch, "F": F, "math": math, "np": np, "NUM_HEADS": NUM_HEADS}
    exec(source, namespace)
    return namespace["compute_attention"]


def make_inputs(batch_size=3, seqlen_q=5, seqlen_k=5):
    q, k, v = (torch.randn(batch_size, NUM_HEADS, *shape) for shape in ((seqlen_q, 8), (seqlen_k, 8), (seqlen_k, 4)))
    padding, attn_mask = torch.rand(batch_size, seqlen_k) < 0.4, torch.rand(seqlen_q, seqlen_k) < 0.4
    padding[:, -1] = attn_mask[:, -1] = False
    attn_mask[0, 1] = True
    empty_sample_mask = padding.clone()
    empty_sample_mask[0] = True
    return q, k, v, torch.randn(batch_size, NUM_HEADS, seqlen_q, seqlen_k), padding, attn_mask, empty_sample_mask
