# Wider than xqc-dmc, and sized for an hour of one core. Needs the mujoco extra.
model:
  class_path: XQC
  init_args:
    hidden: [256, 256, 256]
    critic_hidden: [256, 256, 256]
    normalize_rewards: true  # The paper's scaling. Sparse rewards need `bounded`.
    compile: true
data:
  env: HalfCheetah-v5
  total_frames: 100_000
  frames_per_cycle: 4
  batch_size: 256
  updates_per_frame: 1
  learning_starts: 2500
  frames_per_epoch: 5000
  val_episodes: 3
  test_episodes: 10
  seed: 0
