"""One workload in each library. `measuring.py` runs them."""

import functools
import sys
import tempfile
from collections.abc import Callable
from typing import Any

from workloads import EPSILON, LEARNING_STARTS, LR, Workload

#: Told the frame count after each cycle's updates. It ends the run by raising.
Clock = Callable[[int], None]


def ours(
    w: Workload,
    clock: Clock,
    device: str,
    compile: bool,
    hook: str = "",
    cycles: int = 1,
    precision: Any = 32,
) -> None:
    import lightning as L
    from torch_cartpole import TorchCartPole

    import lightning_rl

    agent_class = getattr(lightning_rl, w.agent)
    # The clock, like a progress bar, need not see every batch. That would go for this file's empty hook too,
    # whose cost is to be measured. Another checkout may lack the module.
    if hook != "on_train_batch_end" and (unwatched := sys.modules.get("lightning_rl.trainer.unwatched")):
        unwatched.INDIFFERENT.add(__name__)

    class Timed(L.Callback):
        def on_train_batch_end(self, trainer: L.Trainer, agent: Any, *_: Any) -> None:
            clock(agent.frames)

    options: dict[str, Any] = {"double": False, "epsilon": EPSILON} if w.agent == "DQN" else {}
    agent = agent_class(hidden=[w.hidden] * 2, lr=LR, compile=compile, **options)
    replay = {"updates_per_frame": w.updates / w.cycle, "learning_starts": LEARNING_STARTS}
    data = lightning_rl.RLDataModule(
        (lambda: TorchCartPole(w.envs, device)) if "rejax" in w.peers else w.env,
        total_frames=w.budget,
        num_envs=w.envs,
        frames_per_cycle=w.cycle,
        batch_size=w.batch,
        cycles_per_step=cycles,
        val_episodes=0,
        seed=w.seed,
        **({"passes": w.passes} if w.agent == "PPO" else replay),
    )
    with tempfile.TemporaryDirectory() as folder:
        callbacks = [lightning_rl.FramesProgressBar(), Timed()]
        callbacks += [L.pytorch.callbacks.LambdaCallback(**{hook: lambda *_: None})] if hook else []
        trainer = L.Trainer(
            accelerator=device, devices=1, precision=precision, default_root_dir=folder, callbacks=callbacks
        )
        trainer.fit(agent, data)


def baselines(w: Workload, clock: Clock, device: str, library: str) -> None:
    """Stable-Baselines3, or SBX, which shares its interface."""
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.env_util import make_vec_env

    class Timed(BaseCallback):
        def _on_rollout_start(self) -> None:
            clock(self.model.num_timesteps)

        def _on_step(self) -> bool:
            return True

    options: dict[str, Any] = {"batch_size": w.batch, "learning_rate": LR, "seed": w.seed, "device": device}
    options["policy_kwargs"] = {"net_arch": [w.hidden] * 2}
    if w.agent == "PPO":
        options |= {"n_steps": w.cycle // w.envs, "n_epochs": w.passes}
    else:
        options |= {"train_freq": w.cycle, "gradient_steps": w.updates}
        options["learning_starts"] = LEARNING_STARTS
    if w.agent == "DQN":
        options |= {"exploration_fraction": 1e-9, "exploration_final_eps": EPSILON}
    algorithm = getattr(__import__(library), w.agent)
    envs = make_vec_env(w.env, w.envs, env_kwargs={"render_mode": None})
    algorithm("MlpPolicy", envs, **options).learn(w.budget, Timed())


def torchrl(w: Workload, clock: Clock, device: str, compile: bool) -> None:
    import with_torchrl

    with_torchrl.train(w, clock, device, compile)


def rltools(w: Workload, clock: Clock, device: str) -> None:
    """Its Python interface, which compiles itself for the env. It must be installed as `rltools[mkl]`."""
    import gymnasium as gym
    from rltools import SAC

    sizes = dict.fromkeys(("ACTOR_BATCH_SIZE", "CRITIC_BATCH_SIZE"), w.batch)
    sizes |= dict.fromkeys(("ACTOR_HIDDEN_DIM", "CRITIC_HIDDEN_DIM"), w.hidden)
    sizes |= {"N_WARMUP_STEPS": LEARNING_STARTS, "STEP_LIMIT": w.budget, "OPTIMIZER_ALPHA": LR}
    module = SAC(lambda: gym.wrappers.RescaleAction(gym.make(w.env), -1, 1), enable_evaluation=False, **sizes)
    state = module.State(w.seed)
    for frames in range(1, w.budget):
        state.step()
        clock(frames)


def rejax(w: Workload, clock: Clock, device: str) -> None:
    """Rollouts in gymnax's env and their updates, compiled together, four cycles to a call."""
    import jax
    from rejax import PPO

    sizes = {"num_envs": w.envs, "num_steps": w.cycle // w.envs, "num_minibatches": w.cycle // w.batch}
    networks = {"activation": "tanh", "hidden_layer_sizes": [w.hidden] * 2}
    agent = PPO.create(env=w.env, num_epochs=w.passes, learning_rate=LR, agent_kwargs=networks, **sizes)
    run = jax.jit(lambda state: jax.lax.fori_loop(0, 4, lambda _, s: agent.train_iteration(s), state))
    state = run(agent.init_state(jax.random.PRNGKey(w.seed)))  # The second call may compile again.
    for frames in range(8 * w.cycle, w.budget, 4 * w.cycle):
        state = jax.block_until_ready(run(state))
        clock(frames)


RUNNERS: dict[str, Callable[[Workload, Clock, str], None]] = {
    "sb3": functools.partial(baselines, library="stable_baselines3"),
    "sbx": functools.partial(baselines, library="sbx"),
    "rltools": rltools,
    "rejax": rejax,
    "torchrl": functools.partial(torchrl, compile=False),
    "torchrl-compiled": functools.partial(torchrl, compile=True),
    "eager": functools.partial(ours, compile=False),
    "compiled": functools.partial(ours, compile=True),
}
#: Run only when asked for: our other checkout, and ours with other settings or an empty hook.
FURTHER: dict[str, Callable[[Workload, Clock, str], None]] = {
    f"{mode}-{variant}": functools.partial(RUNNERS[mode], **options)
    for mode in ("eager", "compiled")
    for variant, options in {
        "other": {},
        "16-cycles": {"cycles": 16},
        "bf16": {"precision": "bf16-mixed"},
        "batch-hook": {"hook": "on_train_batch_end"},
        "step-hook": {"hook": "on_before_optimizer_step"},
        "loss-hook": {"hook": "on_before_backward"},
    }.items()
}
#: The peers that need a venv of their own.
APART = ("sbx", "rltools", "rejax")


def can_run(runner: str, w: Workload) -> bool:
    """Whether the workload is meant for this runner."""
    if runner.startswith(("eager", "compiled")):
        return True
    return runner in w.peers if w.peers else runner not in ("rltools", "rejax")
