"""Runs SwinIR's Triton kernels: on a GPU, or on the CPU under TRITON_INTERPRET=1, as test_swinir_kernels.py does."""

import copy
import random

import pytest
import torch

from benchmarks.swin_kernels import NETWORKS, TOLERANCES, check, largest_error, network, results
from taskzoo.core.kernels import inference_kernels
from taskzoo.engine.blocks import wrap_blocks
from taskzoo.models.cuda import window_attention
from taskzoo.models.cuda.launching import IS_INTERPRETED
from taskzoo.models.swinir.windows import shift_mask

triton = pytest.importorskip("triton")
tl = triton.language
block_kernels = pytest.importorskip("taskzoo.models.cuda.block_kernels")

HAS_GPU = torch.cuda.is_available() and not IS_INTERPRETED
DEVICE = "cuda" if HAS_GPU else "cpu"
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not (HAS_GPU or IS_INTERPRETED), reason="needs a GPU")]
only_on_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")

#: The interpreter computes bfloat16 wrongly.
HAS_BF16 = HAS_GPU and torch.cuda.is_bf16_supported(including_emulation=False)
DTYPES = [each for each in TOLERANCES if HAS_BF16 or each != torch.bfloat16]
NARROW = {"width": 12, "heads": 2}
#: Few heads keep the interpreter quick.
BOTH_KINDS = [NARROW, NARROW | {"window": 4}]


def switched_on(**arguments):
    model = network(**arguments).to(DEVICE)
    assert model.use_kernels(True)
    return model


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_light_and_wide_networks_match_the_plain_ones(dtype):
    agrees, finding = check(dtype, DEVICE)
    assert agrees, finding


@pytest.mark.parametrize(
    ("arguments", "shape"),
    [
        (NARROW, (1, 3, 1, 1)),
        (NARROW, (1, 3, 8, 8)),
        (NARROW, (1, 3, 25, 3)),
        (NARROW | {"depths": [3, 0, 1], "drop_path": 0.6, "bicubic_skip": True, "scale": 3}, (5, 3, 6, 8)),
        (NARROW | {"tail": "pixelshuffle", "scale": 4}, (2, 3, 7, 9)),
        (NARROW | {"tail": "nearest+conv", "group_conv": "3conv"}, (2, 3, 9, 7)),
        (NARROW | {"tail": "residual", "scale": 1, "channels": 1, "img_range": 255}, (2, 1, 8, 9)),
        ({"width": 63, "heads": 7, "mlp_ratio": 127 / 63}, (1, 3, 8, 9)),
        ({"width": 15, "heads": 1}, (1, 3, 9, 9)),
    ],
    ids=str,
)
def test_every_tail_and_the_limits_of_the_padding_match(arguments, shape):
    assert 0 < largest_error(network(**arguments).to(DEVICE), shape) < 1e-5


@pytest.mark.parametrize("seed", range(4))
def test_random_sizes_match(seed):
    draw = random.Random(seed).randint
    heads = draw(1, 4)
    model = network(width=heads * draw(4, 15), heads=heads, mlp_ratio=draw(2, 8) / 4)
    assert 0 < largest_error(model.to(DEVICE), (draw(1, 2), 3, draw(1, 20), draw(1, 20))) < 1e-5


def test_frozen_parameters_leave_the_others_their_gradients():
    model = network(**NARROW).to(DEVICE)
    for each in list(model.parameters())[::3]:
        each.requires_grad_(False)
    assert 0 < largest_error(model, (2, 3, 8, 8)) < 1e-5


@pytest.mark.parametrize("dtype", [each for each in DTYPES if each != torch.float32], ids=str)
def test_a_copy_predicts_with_its_own_weights(dtype):
    model = switched_on()
    average = copy.deepcopy(model).requires_grad_(False).eval()
    for each in model.parameters():
        each.data.zero_()
    image = torch.rand(1, 3, 11, 13, device=DEVICE)
    with torch.inference_mode(), inference_kernels():
        plain = average(image)
        with torch.autocast(DEVICE, dtype):
            fused = average(image)
    assert 0 < (fused - plain).norm() / plain.norm() < TOLERANCES[dtype]


