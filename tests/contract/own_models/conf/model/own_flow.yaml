name: own_flow
_target_: own_flow.OwnModel
channels: ${task.channels}
