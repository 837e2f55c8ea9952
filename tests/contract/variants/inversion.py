from tests.contract.variants import Variant

VARIANTS = {
    "e4e": Variant(["model=e4e"]),
    "restyle": Variant(["model=restyle", "model.passes=2"]),
}
