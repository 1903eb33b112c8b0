"""The speed workloads, in terms that every library shares."""

import dataclasses

LEARNING_STARTS = 100
LR = 1e-3
# DQN is timed as in most of a run, when exploration has decayed and nearly every action is greedy.
EPSILON = 0.05
# Products of two hidden layers in one update, forward and backward. TD3's actor runs in every other.
_PRODUCTS = {"PPO": 6, "DQN": 4, "SAC": 16, "TD3": 11.5}


@dataclasses.dataclass(frozen=True)
class Workload:
    """`updates` minibatches of `batch` rows follow every `cycle` frames.

    Timing starts after `settle` frames, when warm-up and compilation are over, and lasts for whole
    cycles. If `peers` names any, no other library runs it.
    """

    agent: str
    env: str
    hidden: int
    batch: int
    cycle: int
    updates: int
    settle: int
    envs: int = 1
    seed: int = 0
    budget: int = 1_000_000
    peers: tuple[str, ...] = ()

    @property
    def passes(self) -> int:
        return self.updates * self.batch // self.cycle

    @property
    def flops_per_frame(self) -> float:
        """Of the products between hidden layers alone, which no library can avoid."""
        return _PRODUCTS[self.agent] * 2 * self.batch * self.hidden**2 * self.updates / self.cycle


WORKLOADS = {
    "ppo-cartpole": Workload("PPO", "CartPole-v1", 64, 256, 256, 20, 512, envs=8),
    "ppo-halfcheetah": Workload("PPO", "HalfCheetah-v5", 64, 64, 2048, 320, 2048),
    "dqn-cartpole": Workload("DQN", "CartPole-v1", 256, 64, 256, 128, 512),
    "sac-pendulum": Workload("SAC", "Pendulum-v1", 64, 256, 1, 1, 150),
    "sac-halfcheetah": Workload("SAC", "HalfCheetah-v5", 256, 256, 1, 1, 150),
    "td3-halfcheetah": Workload("TD3", "HalfCheetah-v5", 256, 256, 1, 1, 150),
    "sac-small": Workload("SAC", "Pendulum-v1", 64, 100, 1, 1, 150, peers=("sb3", "rltools")),
    "ppo-torch": Workload(
        "PPO", "CartPole-v1", 64, 1024, 8192, 32, 16384, 64, budget=10**8, peers=("rejax",)
    ),
}
#: A workload is solved when its last ten training episodes average this return.
SOLVED = {"ppo-cartpole": 475, "sac-pendulum": -200}
