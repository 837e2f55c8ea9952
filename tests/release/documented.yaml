# What the README, the user docs and the examples of release 2 (18bc49d) show.

# An entry leaves the lists below only for this one, with its upgrade step.
withdrawn:
  limits.max_nesting: Remove the key, which had no effect.

python:
  taskzoo: [load_model, load_task, predict]
  taskzoo.core.adversarial: [Adversary]
  taskzoo.core.data: [DataModule, DataModule.check, DataModule.demo_items, DataModule.describe, DataModule.discover,
    DataModule.draw, DataModule.fixed_on_resume, DataModule.load, DataModule.load_input, DataModule.predict_items,
    DataModule.report, DataModule.survey]
  taskzoo.core.errors: [DataError, UserError]
  taskzoo.core.images: [probe_image, read_image, read_pixels, read_tensor, write_image]
  taskzoo.core.items: [Item]
  taskzoo.core.outputs: [OutputFolder, OutputFolder.path, Writer, Writer.add]
  taskzoo.core.parameters: [ParameterRules]
  taskzoo.core.published: [Publishable]
  taskzoo.core.rates: [TorchScheduler]
  taskzoo.core.schedules: [Cosine]
  taskzoo.core.task: [Task, Task.adapt_weights, Task.adversarial_terms, Task.baseline, Task.build_adversary, Task.build_metrics,
    Task.example_inputs, Task.extra_terms, Task.fit_baseline, Task.fixed_on_resume, Task.infer, Task.initialise_model,
    Task.keep_frozen, Task.load_frozen, Task.loss, Task.model_protocol, Task.network, Task.optimize_with, Task.predict,
    Task.prepare, Task.preview, Task.recognise, Task.recognise_by_library, Task.review, Task.sample_scores, Task.signature,
    Task.summary_pictures, Task.update_metrics, Task.writer]
  taskzoo.core.trainable: [ExtraLoss]
  taskzoo.datamodules.image_folder: [find_images, input_images]
  taskzoo.datamodules.sr: [SuperResolutionData]
  taskzoo.metrics.images: [psnr]
  taskzoo.models.flow_output: [FlowOutput]
  taskzoo.models.swinir: [SwinIR]
  taskzoo.tasks.diffusion.protocol: [Denoiser]
  taskzoo.tasks.flow.protocol: [AdaptsWeights, FixedChannels, FlowModel, Iterative, Staged, UsualIterations]
  taskzoo.tasks.inversion: [Inversion.decode, Inversion.direction, Inversion.edit, Inversion.encode, Inversion.interpolate,
    Inversion.mix, Inversion.refine, Inversion.tune]
  taskzoo.tasks.inversion.protocol: [Encoder]
  taskzoo.tasks.keypoints.protocol: [HeatmapModel]
  taskzoo.tasks.sr: [SuperResolution, SuperResolution.load_from_checkpoint]
  taskzoo.tasks.sr.protocol: [Staged, Upscaler, Windowed]

