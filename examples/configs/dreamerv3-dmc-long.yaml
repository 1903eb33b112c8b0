# dreamerv3-dmc with wider networks, more updates and more exploration. Needs the dmc extra.
model:
  class_path: DreamerV3
  init_args:
    rssm: {class: RSSM, recurrent: 256, blocks: 4, hidden: 128, latents: 16, classes: 8}
    hidden: [128, 128]
    channels: 8
    bins: 101
    sequence_length: 16
    horizon: 6
    entropy_coef: 3e-3  # At the paper's 3e-4, this fast actor stops exploring before the model is good.
    gamma: 0.99
    lr: 1e-3
    lr_by_part: {actor: 3e-4}
    compile: true
data:
  env: dm_control/walker-walk-v0
  action_repeat: 2
  total_frames: 50_000
  frames_per_cycle: 8
  cycles_per_step: 16
  batch_size: 256
  updates_per_frame: 0.375
  frames_per_epoch: 5000
  val_episodes: 3
  test_episodes: 10
  seed: 0
