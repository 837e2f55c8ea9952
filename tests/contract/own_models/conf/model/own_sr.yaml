name: own_sr
_target_: own_sr.OwnModel
