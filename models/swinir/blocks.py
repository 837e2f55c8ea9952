"""Swin transformer blocks on N x H x W x C maps. Attribute names are the published checkpoints' keys."""

from torch import Tensor, nn
from torch.nn import functional

from taskzoo.models.swinir.attention import WindowAttention
from taskzoo.models.swinir.windows import Windows


class Mlp(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, hidden)
        self.fc2 = nn.Linear(hidden, width)

    def forward(self, tokens: Tensor) -> Tensor:
        mixed: Tensor = self.fc2(functional.gelu(self.fc1(tokens)))
        return mixed


class SwinBlock(nn.Module):
    def __init__(self, width: int, heads: int, window: int, mlp_ratio: float) -> None:
        super().__init__()
        self.window = window
        self.norm1 = nn.LayerNorm(width)
        self.attn = WindowAttention(width, heads, window)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = Mlp(width, round(width * mlp_ratio))

    def forward(self, tokens: Tensor, windows: Windows, keep: Tensor | None) -> Tensor:
        """`keep` scales each sample's two branches for stochastic depth: 2 x N x 1 x 1 x 1."""
        branch = windows.split(self.norm1(tokens)).view(-1, self.window**2, tokens.shape[3])
        branch = windows.join(self.attn(branch, windows.mask)).view(tokens.shape)
        tokens = tokens + branch if keep is None else tokens.addcmul(branch, keep[0])
        branch = self.mlp(self.norm2(tokens))
        return tokens + branch if keep is None else tokens.addcmul(branch, keep[1])
