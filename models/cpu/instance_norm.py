"""Instance normalisation by kernels that work in channels-last. torch's own copies its input to NCHW."""

import torch
from torch import Tensor
from torch.nn import functional


def instance_norm(features: Tensor) -> Tensor:
    """Normalise each channel of each sample. It may overwrite `features`."""
    if not applies(features):
        return functional.instance_norm(features).contiguous(memory_format=torch.channels_last)
    if features.dtype != torch.float32 and not torch.compiler.is_compiling():
        # In half precision, group_norm's backward pass takes ten times as long as batch_norm's.
        return torch.cat([functional.batch_norm(one, None, None, training=True) for one in features.split(1)])
    # group_norm takes the variance in one pass, which is only accurate for centred values.
    centred = features.sub_(features.detach().mean((2, 3), keepdim=True))
    return functional.group_norm(centred, features.shape[1])


def applies(features: Tensor) -> bool:
    return features.is_cpu and not torch.compiler.is_exporting()
