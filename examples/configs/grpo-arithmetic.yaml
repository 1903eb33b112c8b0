# Downloads a language model of 135M weights, and needs the language extra.
model:
  class_path: GRPO
  init_args:
    actor:
      class: LanguageModel
      name: HuggingFaceTB/SmolLM2-135M-Instruct
      lora: 16
      max_new_tokens: 12
      max_prompt_tokens: 128
      temperature: 1.3  # At 1, a confident wrong sum soon has no rival in its group.
    lr: {start: 3e-4, end: 0}
    drop_equal_groups: true
data:
  env: lightning_rl.ArithmeticEnv
  group_size: 8
  num_envs: 32
  total_frames: 3200
  frames_per_epoch: 1600
  frames_per_log: 160
  val_envs: {held_out: {env_kwargs: {split: val}}}
  val_episodes: 50
  test_envs: {held_out: {env_kwargs: {split: test}}}
  test_episodes: 200
  seed: 0
