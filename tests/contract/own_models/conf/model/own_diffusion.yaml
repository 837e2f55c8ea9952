name: own_diffusion
_target_: own_diffusion.OwnModel
