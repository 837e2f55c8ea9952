from tests.contract.variants import Variant

#: The suite clips gradients, which DeepSpeed refuses beside a discriminator, as it does stage 3.
ADVERSARIAL = {f"deepspeed{stage}": "cannot work with an adversarial loss" for stage in (1, 2, 3)}

VARIANTS = {
    "e4e": Variant(["model=e4e"], refused=ADVERSARIAL),
    "restyle": Variant(["model=restyle", "model.passes=2"]),
}
