"""The ops as torch modules."""

from vgkern.nn.co_attention import CoAttention
from vgkern.nn.context_query import ContextQueryAttention
from vgkern.nn.losses import GIoULoss, ProposalAttentionLoss, SpanLoss
from vgkern.nn.matcher import HungarianMatcher
from vgkern.nn.multihead import MultiheadAttention
from vgkern.nn.pickle_compat import register_legacy_names
from vgkern.nn.proposal import ProposalAttention

__all__ = [
    "CoAttention",
    "ContextQueryAttention",
    "GIoULoss",
    "HungarianMatcher",
    "MultiheadAttention",
    "ProposalAttention",
    "ProposalAttentionLoss",
    "SpanLoss",
]

register_legacy_names()
