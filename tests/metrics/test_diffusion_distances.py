import numpy as np
import pytest
import torch
from PIL import Image
from scipy import linalg
from torchmetrics.image.kid import KernelInceptionDistance
from torchvision.transforms.functional import gaussian_blur

from taskzoo.datamodules.demo import photos
from taskzoo.errors import UserError
from taskzoo.io.downloads import fetch_hub
from taskzoo.io.files import file_hash
from taskzoo.metrics.distances import Distances
from taskzoo.metrics.frechet import FrechetDistance, KernelDistance
from taskzoo.models import image_features
from taskzoo.models.image_features import Dinov2Features, InceptionFeatures


def features(count, shift=0.0):
    generator = torch.Generator().manual_seed(count)
    return torch.randn(count, 24, generator=generator) @ torch.randn(24, 24, generator=generator) + shift


def frechet(real, generated, batch=1000):
    metric = FrechetDistance(real.shape[1])
    for side, rows in ((True, real), (False, generated)):
        for part in rows.split(batch):
            metric.update(part, real=side)
    return metric.compute().item()


@pytest.mark.parametrize(
    ("counts", "tolerance"), [((300, 200), 1e-9), ((12, 9), 1e-6)], ids=["full", "singular"]
)
@pytest.mark.filterwarnings("ignore::scipy.linalg.LinAlgWarning")
def test_the_frechet_distance_equals_scipys(counts, tolerance):
    real, generated = features(counts[0], 100), features(counts[1], 101)
    first, second = (np.cov(rows.double().T) for rows in (real, generated))
    expected = (real.double().mean(0) - generated.double().mean(0)).square().sum().item()
    expected += np.trace(first + second - 2 * linalg.sqrtm(first @ second).real)
    for batch in (1, 7, 1000):
        assert frechet(real, generated, batch) == pytest.approx(expected, rel=tolerance)


def test_too_few_images_give_nan_and_say_so(caplog):
    assert np.isnan(frechet(features(5), features(1)))
    assert "there are 5 and 1" in caplog.text


def kernel(real, generated, order=1, **args):
    metric = KernelDistance(**args)
    for side, rows in ((True, real), (False, generated)):
        for key in range(len(rows))[::order]:
            metric.update(rows[key : key + 1], [key], real=side)
    return metric.compute().item()


@pytest.mark.filterwarnings("ignore:Metric `Kernel")
def test_the_kernel_distance_equals_torchmetrics_and_ignores_order():
    real, generated = features(60).double(), features(61, 1).double()[:60]
    theirs = KernelInceptionDistance(torch.nn.Identity(), subsets=2, subset_size=60)
    theirs.update(real, real=True)
    theirs.update(generated, real=False)
    assert kernel(real, generated) == pytest.approx(theirs.compute()[0].item(), rel=1e-9)
    subsets = {"subset_size": 10, "subsets": 3, "most": 20}
    assert kernel(real, generated, -1, **subsets) == kernel(real, generated, **subsets)


@torch.no_grad()
def test_inception_features_are_torch_fidelitys(tmp_path, monkeypatch):
    """With seeded weights in the published layout."""
    port = pytest.importorskip("torch_fidelity.feature_extractor_inceptionv3")
    monkeypatch.setattr(port, "load_state_dict_from_url", lambda *_, **__: {})
    with monkeypatch.context() as patch:
        patch.setattr(port.FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        theirs = port.FeatureExtractorInceptionV3("inception", ["2048"])
    for parameter in theirs.parameters():
        if parameter.ndim == 4:
            torch.nn.init.kaiming_normal_(parameter)
    torch.save(theirs.state_dict(), tmp_path / "inception.pth")
    levels = torch.randint(256, (1, 1, 32, 32), dtype=torch.uint8)
    ours = InceptionFeatures(tmp_path / "inception.pth")((levels + 0.3) / 127.5 - 1)
    assert ours.std() > 0.01
    torch.testing.assert_close(ours, theirs(levels.expand(-1, 3, -1, -1))[0])

    def names():
        distances = Distances(["fid", "kid"], None, tmp_path / "inception.pth", None)
        distances.load()
        return list(distances.metrics())

    assert names() == ["fd_other_inception", "kd_other_inception", "generated_samples"]
    monkeypatch.setattr(image_features, "INCEPTION_HASH", file_hash(tmp_path / "inception.pth")[:8])
    assert names() == ["fid", "kid", "generated_samples"]

    torch.save({"fc.weight": torch.zeros(1000, 2048)}, tmp_path / "other.pth")
    with pytest.raises(UserError, match="not the Inception that defines FID"):
        InceptionFeatures(tmp_path / "other.pth")


def test_missing_weights_say_how_to_supply_them(tmp_path, monkeypatch):
    pytest.importorskip("torch_fidelity")
    pytest.importorskip("transformers")
    monkeypatch.setattr(torch.hub, "get_dir", lambda: str(tmp_path))
    monkeypatch.setattr(image_features, "INCEPTION_URL", (tmp_path / "nowhere/inception.pth").as_uri())
    with pytest.raises(UserError, match="task.inception_file=FILE"):
        InceptionFeatures()
    with pytest.raises(UserError, match="task.dinov2_root=DIR"):
        Dinov2Features(tmp_path)


def photo_crops(count, seed):
    random, crops = np.random.default_rng(seed), []
    pictures = [np.array(Image.open(file).convert("RGB")) for file in photos.photo_files(photos.TRAIN[:4])]
    for index in range(count):
        picture = pictures[index % len(pictures)]
        top, left = (random.integers(side - 256) for side in picture.shape[:2])
        crops.append(np.array(Image.fromarray(picture[top : top + 256, left : left + 256]).resize((64, 64))))
    return torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2) / 127.5 - 1


@pytest.mark.slow
@torch.no_grad()
def test_dinov2_ranks_real_before_blurred_before_noise():
    pytest.importorskip("transformers")
    try:
        fetch_hub(image_features.DINOV2, ["config.json", "model.safetensors"])
    except UserError as error:
        pytest.skip(f"the Hub cannot be reached: {error}")
    network, others = Dinov2Features(), photo_crops(16, seed=1)
    assert not network.other_weights
    real = network(photo_crops(16, seed=0))
    noise = torch.rand(others.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
    distances = [frechet(real, network(images)) for images in (others, gaussian_blur(others, 9, 2.0), noise)]
    print(f"real, blurred, noise: {distances}")
    assert distances[0] < 0.9 * distances[1] < 0.9**2 * distances[2]
