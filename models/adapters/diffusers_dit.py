"""diffusers' DiT (Peebles and Xie 2023), made to train as the paper's does."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from taskzoo.core.arguments import RemembersArguments
from taskzoo.core.bounds import MAX_WIDTH, BelowOne, Depth, Width, bounded
from taskzoo.errors import UserError, import_extra
from taskzoo.models.denoisers import (
    ClassCount,
    ConditionChannels,
    TimeScale,
    adapt_class_tables,
    check_sides,
    with_condition,
)

CLASS_TABLE = "class_embedder.embedding_table.weight"
Activation = Literal["gelu-approximate", "gelu", "geglu", "geglu-approximate", "swiglu", "linear-silu"]


class _Given(nn.Module):
    """Takes the place of a block's embedder, and hands on the embedding that the block is given as its time."""

    def forward(self, embedding: Tensor, _labels: None, hidden_dtype: torch.dtype | None = None) -> Tensor:
        return embedding


class DiT(nn.Module, RemembersArguments):
    """A transformer over patches, whose norms follow the time and the class.

    In diffusers each block has an embedder of its own, which hides labels by itself, so "no class" is never
    trained. Its output is also scrambled for oblong inputs. So only its layers are used, and not its `forward`.

    Args:
        channels: the channels of the image or latent, and of the output.
        num_classes: how many classes there are, which is read off the data. One more label stands for "no class".
        condition_channels: the channels of an image condition, which are read off the data.
        text_width: the channels of a caption's tokens, which are read off `task.text_encoder`.
        width: the channels of each token. DiT-B, L and XL have 768, 1024 and 1152.
        layers: the number of blocks. DiT-B, L and XL have 12, 24 and 28.
        heads: the heads of each attention. DiT-B, L and XL have 12, 16 and 16.
        patch_size: the side of the patch that a token stands for. Twice the side leaves a quarter of the tokens.
        dropout: the share of activations that each block drops in training.
        norm_eps: the epsilon of the norm before each MLP. Published weights set it.
        shared_embedder: give all blocks one embedding of the time and class, as in the paper. Published weights set it.
        time_scale: the factor on the time before it is embedded. Published weights set it.
        activation: diffusers' `activation_fn`. Published weights set it.
        attention_bias: give the attention's projections a bias. Published weights set it.
        affine_norms: diffusers' `norm_elementwise_affine`. Published weights set it.
    """

    @bounded("model")
    def __init__(
        self,
        channels: Width = 3,
        num_classes: ClassCount = 0,
        width: Width = 384,
        layers: Depth = 12,
        heads: Width = 6,
        patch_size: Annotated[int, Field(ge=1, le=64)] = 2,
        dropout: BelowOne = 0.0,
        norm_eps: Annotated[float, Field(gt=0, le=1)] = 1e-6,
        shared_embedder: bool = True,
        time_scale: TimeScale = 1.0,
        activation: Activation = "gelu-approximate",
        attention_bias: bool = True,
        affine_norms: bool = False,
        text_width: Annotated[int, Field(ge=0, le=MAX_WIDTH)] = 0,
        condition_channels: ConditionChannels = 0,
    ) -> None:
        super().__init__()
        if width % heads or width % 4:
            raise UserError(f"model.width={width} must be a multiple of 4, and of model.heads={heads}.")
        self.channels = channels
        self.condition_channels = condition_channels
        self.num_classes = num_classes
        self.width = width
        self.size_multiple: int = patch_size
        self.time_scale = time_scale
        self.config = {
            "in_channels": channels + condition_channels,
            "out_channels": channels,
            "num_embeds_ada_norm": num_classes,
            "num_attention_heads": heads,
            "attention_head_dim": width // heads,
            "num_layers": layers,
            "patch_size": patch_size,
            "dropout": dropout,
            "norm_eps": norm_eps,
            "activation_fn": activation,
            "attention_bias": attention_bias,
            "norm_elementwise_affine": affine_norms,
        }
        stock = _stock_network(self.config, patch_size)
        self.patches = stock.pos_embed.proj
        owners = stock.transformer_blocks[: 1 if shared_embedder else layers]
        self.embedders = nn.ModuleList(block.norm1.emb for block in owners)
        self.transformer_blocks = stock.transformer_blocks
        self.proj_out_1 = stock.proj_out_1
        self.proj_out_2 = stock.proj_out_2
        for block in self.transformer_blocks:
            block.norm1.emb.class_embedder.dropout_prob = 0  # the task hides labels, once for all blocks
            block.norm1.emb = _Given()
        self._initialise()
        self.text_projection = self._add_cross_attention(text_width, heads, dropout) if text_width else None

    def _initialise(self) -> None:
        """As in the paper: every block starts as the identity, and the output as zero."""
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
                nn.init.xavier_uniform_(layer.weight.flatten(1))
                nn.init.zeros_(layer.bias)
        for parameter in self.embedders.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02)
        for layer in (
            self.proj_out_1,
            self.proj_out_2,
            *(block.norm1.linear for block in self.transformer_blocks),
        ):
            nn.init.zeros_(layer.weight)

    def _add_cross_attention(self, text_width: int, heads: int, dropout: float) -> nn.Module:
        """As in PixArt, it follows self-attention and starts at zero. Return the MLP that the text goes through."""
        width = self.width
        for block in self.transformer_blocks:
            block.norm2 = nn.LayerNorm(width, eps=1e-6, elementwise_affine=False)
            block.attn2 = type(block.attn1)(
                width, width, heads, dim_head=width // heads, dropout=dropout, bias=True
            )
            for parameter in block.attn2.to_out.parameters():
                nn.init.zeros_(parameter)
        return nn.Sequential(nn.Linear(text_width, width), nn.GELU("tanh"), nn.Linear(width, width))

    def blocks(self) -> list[nn.Module]:
        return list(self.transformer_blocks)

    def adapt_classes(
        self, state: Mapping[str, Tensor], old: Sequence[str], new: Sequence[str]
    ) -> dict[str, Tensor]:
        return adapt_class_tables(state, [key for key in state if key.endswith(CLASS_TABLE)], old, new)

    def forward(
        self,
        noisy: Tensor,
        time: Tensor,
        labels: Tensor | None = None,
        *,
        condition: Tensor | None = None,
        text: Tensor | None = None,
        text_mask: Tensor | None = None,
        hidden: list[Tensor] | None = None,
    ) -> Tensor:
        check_sides("DiT", noisy, self.size_multiple)
        count = noisy.shape[0]
        if labels is None:
            labels = torch.full((count,), self.num_classes, device=noisy.device)
        time = (self.time_scale * time.float()).flatten().expand(count)
        embeddings = [embedder(time, labels, hidden_dtype=noisy.dtype) for embedder in self.embedders]
        patches = self.patches(with_condition(noisy, condition, self.condition_channels)).permute(0, 2, 3, 1)
        _, rows, columns, width = patches.shape
        tokens = (patches + _positions(rows, columns, width, noisy.device).to(noisy.dtype)).flatten(1, 2)
        attended = self._attended(text, text_mask)
        for index, block in enumerate(self.transformer_blocks):
            tokens = block(tokens, timestep=embeddings[index % len(embeddings)], **attended)
            if hidden is not None:
                hidden.append(tokens)
        shift, scale = self.proj_out_1(functional.silu(embeddings[0]))[:, None].chunk(2, dim=2)
        tokens = self.proj_out_2(functional.layer_norm(tokens, (width,), eps=1e-6) * (1 + scale) + shift)
        side = self.size_multiple
        pixels: Tensor = tokens.reshape(count, rows, columns, side, side, self.channels)
        return pixels.permute(0, 5, 1, 3, 2, 4).reshape(noisy.shape)

    def _attended(self, text: Tensor | None, mask: Tensor | None) -> dict[str, Tensor | None]:
        """Return the blocks' arguments for cross-attention."""
        if (text is None) != (self.text_projection is None):
            raise UserError(f"This DiT was trained {'with' if text is None else 'without'} text.")
        if self.text_projection is None:
            return {}
        return {
            "encoder_hidden_states": self.text_projection(text),
            "encoder_attention_mask": None if mask is None else mask[:, None],
        }

    def to_diffusers(self, size: tuple[int, int]) -> tuple[nn.Module, float]:
        if self.text_projection is not None:
            raise UserError(
                "format=diffusers: it has no class for this network. Its DiT has no cross-attention, and PixArt's "
                "blocks share one modulation, where these each have their own. Export to .safetensors or .onnx."
            )
        if size[0] != size[1]:
            raise UserError(
                "format=diffusers: its DiT scrambles inputs that are not square. Export to .safetensors or .onnx."
            )
        own = self.state_dict()
        stock = _stock_network(self.config, size[0])
        stock.load_state_dict({key: own[own_name(key, len(self.embedders))] for key in stock.state_dict()})
        return stock, self.time_scale


def own_name(key: str, embedders: int) -> str:
    """Return the name here of a tensor of DiTTransformer2DModel."""
    block, _, inside = key.removeprefix("transformer_blocks.").partition(".norm1.emb.")
    return (
        f"embedders.{int(block) % embedders}.{inside}" if inside else key.replace("pos_embed.proj", "patches")
    )


def _stock_network(config: Mapping[str, Any], side: int) -> Any:
    diffusers = import_extra("diffusers", "diffusers", "model=dit")
    return diffusers.DiTTransformer2DModel(**config, sample_size=side)


def _positions(rows: int, columns: int, width: int, device: torch.device) -> Tensor:
    """Return rows x columns x width: sines and cosines of each patch's column, and then of its row."""
    frequencies = 10000 ** -(torch.arange(width // 4, device=device) / (width // 4))
    across = torch.arange(columns, device=device)[None, :, None] * frequencies
    down = torch.arange(rows, device=device)[:, None, None] * frequencies
    return torch.cat(torch.broadcast_tensors(across.sin(), across.cos(), down.sin(), down.cos()), 2)
