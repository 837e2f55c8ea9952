"""A typed key of flow or super-resolution that has no effect stops a run before it begins."""

import pytest

from taskzoo.engine import preparation
from taskzoo.engine.config.request import Request
from taskzoo.engine.configure import configure
from taskzoo.engine.distributed.cluster import Cluster
from taskzoo.engine.run.folder import RunFolder
from taskzoo.errors import UserError


@pytest.mark.parametrize(
    ("task", "setting", "advice"),
    [
        ("sr", "data.jpeg_quality=10", "data.degradation=jpeg"),
        ("sr", "task.discriminator_width=4", "task.losses.gan"),
        ("flow", "data.scale_input=0.5", "NetCDF"),
        ("flow", "task.wind_conversion=windflow", "NetCDF"),
        ("flow", "task.smoothness=1", "task.loss=unsupervised"),
    ],
)
def test_the_message_names_what_the_key_is_for(task, setting, advice, tmp_path):
    invocation = configure(Request.of("train", [f"task={task}", "preset=tiny", "logger=none", setting], []))
    with pytest.raises(UserError, match=f"{setting} has no effect.*{advice}"):
        preparation.decide(invocation, Cluster(invocation.settings, invocation.request), RunFolder(tmp_path))
