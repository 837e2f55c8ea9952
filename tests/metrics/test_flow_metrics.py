import pytest
import torch

from taskzoo.metrics.flow import FlowErrors, WindError


def along_x(*rows):
    values = torch.tensor(rows, dtype=torch.float32)[:, None, None]
    return torch.cat([values, torch.zeros_like(values)], 1)


TRUTH = along_x([0, 100, 10, torch.nan], [1, 1, 1, 1], [7, 7, 7, 7])
FLOW = along_x([0.5, 104, 14, 0], [3, 99, 99, 99], [0, 0, 0, 0])
VALID = torch.tensor([[1, 1, 1, 1], [1, 0, 0, 0], [0, 0, 0, 0]], dtype=bool)[:, None]


@pytest.mark.parametrize("per_image, epe", [(False, 10.5 / 4), (True, (8.5 / 3 + 2) / 2)])
@pytest.mark.parametrize("batch", [1, 3])
def test_errors_count_known_pixels_at_any_batch_size(per_image, epe, batch):
    metric = FlowErrors()
    for parts in zip(
        *(x.split(batch) for x in (FLOW, TRUTH, VALID, torch.full((3,), per_image))), strict=True
    ):
        metric.update(*parts)
    expected = {"epe": epe, "fl": 25, "within_1px": 0.25, "within_3px": 0.5, "within_5px": 1}
    assert {name: float(value) for name, value in metric.compute().items()} == pytest.approx(expected)


def test_a_nan_prediction_does_not_score_well():
    metric = FlowErrors()
    metric.update(FLOW * torch.nan, TRUTH, VALID, torch.zeros(3, dtype=bool))
    scores = metric.compute()
    assert scores["epe"].isnan() and scores["fl"] == 100 and scores["within_5px"] == 0


def test_wind_error_scales_each_row_and_component():
    metric, scale = WindError(), torch.tensor([[3.0, 6.0], [4.0, 8.0]]).view(1, 2, 2, 1)
    metric.update(torch.ones(1, 2, 2, 3), torch.zeros(1, 2, 2, 3), torch.ones(1, 2, 3, dtype=bool), scale)
    assert metric.compute() == pytest.approx(((25 + 100) / 2) ** 0.5)
