"""Small folders as diffusers saves them."""

import pytest
import torch

from taskzoo.datamodules.demo.digits import load_digits


def randomised(network, std=0.1):
    """New networks have layers of zeros, behind which no mistake would show."""
    for parameter in network.parameters():
        parameter.data += std * torch.randn_like(parameter)
    return network.eval()


def autoencoder(channels=1, **config):
    """It halves the sides, and its latents have 2 channels."""
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    shape = {"block_out_channels": [8, 8], "norm_num_groups": 2, "latent_channels": 2, "scaling_factor": 0.8}
    settings = {"in_channels": channels, "out_channels": channels, **blocks, **shape, **config}
    return pytest.importorskip("diffusers").AutoencoderKL(**settings).eval()


def fit_autoencoder(folder, steps=40):
    """Fit one to the bundled digits, and save it with the scale that gives its latents unit variance."""
    network = autoencoder()
    digits = torch.from_numpy(load_digits()[0])[:, None] * 2 - 1
    optimizer = torch.optim.Adam(network.parameters(), lr=1e-2)
    for _ in range(steps):
        images = digits[torch.randint(len(digits), (16,))]
        latents = network.encode(images).latent_dist
        error = (network.decode(latents.sample()).sample - images).square().mean()
        optimizer.zero_grad()
        (error + 1e-4 * latents.kl().mean()).backward()
        optimizer.step()
    with torch.no_grad():
        network.register_to_config(
            scaling_factor=1 / float(network.encode(digits[:200]).latent_dist.mean.std())
        )
    network.save_pretrained(folder)
    return folder
