seed_everything: 0
trainer:
  strategy: pp_align
  accelerator: cpu
  devices: 2
  max_steps: 12
  val_check_interval: 4
  num_sanity_val_steps: 0
  gradient_clip_val: 1.0
  log_every_n_steps: 1
  enable_checkpointing: false
  logger:
    class_path: lightning.pytorch.loggers.TensorBoardLogger
    init_args:
      save_dir: .
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  batch_size: 8
optimizer:
  class_path: torch.optim.AdamW
  init_args:
    lr: 0.00005
