"""Builds from config what the engine would, without running it."""

from taskzoo.engine import build, preparation
from taskzoo.engine.config.request import Request
from taskzoo.engine.configure import configure


def settings_of(*arguments, command="train", config_dirs=()):
    return configure(Request.of(command, map(str, arguments), config_dirs)).settings


def without_dropout(*arguments):
    """Dropout masks depend on the device count and on compiling, so comparisons across those turn it off."""
    model = settings_of(*arguments).model.arguments
    return [f"model.{key}=0" for key in ("dropout", "drop_path") if key in model]


def task_and_data(settings, folder):
    data = build.build_data(settings)
    data.prepare_training()
    return build.build_task(*preparation.learn_from_data(settings, data, folder), settings.seed), data