# A command and an option, with their keys.
config:
  train: [activation_checkpointing, checkpoint.every, checkpoint.every_minutes, checkpoint.keep_every, checkpoint.mode,
    checkpoint.monitor, compile, data.batch_size, data.fold, data.folds, data.global_batch_size, data.num_workers,
    data.on_error, data.root, data.split, data.split_seed, data.test_root, data.val_batch_size, data.val_fraction,
    data.val_root, from_scratch, limits.max_label_bytes, limits.max_pixels, parameters.freeze, parameters.groups,
    parameters.layer_decay, parameters.lora_rank, parameters.no_decay, precision, preset, run_dir, seed, task.ema_decay,
    task.ema_warmup, trainer.accelerator, trainer.accumulate_grad_batches, trainer.deterministic, trainer.devices,
    trainer.fast_dev_run, trainer.gradient_clip_val, trainer.limit_val_batches, trainer.log_every_n_steps, trainer.max_epochs,
    trainer.max_nonfinite_steps, trainer.max_steps, trainer.num_nodes, trainer.sync_batchnorm, trainer.val_check_interval,
    weights, resume, trainer.gradient_clip_algorithm, trainer.limit_train_batches, trainer.min_epochs, trainer.min_steps,
    trainer.max_time, trainer.num_sanity_val_steps, trainer.overfit_batches, trainer.check_val_every_n_epoch, trainer.benchmark,
    trainer.detect_anomaly, trainer.profiler, trainer.enable_progress_bar, trainer.enable_model_summary]
  train task=sr: [data.augment, data.degradation, data.format, data.group_by, data.jpeg_quality, data.lr_root, data.noise_sigma,
    data.patch_size, data.sharpen, data.shuffle_colours, data.val_lr_root, task.alexnet_file, task.channels, task.discriminator_file,
    task.discriminator_lr, task.discriminator_width, task.losses, task.losses.gan, task.losses.l1, task.losses.mse,
    task.metrics, task.name, task.padding, task.scale, task.tile, task.tile_overlap, task.vgg16_file, task.vgg19_file,
    task.vgg_file]
  train task=keypoints: [data.allow_swapped_size, data.any_heading, data.augment, data.augmentation, data.augmentation.rotation,
    data.box_padding, data.crop_size, data.demo_count, data.exif_labels, data.flip, data.flip_pairs, data.format,
    data.group_by, data.labels_file, data.min_box_score, data.pixel_spacing, data.spacing_file, data.train_size,
    task.colours, task.curve_anchors, task.flip_test, task.frames_to_correct, task.framing, task.keypoint_names,
    task.lengths, task.log_lengths, task.loss_keypoints, task.losses, task.losses.sum, task.min_confidence, task.name,
    task.neighbour_offset, task.oks_sigmas, task.output_formats, task.pck_threshold, task.skeleton, task.smooth_frames,
    task.targets, task.tile]
  train task=inversion: [data.flip, data.generated_samples, data.group_by, task.alexnet_file, task.arcface_file,
    task.car_crop, task.discriminator_lr, task.edits, task.face_pool, task.generator, task.generator_hash, task.image_size,
    task.imagenet_file, task.init, task.losses, task.losses.gan, task.losses.id, task.losses.moco, task.losses.mse,
    task.lpips_file, task.moco_file, task.name, task.progressive_every, task.progressive_start, task.r1_weight,
    task.refine_lr, task.refine_steps, task.start_from_average, task.trunk_start, task.tune_locality, task.tune_lr,
    task.tune_steps, task.tune_until_lpips]
  train task=flow: [data.augment, data.crop_size, data.eraser, data.flip, data.format, data.group_by, data.input_frames,
    data.level, data.mix, data.pairing, data.scale_input, data.sintel_pass, data.val_gap, data.variable, data.wind_variables,
    data.zoom, task.channels, task.confidence, task.frame_scale, task.gamma, task.iterations, task.loss, task.max_flow,
    task.name, task.smoothness, task.smoothness_order, task.tile, task.tile_overlap, task.train_iterations, task.visibility,
    task.visibility_from, task.wind_conversion]
  train task=diffusion: [data.dataset, data.download, data.flip, data.group_by, task.autoencoder, task.channels,
    task.class_name, task.classes, task.clip, task.conditional, task.config_file, task.dinov2_root, task.eta, task.guidance,
    task.image_size, task.inception_file, task.label_dropout, task.mask_file, task.metric_samples, task.metrics,
    task.min_snr, task.name, task.noise_draw, task.prediction, task.preview_count, task.process, task.repaints,
    task.sampler, task.sampling_steps, task.schedule, task.shift, task.spacing, task.strength, task.timesteps, task.variance]
  train model=compact: [model.architecture]
  train model=dat: [model.architecture]
  train model=diffusers_unet: [model.attention_levels, model.depth, model.head_width, model.options, model.widths]
  train model=dit: [model.patch_size]
  train model=e4e: [model.trunk]
  train model=esrgan: [model.architecture]
  train model=flownets: []
  train model=hat: [model.architecture]
  train model=hrnet: [model.head_width, model.init_confidence, model.stage_modules, model.widths]
  train model=maskflownet: [model.arithmetic, model.second_stage]
  train model=pwcnet: [model.arithmetic]
  train model=raft: [model.freeze_batch_norm, model.head_width, model.matching_skip]
  train model=raft_small: [model.head_width]
  train model=realplksr: [model.architecture]
  train model=restyle: [model.passes, model.trunk]
  train model=restyle_e4e: []
  train model=sea_raft_m: []
  train model=sea_raft_s: [model.head_width, model.pretrained]
  train model=span: [model.architecture]
  train model=spandrel: [model.architecture, model.arguments]
  train model=style_encoder: [model.depths, model.input_size, model.trunk, model.widths]
  train model=style_encoder_irse50: [model.trunk]
  train model=style_encoder_resnet34: [model.depths, model.trunk]
  train model=swinir: [model.bicubic_skip, model.depths, model.gpu_attention, model.img_range, model.tail]
  train model=swinir_classical: [model.depths, model.tail]
  train model=swinir_real: [model.tail]
  train model=swinir_real_large: [model.depths]
  train model=timm: [model.backbone, model.coarsest_stride, model.head, model.head_width, model.pretrained]
  train model=unet: [model.attention_levels, model.depth, model.head_width, model.widths]
  train model=unet_imagenet64: [model.attention_levels, model.depth, model.widths]
  train model=vitpose: [model.depth, model.expert]
  train optimizer=adam: [optimizer.betas, optimizer.eps, optimizer.lr, optimizer.weight_decay]
  train optimizer=adamw: [optimizer.betas, optimizer.eps, optimizer.lr, optimizer.weight_decay]
  train optimizer=lookahead: [optimizer.betas, optimizer.eps, optimizer.k, optimizer.lr, optimizer.weight_decay]
  train optimizer=muon: [optimizer.betas, optimizer.eps, optimizer.lr, optimizer.min_side, optimizer.momentum, optimizer.scale,
    optimizer.weight_decay]
  train optimizer=radam: [optimizer.betas, optimizer.eps, optimizer.lr, optimizer.weight_decay]
  train optimizer=ranger: [optimizer.betas, optimizer.eps, optimizer.k, optimizer.lr, optimizer.weight_decay]
  train optimizer=sgd: [optimizer.lr, optimizer.momentum, optimizer.weight_decay]
  train scheduler=constant: [scheduler.warmup, scheduler.warmup_shape, scheduler.warmup_start]
  train scheduler=cosine: [scheduler.final_factor]
  train scheduler=multistep: [scheduler.gamma, scheduler.milestones]
  train scheduler=onecycle: [scheduler.base_momentum, scheduler.cycle_momentum, scheduler.div_factor, scheduler.final_div_factor,
    scheduler.max_momentum, scheduler.pct_start, scheduler.shape]
  train scheduler=onecycle_linear: [scheduler.cycle_momentum, scheduler.pct_start, scheduler.shape]
  train scheduler=plateau: [scheduler.cooldown, scheduler.gamma, scheduler.min_factor, scheduler.mode, scheduler.monitor,
    scheduler.patience, scheduler.threshold]
  train scheduler=step: [scheduler.every, scheduler.gamma]
  train strategy=auto: [strategy.timeout]
  train strategy=ddp: []
  train strategy=ddp_sharded: []
  train strategy=deepspeed: [strategy.stage]
  train logger=none: []
  train logger=tensorboard: []
  train logger=wandb: [logger.entity, logger.group, logger.id, logger.log_checkpoint, logger.name, logger.project,
    logger.tags]
  train callbacks=early_stopping: [callbacks.early_stopping.min_delta, callbacks.early_stopping.mode, callbacks.early_stopping.monitor,
    callbacks.early_stopping.patience]
  train callbacks=none: []
  train experiment=diffusion_celebahq256: []
  train experiment=diffusion_dit_imagenet256: []
  train experiment=diffusion_edm: []
  train experiment=diffusion_fast: []
  train experiment=diffusion_finetune: []
  train experiment=diffusion_flow: []
  train experiment=diffusion_imagenet64: []
  train experiment=diffusion_original: []
  train experiment=flow_fast: []
  train experiment=flow_original: []
  train experiment=flow_original_flownets: []
  train experiment=flow_original_maskflownet: []
  train experiment=flow_original_pwcnet: []
  train experiment=flow_raft_chairs: []
  train experiment=flow_raft_kitti: []
  train experiment=flow_raft_sintel: []
  train experiment=flow_raft_things: []
  train experiment=flow_sea_raft: []
  train experiment=flow_sea_raft_chairs: []
  train experiment=flow_sea_raft_kitti: []
  train experiment=flow_sea_raft_mix: []
  train experiment=flow_sea_raft_spring: []
  train experiment=flow_sea_raft_things: []
  train experiment=inversion_e4e: []
  train experiment=inversion_fast: []
  train experiment=inversion_original: []
  train experiment=inversion_psp: []
  train experiment=inversion_restyle: []
  train experiment=keypoints_fast: []
  train experiment=keypoints_few_labels: []
  train experiment=keypoints_original: []
  train experiment=keypoints_vitpose: []
  train experiment=sr_fast: []
  train experiment=sr_original: []
  train experiment=sr_real: []
  train experiment=sr_real_gan: []
  eval: [sets, log_to_run]
  predict: [input, output, count, overwrite, resume]
  check: [count]
  export: [output, embed, overwrite, format]
  benchmark: [steps, max_seconds]

