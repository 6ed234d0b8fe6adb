"""Ready-made kernels for NumPy arrays and PyTorch tensors, on GPUs and CPUs. docs/kernels.md describes them."""

from tilewright.kernels.attention_decode import decode_attention
from tilewright.kernels.attention_entry import attention
from tilewright.kernels.convolution import conv2d
from tilewright.kernels.dense_matmul import matmul
from tilewright.kernels.expert_matmul import grouped_matmul
from tilewright.kernels.losses import cross_entropy
from tilewright.kernels.norms import layer_norm, rms_norm
from tilewright.kernels.row_softmax import softmax
from tilewright.kernels.seeded_dropout import dropout
from tilewright.kernels.shift_convolution import shift_conv
from tilewright.kernels.support.arrays import InputError

__all__ = [
    "InputError",
    "attention",
    "conv2d",
    "cross_entropy",
    "decode_attention",
    "dropout",
    "grouped_matmul",
    "layer_norm",
    "matmul",
    "rms_norm",
    "shift_conv",
    "softmax",
]
