_target_: lab_training.InverseRoot
hold: 50
