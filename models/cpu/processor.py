"""What the choice of kernels needs to know about this processor."""

import torch

#: With AVX2, oneDNN takes two to three times as long for a weight's gradient in channels-last as in NCHW.
SLOW_WEIGHT_GRADIENT = torch.backends.cpu.get_cpu_capability() == "AVX2"
