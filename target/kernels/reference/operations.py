"""All the plain operations together."""

from target.kernels.reference.attention import AttentionKernels
from target.kernels.reference.deepseek import DeepSeekKernels
from target.kernels.reference.products import ProductKernels
from target.kernels.reference.recurrent import RecurrentKernels
from target.kernels.reference.router import RouterKernels
from target.kernels.reference.rows import RowKernels
from target.kernels.reference.sampling import SamplingKernels
from target.kernels.reference.trees import TreeKernels


class Operations(
    ProductKernels,
    RowKernels,
    AttentionKernels,
    DeepSeekKernels,
    RecurrentKernels,
    RouterKernels,
    SamplingKernels,
    TreeKernels,
):
    """What the fused operations are made of."""
