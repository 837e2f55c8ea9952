from tests.contract.variants import Variant

TINY_TIMM = ["model.backbone=test_resnet", "model.pretrained=false"]
#: An untrained network has no high peaks, so it gets the best three.
TINY_ANIMALS = [*TINY_TIMM, "task.animals=3", "task.min_centre_confidence=0"]
TINY_VITPOSE = ["model.width=8", "model.depth=2", "model.heads=2", "model.drop_path=0.2", "task.framing=fit"]
#: On this network, the float32 sums of torch's own BatchNorm move the weights by 1e-4. The shared layer's do not.
FLOAT64_BATCHNORM = """
from torch.nn import functional
plain = functional.batch_norm
def batch_norm(features, mean, variance, weight, bias, *settings):
    wide = [each.double() for each in (features, mean, variance, weight, bias)]
    output = plain(*wide, *settings).float()
    mean.copy_(wide[1])
    variance.copy_(wide[2])
    return output
functional.batch_norm = batch_norm
"""

VARIANTS = {
    "timm": Variant(
        ["model=timm", *TINY_TIMM, "task.losses.clamp=null", "task.losses.kl=1"],
        reference_patch=FLOAT64_BATCHNORM,
    ),
    "animals": Variant(
        ["experiment=keypoints_animals", *TINY_ANIMALS, "model.head_width=8", "parameters.no_decay=[]"],
        refused={"onnx": "task.animals: ONNX"},
        writes_other_files=True,
        reference_patch=FLOAT64_BATCHNORM,
    ),
    "vitpose": Variant(["model=vitpose", *TINY_VITPOSE]),
}