@pytest.mark.parametrize("arguments", BOTH_KINDS, ids=NETWORKS)
def test_deterministic_steps_repeat_exactly_also_with_checkpointing(arguments, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    model, shape = switched_on(**arguments, drop_path=0.3), (8, 3, 64, 64) if HAS_GPU else (2, 3, 8, 8)
    torch.use_deterministic_algorithms(True)  # which also fills new memory with NaN
    try:
        first = results(model, shape)
        wrap_blocks(model, compile_them=False, checkpoint_them=True)
        torch.testing.assert_close(results(model, shape), first, rtol=0, atol=0)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("arguments", BOTH_KINDS, ids=NETWORKS)
def test_the_network_traces_as_one_graph(arguments):
    model = switched_on(**arguments)
    eager = results(model, (2, 3, 8, 9))
    model.compile(backend="inductor" if HAS_GPU else "aot_eager", fullgraph=True)
    compiled = results(model, (2, 3, 8, 9))
    assert all((compiled[name] - each).norm() < 1e-5 * each.norm() for name, each in eager.items())


@only_on_gpu
@pytest.mark.parametrize("arguments", NETWORKS.values(), ids=NETWORKS)
def test_a_cuda_graph_follows_new_inputs_and_weights(arguments):
    model, image = switched_on(**arguments), torch.rand(4, 3, 21, 32, device=DEVICE)

    def step():
        with torch.autocast(DEVICE, torch.float16, cache_enabled=False):
            loss = model(image).square().sum() / 100
        return torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))])

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        replayed = step()
    torch.cuda.synchronize()
    for each in (image, *model.parameters()):
        each.data.mul_(0.8)
    graph.replay()
    wanted = step()
    assert (replayed - wanted).norm() < 1e-3 * wanted.norm()


@triton.jit
def _last_offsets(output, index, side):
    _, rows, _ = block_kernels._window(index, side, side, 0)
    tl.store(output, tl.max(block_kernels._places(rows, 64, 64)))
    tl.store(output + 1, tl.max(block_kernels._places(block_kernels._rows(index, 64), 64, 64)))


def test_offsets_do_not_overflow():
    side = 2**16
    found = torch.zeros(2, dtype=torch.int64, device=DEVICE)
    _last_offsets[(1,)](found, 3 * side**2 // 64 - 1, side)
    assert found.tolist() == [3 * side**2 * 64 - 1] * 2


def plain_attention(qkv, bias, mask):
    query, key, value = qkv.permute(2, 0, 3, 1, 4)
    logits = query @ key.mT * qkv.shape[-1] ** -0.5 + bias
    if mask is not None:
        logits = logits + mask.repeat(len(qkv) // len(mask), 1, 1, 1)
    return torch.matmul(logits.softmax(-1), value).transpose(1, 2).flatten(2)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize(("window", "heads", "depth"), [(8, 2, 10), (7, 2, 30), (2, 1, 4)])
def test_the_attention_kernel_matches_the_formula(window, heads, depth, shifted, dtype):
    torch.manual_seed(0)
    tokens = window**2
    # Two images of six windows: more than one program takes, and fewer than two do.
    qkv = torch.randn(12, tokens, 3, heads, depth, device=DEVICE).to(dtype)
    bias = torch.randn(heads, tokens, tokens, device=DEVICE)
    above = torch.randn(12, tokens, heads * depth, device=DEVICE).to(dtype)
    mask = shift_mask(2 * window, 3 * window, window, qkv.device) if shifted else None

    def with_gradients(function, *inputs):
        leaves = [each.clone().requires_grad_() for each in inputs]
        output = function(*leaves, mask)
        return output.detach(), *torch.autograd.grad(output, leaves, above.to(output.dtype))

    tolerance = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}[dtype]
    found = with_gradients(window_attention.attend, qkv, bias)
    for ours, exact in zip(found, with_gradients(plain_attention, qkv.double(), bias.double()), strict=True):
        assert 0 < (ours - exact).abs().max() / exact.abs().max() < tolerance
