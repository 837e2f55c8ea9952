name: own_gan
_target_: own_gan.OwnModel
