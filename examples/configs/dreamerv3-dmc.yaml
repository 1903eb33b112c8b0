# One setting for every task of the DeepMind Control Suite, sized for one core. Needs the dmc extra.
model:
  class_path: DreamerV3
  init_args:
    rssm: {class: RSSM, recurrent: 128, blocks: 2, hidden: 64, latents: 16, classes: 4}
    hidden: [64, 64]
    channels: 8
    bins: 101
    sequence_length: 16
    horizon: 10
    gamma: 0.99
    lr: 1e-3
    lr_by_part: {actor: 3e-4}
    compile: true
data:
  env: dm_control/walker-walk-v0
  action_repeat: 2
  total_frames: 50_000
  frames_per_cycle: 4
  cycles_per_step: 16
  batch_size: 384
  updates_per_frame: 0.25
  frames_per_epoch: 5000
  val_episodes: 3
  test_episodes: 10
  seed: 0
