name: own_keypoints
_target_: own_keypoints.OwnModel
