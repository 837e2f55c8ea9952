"""Inversion's numeric keys, and its refinement under fp16."""

import math

import pytest
import torch

from taskzoo.errors import UserError
from taskzoo.tasks.inversion import Inversion
from taskzoo.tasks.inversion.refinement import refine_codes
from tests.inversion_files import generator_state, save, small_encoder

ABSURD = (-1, math.nan, math.inf, 10**9)
DEMO = {"widths": [8, 8], "style_dim": 8, "steps": 2}


@pytest.mark.parametrize(
    ("key", "arguments"),
    [
        *(("image_size", {"image_size": value}) for value in (0, *ABSURD)),
        *(("refine_steps", {"refine_steps": value}) for value in ABSURD),
        *(("refine_lr", {"refine_steps": 1, "refine_lr": value}) for value in (0, *ABSURD)),
        *(("losses.mse", {"losses": {"mse": value}}) for value in ABSURD),
        *(("demo_generator.steps", {"demo_generator": DEMO | {"steps": value}}) for value in (*ABSURD, "x")),
        *(
            ("demo_generator.style_dim", {"demo_generator": DEMO | {"style_dim": value}})
            for value in (0, *ABSURD)
        ),
        *(
            ("demo_generator.widths", {"demo_generator": DEMO | {"widths": [8, value]}})
            for value in (0, *ABSURD)
        ),
        *(("demo_generator", {"demo_generator": DEMO | {"widths": value}}) for value in (8, [], [8] * 20)),
        ("demo_generator", {"demo_generator": DEMO | {"step": 2}}),
    ],
    ids=str,
)
def test_meaningless_numbers_are_refused(key, arguments):
    with pytest.raises(UserError, match=f"task.{key}"):
        Inversion(torch.nn.Identity(), **arguments)


def test_the_demo_generator_is_checked_before_it_is_fitted(tmp_path):
    with pytest.raises(UserError, match="task.demo_generator.style_dim"):
        Inversion.prepare({"demo_generator": DEMO | {"style_dim": 10**9}}, None, tmp_path)


def test_fp16_refinement_keeps_a_small_gradient():
    def losses_of(codes):
        return 1e-8 * (codes @ torch.ones(2, 1)).float().flatten()  # its gradient is below float16's range

    with torch.autocast("cpu", torch.float16):
        refined = refine_codes(torch.zeros(1, 1, 2), losses_of, steps=2, rate=0.1)
    assert (refined < -0.05).all()


def refine_on_the_gpu(file):
    task = Inversion(small_encoder(), generator=file, image_size=32).eval().cuda()
    torch.manual_seed(0)
    images = torch.rand(2, 3, 32, 32)
    codes = task.encode(images)
    wanted = task.refine(images, codes, 2)
    with torch.autocast("cuda", torch.float16):
        found = task.refine(images, codes, 2)
    return torch.equal(found, wanted) and not torch.equal(found, codes)


def test_fp16_refines_as_float32_does_on_the_simulated_gpu(gpu, tmp_path):
    assert gpu.call(refine_on_the_gpu, save(tmp_path / "generator.pt", {"g_ema": generator_state()}))
