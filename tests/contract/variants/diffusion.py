from tests.contract.variants import Variant
from tests.diffusers_files import fit_autoencoder
from tests.transformers_files import dinov2, text_encoder


def latent_dit(folder):
    return ["task.process=flow", "model=dit", f"task.autoencoder={fit_autoencoder(folder)}"]


def text_with_repa(folder):
    encoders = (
        f"task.text_encoder={text_encoder(folder / 't5')}",
        f"task.repa_encoder={dinov2(folder / 'dinov2')}",
    )
    return ["model=dit", "task.condition=text", "task.guidance=2", "task.losses.repa=0.5", *encoders]


VARIANTS = {
    "latent_dit": Variant(latent_dit),
    "pairs": Variant(
        ["task.condition=image", "task.scale=2", "task.samples_per_input=2"],
        inputs="sr",
        writes_other_files=True,
    ),
    "text_with_repa": Variant(text_with_repa),
}
