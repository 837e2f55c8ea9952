# @task diffusion
# DiT-S/2, a transformer of 32.5 M parameters that can follow captions; it needs the diffusers extra.
name: dit
_target_: taskzoo.models.adapters.diffusers_dit.DiT
channels: ${task.channels}
num_classes: 0
condition_channels: 0
text_width: 0
width: 384
layers: 12
heads: 6
patch_size: 2
dropout: 0.0
norm_eps: 1.0e-6
shared_embedder: true
time_scale: 1.0
