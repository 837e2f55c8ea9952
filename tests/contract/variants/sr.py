from tests.contract.variants import Variant

#: The contract suite clips, which DeepSpeed cannot do for each network. tests/tasks/test_sr_adversarial.py does not.
CLIPPING = "gradient_clip_val cannot work with an adversarial loss"

VARIANTS = {
    "gan": Variant(
        [
            *("model=compact", "model.arguments.num_feat=8", "model.arguments.num_conv=2"),
            *("task.losses.gan=0.5", "data.degradation=real", "data.sharpen=true", "task.metrics=[psnr_rgb]"),
        ],
        refused={
            "deepspeed1": CLIPPING,
            "deepspeed2": CLIPPING,
            "deepspeed3": "strategy.stage=3 cannot work",
        },
    ),
}
