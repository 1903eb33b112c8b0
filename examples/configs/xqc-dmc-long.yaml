# xqc-dmc with wider networks, for over twice the time. Needs the dmc extra.
model:
  class_path: XQC
  init_args:
    hidden: [256, 256, 256]
    critic_hidden: [256, 256, 256]
    lr: 3e-4
    normalize_rewards: true  # The paper's scaling. Sparse rewards need `bounded`.
    compile: true
data:
  env: dm_control/walker-walk-v0
  action_repeat: 2
  total_frames: 50_000
  frames_per_cycle: 4
  cycles_per_step: 16
  batch_size: 128
  learning_starts: 2500
  frames_per_epoch: 5000
  val_episodes: 3
  test_episodes: 10
  seed: 0
