# @task sr
# Any network of the spandrel library, by its name there. It needs the spandrel extra.
name: spandrel
_target_: taskzoo.models.adapters.spandrel.SpandrelNetwork
architecture: Compact
scale: ${task.scale}
channels: ${task.channels}
arguments: {}
