"""Builds from config what the engine would, without running it."""

from taskzoo.engine import build, preparation
from taskzoo.engine.config.request import Request
from taskzoo.engine.configure import configure
from taskzoo.engine.distributed.cluster import Cluster
from taskzoo.engine.run.folder import RunFolder


def settings_of(*arguments, command="train", config_dirs=()):
    return configure(Request.of(command, map(str, arguments), config_dirs)).settings


def without_dropout(*arguments):
    """Dropout masks depend on the device count and on compiling, so comparisons across those turn it off."""
    model = settings_of(*arguments).model.arguments
    return [f"model.{key}=0" for key in ("dropout", "drop_path") if key in model]


def decided(folder, *arguments, config_dirs=()):
    """Return the invocation, the cluster and the prepared run of a `train` command, before its first step."""
    invocation = configure(Request.of("train", [*map(str, arguments), "logger=none"], config_dirs))
    cluster = Cluster(invocation.settings, invocation.request)
    return invocation, cluster, preparation.decide(invocation, cluster, RunFolder(folder))


def task_and_data(settings, folder):
    data = build.build_data(settings)
    data.prepare_training()
    return build.build_task(*preparation.learn_from_data(settings, data, folder), settings.seed), data
