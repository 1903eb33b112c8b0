"""XQC, TD-MPC2 and DreamerV3, which the feature matrix leaves out, with the other features."""

import pytest
import torch

from lightning_rl import (
    DreamerV3,
    RLError,
    collect_dataset,
    export,
)
from tests.helpers import (
    AGENTS,
    MODEL_BASED,
    REPLAY,
    assert_same,
    check_resume,
    data_for,
    fit,
    tiny,
    weights,
)

FAST = {"lr": {"start": 1e-2, "end": 1e-3}}


@pytest.mark.parametrize("name", MODEL_BASED)
def test_lr_by_part_finds_the_parts_of_a_model(name):
    def run(**options):
        agent, env, sizes = tiny(name, **options)
        fit(agent, env, 56, **sizes)
        model = agent.actor
        return [
            weights(part)
            for part in (model.encoder, model.actor, getattr(model, "critic", None) or agent.critic)
        ]

    first = run(lr=0)
    for number, part in enumerate(("encoder", "actor", "critic")):
        same = [torch.equal(*pair) for pair in zip(first, run(lr_by_part={part: 0}), strict=True)]
        assert same[number]
        assert not all(same)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["XQC", *MODEL_BASED])
def test_export(name):
    agent, env, sizes = tiny(name, **FAST)
    fit(agent, env, 64, **sizes)[1].save_checkpoint("a.ckpt")
    for path in ("a.pt2", "a.onnx"):
        if name == "TDMPC2":
            with pytest.raises(RLError, match=r"TDMPC2 only with planner=None.*--simplify"):
                export("a.ckpt", path)
        export("a.ckpt", path, simplify=name == "TDMPC2")  # It compares the file with `act`.
    if name == "TDMPC2":
        seen = torch.randn(4, 3)
        (action,) = torch.export.load("a.pt2").module()(seen)
        assert torch.allclose(action, agent.actor({"observation": seen}).mode(), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODEL_BASED)
def test_workers_datasets_and_warm_starts(name, monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def run(frames=64, agent_options=(), **options):
        agent, env, sizes = tiny(name, **dict(agent_options))
        fit(agent, env, frames, **sizes | options)[1].save_checkpoint("a.ckpt")
        return agent

    assert_same(run(num_envs=2, workers=1), source := run(num_envs=2))
    collect_dataset("a.ckpt", "played-v0", episodes=2)
    warm = run(agent_options={"init_from": "a.ckpt", "lr": 0})
    assert torch.equal(weights(warm.actor), weights(source.actor))
    first = weights(run(agent_options={"lr": 0}))
    with_dataset = weights(run(dataset="played-v0"))
    assert not torch.equal(with_dataset, first)
    assert not torch.equal(with_dataset, weights(run()))
    asynchronous = run(200, asynchronous=True, workers=1)
    assert asynchronous.frames == 200
    assert not torch.allclose(weights(asynchronous), first, atol=1e-5)


@pytest.mark.parametrize("name", ["XQC", *MODEL_BASED])
def test_with_the_users_optimizer_and_with_priorities(name):
    cls, _, options = AGENTS[name]

    class Mine(cls):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    _, env, sizes = tiny(name)
    agent = Mine(**options)
    first = weights(agent.build_networks(data_for(env, 1, **sizes)).actor)
    fit(agent, env, 56, **sizes | ({} if cls is DreamerV3 else {"priority_alpha": 0.5}))
    assert not torch.equal(weights(agent.actor), first)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["XQC", *MODEL_BASED])
def test_several_agents_resume_exactly(name):
    pytest.importorskip("mpe2")
    sizes = REPLAY | {"env_kwargs": {"continuous_actions": AGENTS[name][1]}}
    check_resume(lambda: tiny(name)[0], "mpe/simple_speaker_listener-v4", 80, stop=14, **sizes)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*DISPLAY")
def test_a_control_suite_task_by_name_resumes_exactly():
    pytest.importorskip("dm_control")
    sizes = REPLAY | {"action_repeat": 50, "num_envs": 2}  # Episodes of 20 frames.
    check_resume(lambda: tiny("XQC")[0], "dm_control/walker-walk-v0", 72, stop=13, **sizes)
