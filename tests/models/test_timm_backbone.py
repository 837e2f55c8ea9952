"""timm's networks are built without a download, and a wrong name gets a message."""

import pytest
import torch

from taskzoo.errors import UserError
from taskzoo.models.adapters.timm_backbone import create_backbone, pretrained_state

timm = pytest.importorskip("timm")


@pytest.fixture
def no_connection(monkeypatch):
    def refuse(*_, **__):
        raise OSError("no connection")

    monkeypatch.setattr("timm.models._builder.load_pretrained", refuse)


def test_building_needs_no_download(no_connection):
    network = create_backbone("test_resnet.r160_in1k", features_only=True, out_indices=(1, 2))
    assert [maps.shape[-1] for maps in network(torch.rand(2, 3, 64, 64))] == [16, 8]


def test_a_failed_download_names_both_ways_out(no_connection):
    with pytest.raises(UserError, match="no connection.*fetch.*model.pretrained=false"):
        pretrained_state("test_resnet.r160_in1k")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet_18", "Did you mean resnet18"),
        ("resnet18.a9", "Choose from: resnet18.a1_in1k"),
        ("hf-hub:timm/resnet18.a1_in1k", "none of timm's architectures"),
    ],
)
def test_a_wrong_name_is_refused(name, message):
    with pytest.raises(UserError, match=message):
        create_backbone(name)
