_target_: lab_training.SampleCounter
