"""Reference grounding models built on the fused kernels."""

from vgkern.models.prvg import PRVG, PRVGOptions
from vgkern.models.vigt import ViGT, ViGTOptions

__all__ = ["PRVG", "PRVGOptions", "ViGT", "ViGTOptions"]
