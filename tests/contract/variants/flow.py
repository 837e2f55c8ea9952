from tests.contract.variants import Variant
from tests.flow_files import TINY_PIVNET, TINY_PYRAMID

VARIANTS = {
    "pwcnet": Variant(["model=pwcnet", *TINY_PYRAMID]),
    "maskflownet": Variant(["model=maskflownet", *TINY_PYRAMID]),
    "sea_raft": Variant(["model=sea_raft_s"]),
    "piv": Variant(["model=pivnet", *TINY_PIVNET, "data.demo_images=particles"]),
    "unsupervised": Variant(["task.loss=unsupervised"]),
}
