"""The workloads from TorchRL's collector, buffer and losses.

Compiled, the policy and the whole update go through `torch.compile`, and on a GPU through
`CudaGraphModule` too, as in TorchRL's own examples. Those never collect frame by frame, so where a
workload does, TorchRL may collect 50 frames and then make 50 updates.
"""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import (
    AddStateIndependentNormalScale,
    CudaGraphModule,
    NormalParamExtractor,
    TensorDictModule as Module,
    TensorDictSequential as Sequential,
)
from torch import nn
from torchrl import modules, objectives
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import DoubleToFloat, GymEnv, SerialEnv, TransformedEnv
from workloads import EPSILON, LEARNING_STARTS, LR, Workload

OBSERVATION = ["observation"]


def ppo(mlp: Any, spec: Any) -> tuple[Any, Any]:
    if spec.dtype.is_floating_point:
        size, keys, distribution = spec.shape[-1], ["loc", "scale"], modules.IndependentNormal
        network = nn.Sequential(mlp(size), AddStateIndependentNormalScale(size).to(spec.device))
    else:
        network, keys, distribution = mlp(spec.n), ["logits"], torch.distributions.Categorical
    actor = modules.ProbabilisticActor(
        Module(network, OBSERVATION, keys), keys, distribution_class=distribution, return_log_prob=True
    )
    options = {"normalize_advantage": True, "entropy_coeff": 0, "critic_coeff": 0.5, "loss_critic_type": "l2"}
    return actor, objectives.ClipPPOLoss(actor, modules.ValueOperator(mlp(1), OBSERVATION), **options)


def dqn(mlp: Any, spec: Any) -> tuple[Any, Any]:
    actor = modules.QValueActor(mlp(spec.n), in_keys=OBSERVATION, spec=spec)
    exploring = Sequential(actor, modules.EGreedyModule(spec, EPSILON, EPSILON, device=spec.device))
    return exploring, objectives.DQNLoss(actor, loss_function="smooth_l1", action_space=spec)


def sac(mlp: Any, spec: Any) -> tuple[Any, Any]:
    keys, bounds = ["loc", "scale"], {"low": spec.low, "high": spec.high}
    network = Module(nn.Sequential(mlp(2 * spec.shape[-1]), NormalParamExtractor()), OBSERVATION, keys)
    actor = modules.ProbabilisticActor(
        network, keys, spec=spec, distribution_class=modules.TanhNormal, distribution_kwargs=bounds
    )
    critic = modules.ValueOperator(mlp(1, spec.shape[-1]), [*OBSERVATION, "action"])
    return actor, objectives.SACLoss(actor, critic, loss_function="l2")


def td3(mlp: Any, spec: Any) -> tuple[Any, Any]:
    network = Module(mlp(spec.shape[-1]), OBSERVATION, ["action"])
    actor = Sequential(network, modules.TanhModule(["action"], spec=spec))
    critic = modules.ValueOperator(mlp(1, spec.shape[-1]), [*OBSERVATION, "action"])
    noise = modules.AdditiveGaussianModule(spec, 1.0, 1.0, std=0.1, device=spec.device)
    return Sequential(actor, noise), objectives.TD3Loss(actor, critic, action_spec=spec, loss_function="l2")


def updaters(w: Workload, loss: Any, on_gpu: bool) -> list[Callable[[TensorDict], Any]]:
    """The functions that make one update each, in turn."""
    clip = {"PPO": 0.5, "DQN": 10.0}.get(w.agent)
    target = None if w.agent == "PPO" else objectives.SoftUpdate(loss, tau=0.005)

    def objective_step(parameters: list[Any]) -> Callable[[Any], None]:
        optimizer = torch.optim.Adam(parameters, LR, fused=True, capturable=on_gpu)

        def step(value: Any) -> None:
            value.backward()
            if clip:
                nn.utils.clip_grad_norm_(parameters, clip)
            optimizer.step()
            optimizer.zero_grad()

        return step

    if w.agent == "TD3":
        critic_step = objective_step(list(loss.qvalue_network_params.values(True, True)))
        actor_step = objective_step(list(loss.actor_network_params.values(True, True)))

        def critic(batch: TensorDict) -> None:
            critic_step(loss.value_loss(batch)[0])

        def both(batch: TensorDict) -> None:
            critic(batch)
            actor_step(loss.actor_loss(batch)[0])
            target.step()

        return [critic, both]
    step = objective_step([parameter for parameter in loss.parameters() if parameter.requires_grad])

    def update(batch: TensorDict) -> None:
        step(sum(value for name, value in loss(batch).items() if name.startswith("loss")))
        if w.agent == "SAC":  # DQN's rare copy of its network is left out, in TorchRL's favour.
            target.step()

    return [update]


def train(w: Workload, clock: Callable[[int], None], device: str, compile: bool) -> None:
    def make_env() -> Any:
        return GymEnv(w.env, categorical_action_encoding=True)

    def mlp(outputs: int, extra_inputs: int = 0) -> nn.Module:
        activation = nn.Tanh if w.agent == "PPO" else nn.ReLU
        sizes = {"in_features": inputs + extra_inputs, "out_features": outputs, "num_cells": [w.hidden] * 2}
        return modules.MLP(**sizes, activation_class=activation, device=device)

    torch.manual_seed(w.seed)
    env = SerialEnv(w.envs, make_env) if w.envs > 1 else make_env()
    if env.observation_spec["observation"].dtype == torch.float64:
        env = TransformedEnv(env, DoubleToFloat())
    env.set_seed(w.seed)
    inputs = env.observation_spec["observation"].shape[-1]
    build = {"PPO": ppo, "DQN": dqn, "SAC": sac, "TD3": td3}[w.agent]
    policy, loss = build(mlp, env.action_spec_unbatched.to(device))
    estimator = {"value_type": objectives.ValueEstimators.GAE, "lmbda": 0.95} if w.agent == "PPO" else {}
    loss.make_value_estimator(gamma=0.99, **estimator)
    on_gpu, cycle = device == "cuda", max(w.cycle, 50)
    steps = updaters(w, loss, on_gpu)
    if compile:
        steps = [torch.compile(step) for step in steps]
        steps = [CudaGraphModule(step, in_keys=[], out_keys=[]) for step in steps] if on_gpu else steps
    collector = Collector(
        env,
        policy,
        frames_per_batch=cycle,
        total_frames=w.budget // cycle * cycle,
        init_random_frames=None if w.agent in ("PPO", "DQN") else LEARNING_STARTS,
        policy_device=device,
        compile_policy=compile,
        cudagraph_policy=compile and on_gpu,
    )
    replay = TensorDictReplayBuffer(storage=LazyTensorStorage(w.budget, device=device), batch_size=w.batch)
    for number, chunk in enumerate(collector, 1):
        if w.agent == "PPO":
            with torch.no_grad():
                rows = loss.value_estimator(chunk.to(device)).reshape(-1)
            batches = (b for _ in range(w.passes) for b in rows[torch.randperm(cycle)].split(w.batch))
        else:
            replay.extend(chunk.reshape(-1))
            batches = (replay.sample() for _ in range(w.updates * cycle // w.cycle))
        for index, batch in enumerate(batches):
            steps[index % len(steps)](batch)
        clock(number * cycle)
