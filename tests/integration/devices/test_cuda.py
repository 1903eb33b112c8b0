import gc
import os

import pytest
import torch

from examples import tensor_env
from lightning_rl import PPO, SAC, RLModule
from lightning_rl.compiler.graph import CudaGraph, Graph
from tests.helpers import AGENTS, ROLLOUT, SMALL, assert_same, check_resume, fit, python, tiny, weights
from tests.integration.devices import job

pytestmark = pytest.mark.cuda
short_evaluations = pytest.mark.filterwarnings("ignore:An evaluation episode was cut off")
every_agent = pytest.mark.parametrize("name", AGENTS)
GPU = {"accelerator": "cuda", "devices": 1}


@every_agent
@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
@pytest.mark.parametrize("place", ["cpu", "learner"])
def test_trains(name, precision, place):
    agent, env, sizes = tiny(name, normalize_observations=True)
    options = sizes | {"buffer_device": place, "acting_device": place}
    _, trainer = fit(agent, env, 160, None, GPU | {"precision": precision}, **options)
    assert next(iter(trainer.optimizers[0].state.values()))["step"] > 0
    assert all(parameter.isfinite().all() for parameter in agent.parameters())


@every_agent
@short_evaluations
def test_validates_resumes_tests_and_predicts(name):
    job.one_agent(name, lambda: GPU)


@short_evaluations
def test_discrete_observations_priorities_and_hooks():
    job.extras(lambda: GPU)


@pytest.mark.parametrize("case", ["mappo", "qmix", "self-play", "unlike-players", "compiled"])
def test_several_agents(case):
    pytest.importorskip("pettingzoo")
    job.one_team(case, lambda ranks: GPU)


@every_agent
def test_cuda_to_cpu_and_back(name):
    path = None
    for frames, options in ((64, GPU), (128, {}), (192, GPU)):
        agent, env, sizes = tiny(name)
        data, trainer = fit(agent, env, frames, path, options, **sizes)
        trainer.save_checkpoint(path := f"{frames}.ckpt")
        assert_same(type(agent).load_from_checkpoint(path), agent)
        assert len(data.buffer) == (32 if agent.on_policy else frames)


@every_agent
@pytest.mark.parametrize("place", ["cpu", "learner"])
def test_graph_replay_equals_eager(name, place):
    def run(compile):
        agent, env, sizes = tiny(name, compile=compile, lr={"start": 1e-3})
        fit(agent, env, 128, None, GPU, acting_device=place, **sizes)
        return weights(agent)

    assert torch.allclose(run(True), run(False), atol=1e-3)


def test_a_graph_follows_a_tensor_on_the_cpu():
    factor, inputs = torch.tensor(2.0), {("x",): torch.ones(3, device="cuda")}
    graph = Graph(lambda given: {("y",): given["x",] * factor.add_(1)})
    with pytest.warns(UserWarning, match="without a CUDA graph"):
        assert [graph(inputs)["y",].sum().item() for _ in range(2)] == [9, 12]


def test_no_garbage_is_collected_during_a_capture():
    collecting = []

    def double(x):
        collecting.append(gc.isenabled())
        return [2 * x]

    CudaGraph(double, [torch.ones(3, device="cuda")], 0)
    assert (collecting[-1], gc.isenabled()) == (False, True)


def test_a_graph_follows_a_tensor_to_new_memory():
    factor, inputs = torch.tensor(2.0, device="cuda"), {("x",): torch.ones(3, device="cuda")}
    graph = Graph(lambda given: {("y",): given["x",] * factor})
    first = graph(inputs)["y",]
    factor.data = factor + 1
    Graph.recheck()
    assert (graph(inputs)["y",].sum().item(), first.sum().item()) == (9, 6)


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("name", ["PPO", "SAC", "TD3", "DQN"])
def test_resumes_exactly(name, compile):
    def make():
        return tiny(name, compile=compile, normalize_observations=True)[0]

    _, env, sizes = tiny(name)
    check_resume(make, env, 192, 3 if name == "PPO" else 24, lambda: GPU, acting_device="learner", **sizes)


def command(folder, *options, **variables):
    """The agent after a short run in a process of its own."""
    sizes = ["--data.total_frames=300", "--data.learning_starts=100", "--data.test_episodes=0"]
    sizes += ["--data.val_episodes=0", "--trainer.accelerator=cuda", "--trainer.devices=1"]
    words = ["fit", "--preset=sac-pendulum", *sizes, f"--trainer.default_root_dir={folder}", *options]
    python("-m", "lightning_rl", *words, env=os.environ | variables)
    return RLModule.load_from_checkpoint(f"{folder}/lightning_logs/version_0/checkpoints/last.ckpt")


def test_compiling_anew_gives_the_same_bits():
    first, second = (
        command(folder, "--model.compile=true", TORCHINDUCTOR_CACHE_DIR=os.path.abspath(f"{folder}-cache"))
        for folder in "ab"
    )
    assert_same(first, second)


def test_one_rank_under_nccl_equals_a_plain_run():
    loopback = {"MASTER_ADDR": "127.0.0.1", "NCCL_SOCKET_IFNAME": "lo"}
    assert_same(command("a", "--trainer.strategy=ddp", **loopback), command("b"))


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("cls", [PPO, SAC])
def test_learns_an_env_that_lives_on_the_gpu(cls, compile, precision):
    agent = cls(lr=3e-3, gamma=0.9, hidden=[64, 64], compile=compile)
    sizes = {"frames_per_cycle": 4096 * 4, "batch_size": 2048}
    sizes |= {"passes": 1} if cls.on_policy else {"updates_per_frame": 1 / 512}
    trainer = GPU | {"precision": precision}
    data, trainer = fit(
        agent, tensor_env.Homing, 400_000, None, trainer, env_kwargs={"device": "cuda"}, **sizes
    )
    assert data.buffer.sample(1)["observation"].is_cuda
    assert trainer.test(agent, data, verbose=False)[0]["test/return"] > -4


@pytest.mark.parametrize("lora", [2, None])
def test_a_language_model_resumes_exactly(lora, request):
    pytest.importorskip("transformers")
    pytest.importorskip("peft")
    from tests.language.tiny import grpo, on_prompts, save_model

    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    folder, options = save_model("model"), GPU | {"deterministic": True}
    sizes = on_prompts(acting_device="learner")
    check_resume(
        lambda: grpo(folder, lora, kl_coef=0.1), frames=40, stop=2, trainer_options=options.copy, **sizes
    )


@pytest.mark.parametrize("frozen", [True, False])
def test_a_pretrained_encoder(frozen):
    from tests.networks.test_pretrained import PICTURE, pretrained, saved_model  # Skips without transformers.

    saved_model()
    agent = PPO(**pretrained(frozen=frozen), **SMALL)
    fit(agent, PICTURE, 64, None, GPU, **ROLLOUT)[1].save_checkpoint("a.ckpt")
    assert_same(RLModule.load_from_checkpoint("a.ckpt"), agent)
