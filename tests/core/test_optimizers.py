import io

import pytest
import torch

from taskzoo.core.optimizers import Lookahead, Ranger
from taskzoo.errors import UserError

SHAPES = [(5,), (4, 3), (4, 2, 3, 3)]


def fresh_parameters():
    stream = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=stream, dtype=torch.float64).requires_grad_() for shape in SHAPES]


def set_gradients(parameters, step):
    stream = torch.Generator().manual_seed(step)
    for each in parameters:
        each.grad = each.detach().sin() + torch.randn(each.shape, generator=stream, dtype=each.dtype)


def run(optimizer, parameters, steps):
    for step in steps:
        set_gradients(parameters, step)
        optimizer.step()


@pytest.mark.parametrize("decay", [0.0, 0.1])
@pytest.mark.parametrize("kind", [Lookahead, Ranger])
def test_follows_torchs_inner_optimizer_step_for_step(kind, decay):
    ours, theirs = fresh_parameters(), fresh_parameters()
    optimizer = kind(ours, lr=0.05, weight_decay=decay)
    if kind is Ranger:
        inner, k = torch.optim.RAdam(theirs, 0.05, (0.95, 0.999), 1e-5, decay, True), 6
    else:
        inner, k = torch.optim.Adam(theirs, 0.05, weight_decay=decay), 5
    slow = [each.detach().clone() for each in theirs]
    for step in range(1, 32):
        run(optimizer, ours, [step])
        set_gradients(theirs, step)
        for each in theirs:
            if kind is Ranger and each.ndim > 1:
                each.grad -= each.grad.flatten(1).mean(1).view(-1, *[1] * (each.ndim - 1))
        inner.step()
        if step % k == 0:
            for kept, fast in zip(slow, theirs, strict=True):
                kept += 0.5 * (fast.detach() - kept)
                fast.data.copy_(kept)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-12)


def test_ranger_equals_the_library():
    library = pytest.importorskip("pytorch_optimizer")
    ours, theirs = fresh_parameters(), fresh_parameters()
    run(Ranger(ours, lr=0.05), ours, range(31))
    run(library.Ranger(theirs, lr=0.05, degenerated_to_sgd=True), theirs, range(31))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-10)


@pytest.mark.parametrize("stop", [3, 5, 6, 8])
@pytest.mark.parametrize("kind", [Lookahead, Ranger])
def test_resumes_exactly(kind, stop):
    whole, parts = fresh_parameters(), fresh_parameters()
    run(kind(whole, lr=0.05), whole, range(14))
    first, file = kind(parts, lr=0.05), io.BytesIO()
    run(first, parts, range(stop))
    torch.save(first.state_dict(), file)
    second = kind(parts)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    run(second, parts, range(stop, 14))
    torch.testing.assert_close(parts, whole, rtol=0, atol=0)


@pytest.mark.parametrize("bad", [{"k": 0}, {"k": 2.5}, {"alpha": 0}, {"betas": [0.9, 1]}, {"lr": -1}])
def test_bad_settings_are_named(bad):
    with pytest.raises(UserError, match=rf"optimizer.{next(iter(bad))}(\.1)?="):
        Ranger(fresh_parameters(), **bad)
