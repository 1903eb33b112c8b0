# Needs the foraging extra. Few rows have a reward, so minibatches are large and prioritised, and the error is not clipped.
# The second food is found only after the first is learnt, so exploration lasts long.
model:
  class_path: DQN
  init_args:
    extensions: [QMIX]
    hidden: [128, 128]
    critic_head: Scalar
    lr: 1e-3
    gamma: 0.95
    n_step: 3
    epsilon: {start: 0.6, end: 0.05, frames: 1_500_000}
    target_every: 1
    tau: 0.01
    normalize_observations: true
    normalize_rewards: true
data:
  env: Foraging-8x8-2p-2f-coop-v3
  wrappers: [TupleAgents]
  total_frames: 2_000_000
  num_envs: 64
  frames_per_cycle: 1024
  batch_size: 512
  updates_per_frame: 0.015625
  buffer_size: 250_000
  priority_alpha: 0.6
  learning_starts: 30_000
  val_episodes: 20
  seed: 0
