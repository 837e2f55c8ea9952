import pytest
import torch

from taskzoo.models.cpu.dropout import Dropout


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_elements_drop_independently_and_the_mean_is_kept(rate, dtype, layout):
    torch.manual_seed(0)
    ones = torch.ones(3, 5, 151, 151, dtype=dtype).to(memory_format=layout).requires_grad_()
    output = Dropout(rate)(ones)
    assert output.dtype == dtype and output.is_contiguous(memory_format=layout)
    assert output.unique().tolist() == pytest.approx([0, 1 / (1 - rate)], rel=0.005)
    assert torch.equal(torch.autograd.grad(output.sum(), ones)[0], output)
    # Four neighbours in memory share a draw.
    dropped = (output.detach().as_strided((output.numel() // 4, 4), (4, 1)) == 0).float()
    assert dropped.mean(0).tolist() == pytest.approx([rate] * 4, abs=0.01)
    torch.testing.assert_close(dropped.T.corrcoef(), torch.eye(4), atol=0.02, rtol=0)


def test_the_seed_decides_the_mask_and_evaluation_drops_nothing():
    dropout, features, outputs = Dropout(0.3), torch.randn(7, 11), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        outputs.append(dropout(features))
    assert torch.equal(outputs[0], outputs[1]) and not torch.equal(outputs[0], outputs[2])
    assert torch.equal(dropout.eval()(features), features)
