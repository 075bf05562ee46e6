# lightning.pytorch==2.6.6
seed_everything: 0
trainer:
  accelerator: cpu
  strategy:
    class_path: lightning_pp.PPAlignStrategy
    init_args:
      stages: 2
      micro_batches: null
      micro_batch_size: null
      evaluation_micro_batches: null
      whole_batch: true
      overlap_accumulation: false
      schedule: 1F1B
      chunks: null
      cuts: null
      backward_loss: loss
      log_micro_batch_losses: false
      delay_loss_scaling: true
      bitwise: false
      digest: null
      recompute: false
      memory_limit: 2GB
      shard_optimizer: false
      master_weights: false
      tensor_parallel_size: 1
      split_batch: null
      state_dict_type: full
      reassemble: true
      timeline: false
      timeout: 120
      process_group_backend: null
      start_method: popen
      accelerator: null
      parallel_devices: null
      cluster_environment: null
      checkpoint_io: null
      precision_plugin: null
  devices: 2
  num_nodes: 1
  precision: null
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: 3
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: null
  log_every_n_steps: 4
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: null
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
model:
  width: 64
  depth: 4
data:
  train:
    class_path: __main__.Spirals
    init_args:
      points: 1024
      seed: 0
  val:
    class_path: __main__.Spirals
    init_args:
      points: 256
      seed: 1
  test: null
  predict: null
  global_batch_size: 64
  micro_batch_size: 16
  split: block
  shuffle: true
  seed: 0
  drop_last: false
  collate_fn: null
  num_workers: 0
  pin_memory: false
  persistent_workers: false
  prefetch_factor: null
  timeout: 0
  worker_init_fn: null
  multiprocessing_context: null
optimizer:
  class_path: torch.optim.Adam
  init_args:
    lr: 0.01
    betas:
    - 0.9
    - 0.999
    eps: 1.0e-08
    weight_decay: 0.0
    amsgrad: false
    foreach: null
    maximize: false
    capturable: false
    differentiable: false
    fused: null
    decoupled_weight_decay: false
lr_scheduler: null
ckpt_path: null
weights_only: null
