from tests.contract.variants import Variant

#: The contract suite clips, which DeepSpeed cannot do for each network. tests/tasks/test_sr_adversarial.py does not.
CLIPPING = "gradient_clip_val cannot work with an adversarial loss"
STACKS = (
    "model=restoration_unet",
    "model.widths=[4,8]",
    "task.scale=1",
    "task.channels=1",
    "data.demo_images=stacks",
)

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
    "microscopy": Variant([*STACKS, "task.neighbours=1"]),
    "noise2void": Variant(
        [
            *STACKS,
            "task._target_=taskzoo.tasks.sr.Noise2Void",
            "+task.hide_every=2",
            "model.variance=true",
            "data.noisy=true",
        ]
    ),
}
