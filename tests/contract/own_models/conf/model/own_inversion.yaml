name: own_inversion
_target_: own_inversion.OwnModel
