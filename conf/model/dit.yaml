# @task diffusion
# DiT-S/2: 32.5 M parameters without classes. It needs the diffusers extra.
name: dit
_target_: taskzoo.models.adapters.diffusers_dit.DiT
channels: ${task.channels}
num_classes: 0 # read off the data
condition_channels: 0 # likewise
text_width: 0 # read off task.text_encoder
width: 384 # B, L and XL have 768, 1024 and 1152
layers: 12 # 12, 24 and 28
heads: 6 # 12, 16 and 16
patch_size: 2
dropout: 0.0
# The ways in which published networks may differ. Importing one sets them.
norm_eps: 1.0e-6
shared_embedder: true
time_scale: 1.0
