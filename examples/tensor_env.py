"""4,096 envs as one batch of tensors, which never pass through NumPy: `python tensor_env.py`.

With a GPU, the envs, the policy and the rollout all stay on it. The env calls itself `traceable`, so
`PPO(compile=True)` would compile its step together with the policy.
"""

from typing import Any

import gymnasium as gym
import lightning as L
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import Tensor

from lightning_rl import PPO, RLDataModule


class Homing(VectorEnv):
    """Steer a point to the origin in 16 steps. Standing still returns about -12."""

    def __init__(self, num_envs: int = 4096, device: str = "cpu") -> None:
        self.num_envs, self.device = num_envs, device
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP, "traceable": True}
        self.single_observation_space = gym.spaces.Box(-5, 5, (2,))
        self.single_action_space = gym.spaces.Box(-1, 1, (2,))
        self.generator = torch.Generator(device)

    def scatter(self) -> Tensor:
        return torch.rand(self.num_envs, 2, generator=self.generator, device=self.device) * 2 - 1

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Tensor, dict]:
        if seed is not None:
            self.generator.manual_seed(seed)
        self.position = self.scatter()
        self.age = torch.zeros(self.num_envs, dtype=torch.int64, device=self.device)
        return self.position, {}

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, dict]:
        final = self.position + 0.25 * actions
        truncated = self.age == 15
        self.position = torch.where(truncated[:, None], self.scatter(), final)
        self.age = torch.where(truncated, 0, self.age + 1)
        terminated = torch.zeros_like(truncated)
        return self.position, -final.norm(dim=1), terminated, truncated, {"final_obs": final}

    # With these two, a resumed run goes on in mid-episode.

    def state_dict(self) -> dict[str, Tensor]:
        return {"position": self.position, "age": self.age, "random": self.generator.get_state()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.position, self.age = state["position"].to(self.device), state["age"].to(self.device)
        self.generator.set_state(state["random"])


def main(frames: int = 1_000_000) -> float:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    sizes = {"frames_per_cycle": 4096 * 4, "batch_size": 2048, "passes": 1}
    data = RLDataModule(Homing, env_kwargs={"device": device}, total_frames=frames, seed=0, **sizes)
    agent, trainer = PPO(lr=3e-3, gamma=0.9), L.Trainer(accelerator=device, devices=1)
    trainer.fit(agent, data)
    return trainer.test(agent, data)[0]["test/return"]


if __name__ == "__main__":
    main()
