from tests.contract.variants import Variant
from tests.flow_files import TINY_PYRAMID

VARIANTS = {
    "pwcnet": Variant(["model=pwcnet", *TINY_PYRAMID]),
    "maskflownet": Variant(["model=maskflownet", *TINY_PYRAMID]),
    "sea_raft": Variant(["model=sea_raft_s"]),
    "unsupervised": Variant(["task.loss=unsupervised"]),
}
