# PPO fine-tunes a ResNet-18 that actor and critic share. Needs the pretrained extra.
model:
  class_path: PPO
  init_args:
    encoders:
      camera: {class: Pretrained, name: timm/resnet18.a1_in1k, frozen: false, size: 64}
    share_encoder: true
    gamma: 0.5
    lr: 1e-3
    lr_by_part: {encoder: 1e-4}
data:
  env: examples.aim.Aim
  total_frames: 2048
  frames_per_epoch: 512
  num_envs: 16
  frames_per_cycle: 128
  batch_size: 64
  passes: 2
  val_episodes: 16
  test_episodes: 100
  seed: 0
