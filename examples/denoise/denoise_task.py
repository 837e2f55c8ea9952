"""A small denoiser and its task."""

from denoise_data import DenoiseBatch
from torch import Tensor, nn

from taskzoo.core.images import write_image
from taskzoo.core.outputs import OutputFolder, Writer
from taskzoo.core.task import Task
from taskzoo.metrics.images import psnr


class Denoiser(nn.Module):
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.noise = nn.Sequential(
            nn.Conv2d(3, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, 3, 3, padding=1)
        )

    def forward(self, noisy: Tensor) -> Tensor:
        clean: Tensor = noisy - self.noise(noisy)
        return clean


class ImageWriter(Writer):
    def add(self, batch: DenoiseBatch, prediction: Tensor) -> None:
        for name, image in zip(batch.name, prediction, strict=True):
            write_image(self.folder.path(f"{name}.png"), image)


class Denoise(Task[DenoiseBatch, Tensor]):
    batch_type = DenoiseBatch
    lead_metric = "psnr"
    higher_is_better = ("psnr",)
    baseline_name = "noisy input"

    def loss(self, batch: DenoiseBatch) -> dict[str, Tensor]:
        output = self.network(batch.noisy)
        return {"mse": nn.functional.mse_loss(output, batch.clean)} | self.extra_terms(output, batch.clean)

    def predict(self, batch: DenoiseBatch) -> Tensor:
        clean: Tensor = self.network(batch.noisy)
        return clean.clamp(0, 1)

    def baseline(self, batch: DenoiseBatch) -> Tensor:
        return batch.noisy.clamp(0, 1)

    def sample_scores(self, batch: DenoiseBatch, prediction: Tensor) -> dict[str, Tensor]:
        return {"psnr": psnr(prediction, batch.clean)}

    def writer(self, folder: OutputFolder) -> Writer:
        return ImageWriter(folder)
