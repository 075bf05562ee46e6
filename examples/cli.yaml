seed_everything: 0
trainer:
  accelerator: cpu
  devices: 2
  max_epochs: 3
  log_every_n_steps: 4
  # With no options, `strategy: pp_align` will do.
  strategy:
    class_path: lightning_pp.PPAlignStrategy
    init_args:
      stages: 2
      schedule: 1F1B
      memory_limit: 2GB
      timeout: 120
model:
  width: 64
  depth: 4
optimizer:
  class_path: torch.optim.Adam
  init_args:
    lr: 0.01
data:
  global_batch_size: 64
  micro_batch_size: 16
  train:
    class_path: __main__.Spirals
    init_args:
      points: 1024
  val:
    class_path: __main__.Spirals
    init_args:
      points: 256
      seed: 1
