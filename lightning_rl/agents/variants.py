"""Published algorithms that are other agents with other defaults. Each takes all of its base's arguments."""

import sys
from typing import Any, Literal

from lightning_rl import DQN, PPO, SAC, TD3, Component, Schedule


class A2C(PPO):
    """Advantage actor-critic (Mnih et al., 2016).

    With one pass over one minibatch, PPO's ratio is 1 and nothing is clipped.
    """

    data_defaults = {"frames_per_cycle": 40, "batch_size": sys.maxsize, "passes": 1}

    def __init__(
        self,
        *,
        gae_lambda: float = 1.0,
        normalize_advantages: bool = False,
        lr: Schedule = 7e-4,
        optimizer: Component = {"class": "RMSprop", "alpha": 0.99, "eps": 1e-5},
        **kwargs: Any,
    ) -> None:
        super().__init__(
            gae_lambda=gae_lambda,
            normalize_advantages=normalize_advantages,
            lr=lr,
            optimizer=optimizer,
            **kwargs,
        )


class DDPG(TD3):
    """Deep deterministic policy gradient (Lillicrap et al., 2016): TD3 without its three additions."""

    def __init__(
        self, *, critics: int = 1, actor_every: int = 1, target_noise: float = 0.0, **kwargs: Any
    ) -> None:
        super().__init__(critics=critics, actor_every=actor_every, target_noise=target_noise, **kwargs)


class FastTD3(TD3):
    """TD3 with large minibatches and a categorical critic, for many envs (Seo et al., 2025).

    Set the `low` and `high` of `critic_head` to the env's range of discounted returns.
    """

    data_defaults = {
        "frames_per_cycle": 128,
        "batch_size": 1024,
        "updates_per_frame": 1 / 64,
        "learning_starts": 1280,
    }

    def __init__(
        self,
        *,
        critic_head: Component = {"class": "Atoms", "low": -250, "high": 250, "atoms": 101},
        tau: float = 0.1,
        exploration_noise: Schedule = 0.3,
        normalize_observations: bool | Literal["all"] = True,
        **kwargs: Any,
    ) -> None:
        kwargs |= {"exploration_noise": exploration_noise, "normalize_observations": normalize_observations}
        super().__init__(critic_head=critic_head, tau=tau, **kwargs)


class TQC(SAC):
    """Truncated quantile critics (Kuznetsov et al., 2020): the target leaves out the highest quantiles."""

    def __init__(
        self, *, critic_head: Component = {"class": "Quantiles", "quantiles": 25, "drop": 2}, **kwargs: Any
    ) -> None:
        super().__init__(critic_head=critic_head, **kwargs)


class CrossQ(SAC):
    """SAC without target networks, steadied by batch renormalisation (Bhatt et al., 2024)."""

    mlp_options = {"actor": {"batch_renorm": True}, "critic": {"batch_renorm": True}}

    def __init__(
        self,
        *,
        tau: float | None = None,
        actor_every: int = 3,
        lr: Schedule = 1e-3,
        optimizer: Component = {"class": "Adam", "betas": [0.5, 0.999]},
        **kwargs: Any,
    ) -> None:
        super().__init__(tau=tau, actor_every=actor_every, lr=lr, optimizer=optimizer, **kwargs)


class DroQ(SAC):
    """SAC with many critic updates a frame, steadied by dropout and layer norm (Hiraoka et al., 2022)."""

    data_defaults = {"updates_per_frame": 20}
    mlp_options = {"critic": {"dropout": 0.01, "layer_norm": True}}

    def __init__(self, *, actor_every: int = 20, **kwargs: Any) -> None:
        super().__init__(actor_every=actor_every, **kwargs)


class QRDQN(DQN):
    """DQN that predicts quantiles of the return (Dabney et al., 2018)."""

    def __init__(
        self, *, critic_head: Component = {"class": "Quantiles", "quantiles": 50}, **kwargs: Any
    ) -> None:
        super().__init__(critic_head=critic_head, **kwargs)


class Rainbow(DQN):
    """DQN that is distributional, dueling, double, n-step, prioritised and noisy (Hessel et al., 2018).

    Set the `low` and `high` of `critic_head` to the env's range of discounted returns. The default suits
    Atari's clipped rewards.
    """

    data_defaults = {
        "frames_per_cycle": 4,
        "batch_size": 32,
        "updates_per_frame": 0.25,
        "priority_alpha": 0.5,
    }
    mlp_options = {"actor": {"noisy": True}}

    def __init__(
        self,
        *,
        critic_head: Component = {"class": "Atoms", "low": -10, "high": 10, "atoms": 51},
        dueling: bool = True,
        n_step: int = 3,
        epsilon: Schedule = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(critic_head=critic_head, dueling=dueling, n_step=n_step, epsilon=epsilon, **kwargs)
