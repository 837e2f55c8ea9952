import argparse
import random

import pytest
import torch
from safetensors.torch import save_file
from scipy import stats

from taskzoo.errors import UserError
from taskzoo.models.stylegan2 import StyleGAN2
from taskzoo.models.stylegan2.noise import seeded_normal
from taskzoo.models.stylegan2.pretrained import hash_generator, read_generator
from tests.inversion_files import generator_state, psp_checkpoint, save

CODES = torch.randn(2, 8, 8, generator=torch.Generator().manual_seed(0))


def prefixed(state, prefix):
    return {prefix + key: value for key, value in state.items()}


def without(state, word):
    return {key: value for key, value in state.items() if word not in key}


def test_full_size_has_the_published_parameter_count():
    with torch.device("meta"):
        assert sum(each.numel() for each in StyleGAN2().parameters()) == 30_370_060


FORMS = {
    "bare": lambda state: state,
    "data parallel": lambda state: {"g_ema": prefixed(state, "module.")},
    "compiled": lambda state: {"g_ema": prefixed(state, "_orig_mod.")},
    "double": lambda state: {"g_ema": {key: value.double() for key, value in state.items()}},
    "no filters": lambda state: {"g_ema": without(state, ".kernel")},
    "snapshot": lambda state: {
        "g": generator_state(seed=5),
        "g_ema": state,
        "args": argparse.Namespace(size=32),
    },
    "pSp": lambda state: psp_checkpoint({}, state, torch.zeros(8, 8)),
}


@pytest.mark.parametrize("form", [*FORMS, "safetensors"])
def test_every_form_is_the_same_generator(tmp_path, form):
    state = generator_state()
    clean = read_generator(save(tmp_path / "clean.pt", {"g_ema": state}))
    if form == "safetensors":
        save_file(state, tmp_path / "twin")
    else:
        save(tmp_path / "twin", FORMS[form](state))
    twin = read_generator(tmp_path / "twin")
    assert torch.equal(twin(CODES), clean(CODES))
    assert hash_generator(twin) == hash_generator(clean)


def test_half_precision_is_widened(tmp_path):
    state = generator_state()
    clean = read_generator(save(tmp_path / "clean.pt", state))
    half = read_generator(save(tmp_path / "half.pt", {key: value.half() for key, value in state.items()}))
    torch.testing.assert_close(half(CODES), clean(CODES), rtol=0, atol=0.01)


def test_absent_noise_and_average_are_drawn_the_same_each_time(tmp_path):
    file = save(tmp_path / "g.pt", {"g_ema": without(generator_state(), "noises.")})
    first, second = read_generator(file), read_generator(file)
    assert torch.equal(first(CODES), second(CODES)) and torch.equal(first.latent_avg, second.latent_avg)
    w = first.map(torch.randn(50_000, 8))
    assert ((w.mean(0) - first.latent_avg).abs() < 0.05 * w.std(0)).all()
    stored = read_generator(save(file, {"g_ema": generator_state(), "latent_avg": torch.arange(8.0)}))
    assert stored.map(CODES[0], truncation=0).tolist() == [list(range(8))] * 8


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: without(state, "convs.3.activate"), "missing: convs.3.activate.bias"),
        (lambda state: without(state, "noise_2"), "missing: noises.noise_2"),
        (lambda state: without(state, "to_rgbs.1.conv.weight"), "to_rgbs.1.conv.weight is missing"),
        (lambda state: state | {"extra": torch.zeros(1)}, "unused: extra"),
        (
            lambda state: state | {"convs.0.conv.blur.kernel": torch.ones(4, 4)},
            "blur.kernel is not StyleGAN2's",
        ),
        (lambda state: {"weight": torch.zeros(1)}, "holds no StyleGAN2 generator"),
    ],
)
def test_a_wrong_file_is_named(tmp_path, change, message):
    with pytest.raises(UserError, match=message) as error:
        read_generator(save(tmp_path / "wrong.pt", {"g_ema": change(generator_state())}))
    assert "wrong.pt" in str(error.value)


def test_altered_tensors_give_a_working_generator_or_our_error(tmp_path):
    chance, refused = random.Random(0), 0
    for _ in range(60):
        state = generator_state(widths=(4, 4))
        key = chance.choice(sorted(state))
        state[key] = chance.choice([state[key][None], state[key][:0], state[key].sum(), state[key][:1], None])
        try:
            generator = read_generator(save(tmp_path / "g.pt", state))
        except UserError:
            refused += 1
        else:
            assert generator(CODES[:, :4]).shape == (2, 3, 8, 8)
    assert refused > 40


@pytest.mark.parametrize("widths", [(4,), (6, 5), (8, 7, 6, 5, 4)])
def test_any_size_is_inferred(tmp_path, widths):
    generator = read_generator(save(tmp_path / "g.pt", generator_state(widths, style_dim=6, mapping_depth=3)))
    side = 2 ** (len(widths) + 1)
    assert generator(generator.draw_codes(torch.arange(3))).shape == (3, 3, side, side)
    with pytest.raises(UserError, match=f"{side} px generator takes codes of shape"):
        generator(torch.zeros(1, 18, 6))


def test_noise_is_normal_and_depends_on_each_samples_seed_alone():
    seeds = torch.tensor([0, 1, 2**63 - 1, 123456789])
    noise = seeded_normal(seeds, 50_000)
    assert min(stats.kstest(row, "norm").pvalue for row in noise.numpy()) > 0.001
    rows = torch.cat([noise[:, 1:], noise[:, :-1]])
    assert (torch.corrcoef(rows) - torch.eye(8)).abs().max() < 0.02
    assert torch.equal(seeded_normal(seeds[2:3], 10, start=5), noise[2:3, 5:15])
