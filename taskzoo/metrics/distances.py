"""The distances that `task.metrics` asks for, from the choice of samples to the feeding of metrics."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Protocol

from torch import Tensor
from torchmetrics import Metric, SumMetric

from taskzoo.core.seeds import derive_seed
from taskzoo.metrics.frechet import FrechetDistance, KernelDistance
from taskzoo.models.image_features import Dinov2Features, ImageFeatures, InceptionFeatures

log = logging.getLogger(__name__)

DistanceName = Literal["fid", "kid", "fd_dinov2"]
NETWORKS: dict[str, type[ImageFeatures]] = {
    "fid": InceptionFeatures,
    "kid": InceptionFeatures,
    "fd_dinov2": Dinov2Features,
}
#: What each score is called when its network has other weights than those that define it.
OTHER_NAMES = {"fid": "fd_other_inception", "kid": "kd_other_inception", "fd_dinov2": "fd_other_dinov2"}
#: From seeds and their labels to images in -1..1.
Generate = Callable[[Sequence[int], Tensor | None], Tensor]


class Placed(Protocol):
    """A batch of real images that knows where they lie in their split."""

    @property
    def seed(self) -> Any: ...

    @property
    def place(self) -> Tensor:
        """B x 2: each one's position in its split, and the split's length."""


class Distances:
    """Compares the images being scored with `samples` generated ones, or with one for each."""

    def __init__(
        self,
        names: Sequence[str] | str,
        samples: int | None,
        inception_file: str | Path | None,
        dinov2_root: str | Path | None,
    ) -> None:
        self.names = list(dict.fromkeys([names] if isinstance(names, str) else names or ()))
        self.samples = samples
        self.inception_file = inception_file
        self.dinov2_root = dinov2_root
        self.networks: list[ImageFeatures] = []
        self.reported_as = {name: name for name in self.names}
        self.other_weights: dict[str, str] = {}

    def idle_arguments(self) -> Iterator[tuple[str, str]]:
        """Yield the task's arguments that these distances do not read, each with its cause."""
        if not self.names:
            yield "metric_samples", "No distance is scored. Add task.metrics=fid, or leave it out."
        if not {"fid", "kid"} & set(self.names):
            yield "inception_file", "Add fid or kid to task.metrics, or leave it out."
        if "fd_dinov2" not in self.names:
            yield "dinov2_root", "Add fd_dinov2 to task.metrics, or leave it out."

    def load(self) -> list[ImageFeatures]:
        """Read the feature networks, and return them."""
        needed = {NETWORKS[name] for name in self.names}
        self.networks = [InceptionFeatures(self.inception_file)] if InceptionFeatures in needed else []
        if Dinov2Features in needed:
            self.networks.append(Dinov2Features(self.dinov2_root))
        for network in (each for each in self.networks if each.other_weights):
            for name in (each for each in self.names if isinstance(network, NETWORKS[each])):
                self.reported_as[name] = OTHER_NAMES[name]
                self.other_weights[name] = network.other_weights
                log.warning(
                    "The network for %s is not the published file, so its score is called %s.",
                    name,
                    OTHER_NAMES[name],
                )
        return self.networks

    def definitions(self) -> dict[str, str]:
        """A distance compares only under the same network, and falls as more images are generated."""
        facts = {
            name: {"samples": self.samples, "network": self.other_weights.get(name)} for name in self.names
        }
        return {
            self.reported_as[name]: ", ".join(f"{fact} {value}" for fact, value in known.items() if value)
            for name, known in facts.items()
            if any(known.values())
        }

    def samples_for(
        self, batch: Placed, labels: Tensor | None, generate: Generate
    ) -> list[tuple[Tensor, Sequence[int]]]:
        """Generate this batch's share of the samples, in parts no larger than the batch."""
        share = self.share_of(batch) if self.names else []
        parts: list[tuple[Tensor, Sequence[int]]] = []
        for start in range(0, len(share), len(batch.seed)):
            rows, seeds = zip(*share[start : start + len(batch.seed)], strict=True)
            parts.append((generate(seeds, None if labels is None else labels[list(rows)]), seeds))
        return parts

    def share_of(self, batch: Placed) -> list[tuple[int, int]]:
        """List the samples that fall to this batch: the row whose class each one takes, and its seed.

        A real image's share follows from its place in the split, so no batch size or rank changes it.
        """
        share = []
        for row, (place, total) in enumerate(batch.place.tolist()):
            wanted = int(self.samples or total)
            count = (place + 1) * wanted // total - place * wanted // total
            share += [(row, derive_seed(int(batch.seed[row]), "generate", copy)) for copy in range(count)]
        return share

    def metrics(self) -> dict[str, Metric]:
        built: dict[str, Metric] = {
            reported: KernelDistance() if name == "kid" else FrechetDistance(NETWORKS[name].width)
            for name, reported in self.reported_as.items()
        }
        return built | {"generated_samples": SumMetric()} if built else {}

    def update(self, metrics: Mapping[str, Metric], images: Tensor, seeds: Sequence[int], real: bool) -> None:
        for network in self.networks:
            features = network(images)
            for name in self.names:
                if isinstance(network, NETWORKS[name]):
                    keys = {"keys": seeds} if name == "kid" else {}
                    metrics[self.reported_as[name]].update(features, real=real, **keys)
        metrics["generated_samples"].update(0 if real else len(images))
