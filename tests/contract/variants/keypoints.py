from tests.contract.variants import Variant

TINY_TIMM = ["model.backbone=test_resnet", "model.pretrained=false"]
TINY_VITPOSE = ["model.width=8", "model.depth=2", "model.heads=2", "model.drop_path=0.2", "task.framing=fit"]

VARIANTS = {
    "timm": Variant(["model=timm", *TINY_TIMM, "task.losses.clamp=null", "task.losses.kl=1"]),
    "vitpose": Variant(["model=vitpose", *TINY_VITPOSE]),
}