# By the task whose weights they name.
commands:
  sr:
  - train task=sr data.root=DIV2K task.scale=4
  - eval weights=FILE sets.Set5=Set5 sets.Set14=Set14
  - predict weights=FILE input=photos output=out
  - train task=sr data.root=DIV2K model=spandrel model.architecture=DRCT
  - train task=sr data.root=DIV2K model=compact model.arguments.num_feat=24
  - check task=sr data.root=photos data.degradation=real
  - train task=sr data.root=photos task.scale=1 model.tail=residual data.degradation=noise data.noise_sigma=25
  - train experiment=sr_real data.root=photos run_dir=runs/real
  - train experiment=sr_real_gan data.root=photos weights=runs/real/checkpoints/last.ckpt
  - train experiment=sr_real_gan data.root=photos weights=RealESRGAN_x4plus.pth task.discriminator_file=RealESRGAN_x4plus_netD.pth
  - train task=sr data.root=photos 'task.metrics=[psnr_rgb,lpips,dists]' checkpoint.monitor=dists
  - train task=sr
  - train task=sr data.root=photos trainer.devices=4
  - eval weights=runs/sr/RUN/checkpoints/best.ckpt data.root=Set5
  - predict weights=runs/sr/RUN/checkpoints/best.ckpt input=photos output=out
  - train -m task=sr optimizer.lr=1e-3,3e-3 seed=0,1,2 trainer.max_steps=100 run_dir=runs/rates
  - eval -m weights=A/checkpoints/best.ckpt,B/checkpoints/best.ckpt data.root=Set5 run_dir=runs/set5
  - train task=sr optimizer=adamw optimizer.lr=1e-3 scheduler=cosine scheduler.warmup=500 --cfg
  - train weights=runs/first/checkpoints/best.ckpt data.root=photos task.scale=4 data.patch_size=16 data.batch_size=4 trainer.max_steps=10
  - train -m task=sr preset=demo data.root=photos data.folds=5 'data.fold=range(5)' trainer.max_steps=10
  - eval weights=runs/first/checkpoints/best.ckpt
  - eval weights=runs/first/checkpoints/best.ckpt data.root=new
  - eval weights=runs/first/checkpoints/best.ckpt sets.new=new sets.Set5=Set5
  - train task=sr scheduler=multistep scheduler.warmup=5% 'scheduler.milestones=[50%,80%]' trainer.max_steps=20
  - train task=sr checkpoint.monitor=ssim callbacks=early_stopping callbacks.early_stopping.patience=3 trainer.val_check_interval=5 trainer.max_steps=20
  - check task=sr data.root=DIV2K
  - train --config-dir examples/lab/conf experiment=lab data.root=photos run_dir=runs/lab
  - train --config-dir examples/lab/conf resume=runs/lab trainer.max_steps=400
  - predict --config-dir examples/lab/conf weights=runs/lab/checkpoints/best.ckpt input=photos output=lab_out
  - 'train task=sr ''task.losses.huber={_target_: torch.nn.HuberLoss, delta: 0.1, weight: 0.5}'' trainer.max_steps=10'
  - train --config-dir examples/denoise/conf task=denoise data.root=photos run_dir=runs/denoise
  - predict --config-dir examples/denoise/conf weights=runs/denoise/checkpoints/best.ckpt input=photos output=denoised
  - benchmark task=sr preset=full data.batch_size=4
  - train task=sr optimizer=muon trainer.max_steps=875
  - train experiment=sr_fast data.root=DIV2K
  - export weights=runs/first/checkpoints/best.ckpt output=upscaler.onnx
  - export weights=runs/first/checkpoints/best.ckpt output=upscaler.safetensors
  - train task=sr trainer.max_steps=20 run_dir=runs/short
  - train resume=runs/short trainer.max_steps=40
  - train resume=runs/short trainer.max_steps=60 optimizer.lr=1.5e-3 trainer.devices=2
  - predict weights=runs/short/checkpoints/last.ckpt input=photos output=out resume=auto
  - train task=sr data.root=DIV2K trainer.devices=4
  - train task=sr data.root=DIV2K
  - train task=sr data.root=DIV2K run_dir="runs/job-$SLURM_JOB_ID" resume=auto
  - fetch weights=hf:google/ddpm-cifar10-32
  - train -m task=sr optimizer.lr=1e-3,3e-3 optimizer=adam,muon trainer.max_steps=10
  - train -m task=sr optimizer.lr=1e-3,3e-3 seed=0,1,2 trainer.max_steps=10
  - eval -m weights=A.ckpt,B.ckpt data.root=Set5
  - train -m task=sr hydra/sweeper=optuna hydra.sweeper.n_trials=4 'optimizer.lr=tag(log,interval(1e-4,1e-2))' trainer.max_steps=10
  - train -m task=sr hydra/launcher=submitit_local seed=0,1 trainer.max_steps=10 run_dir=runs/seeds resume=auto
  - check task=sr preset=demo data.root=photos run_dir=runs/check
  - train task=sr preset=demo data.root=photos data.val_fraction=0.25 optimizer=muon trainer.max_steps=875 run_dir=runs/first
  - train resume=runs/first
  - predict weights=runs/first/checkpoints/best.ckpt input=new output=enlarged
  - export weights=runs/first/checkpoints/best.ckpt output=model.onnx
  - workspace task=sr logger.entity=my-lab logger.project=taskzoo
  keypoints:
  - check task=keypoints data.root=DIR
  - check task=keypoints data.root=PROJECT
  - train experiment=keypoints_few_labels data.root=PROJECT run_dir=runs/mouse
  - predict weights=runs/mouse/checkpoints/best.ckpt input=videos output=out
  - train experiment=keypoints_few_labels data.root=PROJECT 'task.lengths={body:[nose,tail]}' 'task.skeleton=[[nose,neck],[neck,tail]]'
  - predict weights=FILE input=detections.json data.root=photos data.min_box_score=0.3 output=boxes
  - predict weights=runs/mouse/checkpoints/best.ckpt input=videos output=drafts 'task.output_formats=[coco,dlc]'
  inversion:
  - train task=inversion
  - train task=inversion model=e4e task.generator=ffhq.pkl data.root=faces
  - 'predict weights=e4e_ffhq_encode.pt input=photos output=out ''task.edits.age={file: age.pt, amounts: [-3, 3]}'''
  - predict weights=e4e_ffhq_encode.pt input=photos output=tuned task.tune_steps=350 task.face_pool=false
  - 'predict weights=FILE input=out output=edited ''task.edits.beard={file: ffhq_pca.pt, component: 58, layers: [7, 8], amounts: [-20, 20]}'' ''task.edits.first={method: sefa, layers: [0, 1], amounts: [-5, 5]}'''
  flow:
  - train task=flow data.root=FlyingChairs_release
  - train task=flow data.root=videos task.loss=unsupervised
  - predict weights=FILE input=clip.mp4 output=out
  - eval weights=raft-things.pth data.root=Sintel data.sintel_pass=clean task.iterations=32
  - train task=flow data.root=datasets 'data.mix={Sintel:100,KITTI:200,FlyingThings3D:{weight:1,sintel_pass:clean}}'
  - train experiment=flow_original data.root=g5nr_patches
  - eval weights=raft-small.pth data.root=era5 data.variable=q data.level=350
  - predict weights=FILE input=goes data.variable=Rad output=winds
  - train task=flow task.loss=unsupervised trainer.max_steps=300
  diffusion:
  - train task=diffusion data.root=photos task.image_size=64 task.process=edm
  - predict weights=runs/diffusion/RUN/checkpoints/last.ckpt count=100 output=out
  - eval weights=FILE data.root=photos data.split=train task.metrics=fd_dinov2
  - train task=diffusion data.root=pets task.conditional=true run_dir=runs/pets
  - predict weights=runs/pets/checkpoints/last.ckpt task.class_name=cat task.guidance=2 output=cats
  - train experiment=diffusion_finetune weights=hf:google/ddpm-cifar10-32 data.root=photos
  - train experiment=diffusion_finetune weights=FILE data.root=photos parameters.lora_rank=8 optimizer.lr=1e-3
  - train task=diffusion data.root=photos task.image_size=256 model=dit task.process=flow task.autoencoder=hf:stabilityai/sd-vae-ft-ema
  - predict weights=FILE input=sketches output=painted task.strength=0.6
  - predict weights=hf:google/ddpm-cifar10-32 input=photo.png task.mask_file=mask.png output=filled
  - export weights=FILE output=pipeline format=diffusers
