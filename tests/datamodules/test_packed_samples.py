"""The packed loaders of flow, keypoints, inversion and diffusion: the same samples, in any batch and on any device."""

import os

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from taskzoo.core.data.packed import CPU, unpack_together
from taskzoo.core.data.samplers import StepSampler
from taskzoo.core.data.samples import collate, collate_in_order
from taskzoo.datamodules import inversion
from taskzoo.io.images import kept, read_image
from tests.datamodules.packed_cases import CASES, prepared, signature, write_image

#: What `signature` gave in release 2, which made every sample on the CPU, and flow's with OpenCV.
RELEASE_2 = {
    "flow": 1090.208,
    "flow-grey-unsupervised": 777.535,
    "flow-plain": 500.259,
    "winds": -122.678,
    "keypoints": 12777.588,
    "keypoints-plain": 18177.346,
    "inversion": -28.432,
    "diffusion": -232.848,
}
each_case = pytest.mark.parametrize("case", CASES)


def stacks_of(data, items, seeds):
    return collate_in_order([data.load_packed(items[seed // 3 % len(items)], seed, True) for seed in seeds])


def tensors(batch):
    return [each for each in batch if torch.is_tensor(each)]


def assert_close(ours, theirs, atol):
    torch.testing.assert_close(
        [torch.as_tensor(each) for each in ours], theirs, rtol=0, atol=atol, equal_nan=True
    )


@each_case
def test_a_stored_run_goes_on_with_its_samples(case, tmp_path):
    assert signature(*prepared(case, tmp_path, listing_rules=2)) == pytest.approx(RELEASE_2[case], abs=0.02)


@each_case
def test_a_sample_does_not_depend_on_its_batch_or_on_the_cache(case, tmp_path):
    data, items = prepared(case, tmp_path)
    seeds = range(3 * len(items))
    alone = collate([data.load(items[seed // 3], seed, train=True) for seed in seeds])
    batch = unpack_together(stacks_of(data, items, seeds), CPU)
    assert type(batch) is data.batch_type and batch.name == alone.name
    assert [each is None for each in batch] == [each is None for each in alone]
    assert_close(tensors(batch), tensors(alone), atol=2e-7)


@pytest.mark.parametrize("case", ["flow", "keypoints", "diffusion"])
def test_pictures_are_sent_as_bytes(case, tmp_path):
    (stack,) = stacks_of(*prepared(case, tmp_path), range(3))
    pictures = stack.frames if case == "flow" else stack.image
    assert next(filter(torch.is_tensor, tree_leaves(pictures))).dtype == torch.uint8


def test_a_worker_sends_windows_of_any_size_in_a_few_buffers(tmp_path):
    data, _ = prepared("keypoints", tmp_path)
    samples = data.dataset("train").left_packed()
    draws = StepSampler(len(samples), 16, lambda: range(1), data.seed, 0, 1)
    (stacks,) = DataLoader(samples, 16, sampler=draws, collate_fn=collate_in_order, num_workers=1)
    sent = list(filter(torch.is_tensor, tree_leaves(stacks[0].image)))
    assert len(sent) > 32 and len({each.untyped_storage().data_ptr() for each in sent}) == 2
    assert torch.equal(unpack_together(stacks, CPU).image, data.training_batch(CPU, 16).image)


def test_inversion_decodes_a_large_image_once_for_each_size_until_it_changes(tmp_path, monkeypatch):
    data, items = prepared("inversion", tmp_path)
    (item,) = (each for each in items if each.files[0].name == "b.png")
    decoded = []
    read = inversion.read_clipped
    monkeypatch.setattr(inversion, "read_clipped", lambda file, how: decoded.append(file) or read(file, how))

    def decodes_of_two_loads(data):
        exact = data.load(item, 0, train=False).image
        decoded.clear()
        for _ in range(2):
            torch.testing.assert_close(data.load(item, 0, train=True).image, exact, rtol=0, atol=2e-5)
        return len(decoded)

    assert [decodes_of_two_loads(data) for _ in range(2)] == [1, 0]
    assert decodes_of_two_loads(inversion.InversionData(image_size=16, car_crop=True)) == 1
    write_image(item.files[0], (256, 300), 1)
    assert decodes_of_two_loads(data) == 1


def test_a_kept_image_is_decoded_once_until_it_changes(tmp_path, monkeypatch):
    file = tmp_path / "large.png"
    decoded = []
    monkeypatch.setattr(kept, "read_clipped", lambda file, _: decoded.append(file) or read_image(file))
    for seed in (0, 1):
        write_image(file, (300, 300), seed, np.uint16)
        os.utime(file, (1, 1))
        for _ in range(2):
            assert np.array_equal(kept.read_kept(file).pixels, read_image(file).pixels)
        assert len(decoded) == seed + 1


def unpack_on_the_simulated_gpu(folder):
    import simcuda

    torch.use_deterministic_algorithms(True)
    for case in CASES:
        (folder / case).mkdir()
        stacks = stacks_of(*prepared(case, folder / case), range(12))
        simcuda.state.syncs.clear()
        simcuda.waited = simcuda.count_wait
        batch = tensors(unpack_together(stacks, torch.device("cuda")))
        assert not simcuda.state.syncs, (case, simcuda.state.syncs)
        assert all(each.is_cuda for each in batch)
        found = [each.cpu() for each in batch]
        assert simcuda.state.syncs, "fetching the batch has to wait"
        assert_close(found, tensors(unpack_together(stacks, CPU)), atol=1e-6)


def test_unpacking_never_waits_for_a_gpu(gpu, tmp_path):
    gpu.call(unpack_on_the_simulated_gpu, tmp_path)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@each_case
def test_a_gpu_unpacks_as_the_cpu_without_waiting(case, tmp_path):
    data, _ = prepared(case, tmp_path)
    torch.cuda.set_sync_debug_mode("error")
    try:
        (batch,) = data.loader_for_steps(lambda: range(1), torch.device("cuda"))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(each.is_cuda for each in tensors(batch))
    assert_close([each.cpu() for each in tensors(batch)], tensors(data.training_batch(CPU)), atol=1e-3)
