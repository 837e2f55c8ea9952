from tests.contract.variants import Variant
from tests.diffusers_files import fit_autoencoder


def latent_dit(folder):
    return ["task.process=flow", "model=dit", f"task.autoencoder={fit_autoencoder(folder)}"]


VARIANTS = {"latent_dit": Variant(latent_dit)}
