import os
import pathlib
import sys

import numpy as np
import pytest
import torch
from gymnasium import spaces

from lightning_rl import DQN, PPO, SAC, RLError, RLModule
from lightning_rl.checkpoint import format, io
from lightning_rl.cli.main import main
from lightning_rl.trainer.adjustments import AtomicCheckpointIO
from tests import toys
from tests.helpers import REPLAY, SMALL, data_for, digest, fit, trainer


def saved(agent=None, env="CartPole-v1", path="a.ckpt", **options):
    agent = agent or DQN(**SMALL)
    fit(agent, env, 60, **REPLAY | options)[1].save_checkpoint(path)
    return agent


def edit(change):
    checkpoint = torch.load("a.ckpt", weights_only=True)
    change(checkpoint["lightning_rl"])
    torch.save(checkpoint, "a.ckpt")


def test_a_checkpoint_from_cuda_7_passes_every_door(monkeypatch, capsys):
    agent = saved(SAC(normalize_observations=True, **SMALL), "Pendulum-v1", test_episodes=1)
    checkpoint = torch.load("a.ckpt", weights_only=True)
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:7")
        torch.save(checkpoint, "far.ckpt")
    tags = set()
    torch.load("far.ckpt", lambda storage, tag: tags.add(tag) or storage, weights_only=True)
    assert tags == {"cuda:7"}
    loaded = SAC.load_from_checkpoint("far.ckpt")
    assert digest(loaded) == digest(agent)
    assert -2 <= loaded.act([1e6, -1e6, 1e6]) <= 2
    for method in ("validate", "test"):
        data, fresh = (data_for("Pendulum-v1", 60, val_episodes=1, test_episodes=1), SAC(**agent.arguments))
        getattr(trainer(), method)(fresh, data, ckpt_path="far.ckpt", verbose=False)
        assert digest(fresh) == digest(agent)
    resumed = [SAC(**agent.arguments), SAC(**agent.arguments)]
    for fresh, path in zip(resumed, ("a.ckpt", "far.ckpt"), strict=True):
        fit(fresh, "Pendulum-v1", 80, path, **REPLAY)
    assert digest(resumed[0]) == digest(resumed[1]) != digest(agent)
    main(["fit", "--ckpt_path=far.ckpt", "--data.total_frames=80", "--trainer.accelerator=cpu"])
    path = capsys.readouterr().out.split("Checkpoint: ")[1].strip()
    assert digest(SAC.load_from_checkpoint(path)) == digest(resumed[0])


def test_what_cannot_be_stored_is_asked_for_by_name():
    agent = DQN(lr=lambda frames: np.float64(1e-3), gamma=np.float64(0.9), activation=torch.nn.ELU)
    saved(agent, lambda: toys.Counter(), buffer_dir=pathlib.Path("replay"))
    assert torch.load("a.ckpt", weights_only=True)["hyper_parameters"]["gamma"] == 0.9
    with pytest.raises(RLError, match=r"lr was .*<lambda>, which a checkpoint cannot store"):
        DQN.load_from_checkpoint("a.ckpt")
    assert digest(DQN.load_from_checkpoint("a.ckpt", lr=1e-3)) == digest(agent)


def test_the_normaliser_reloads_and_stays_still():
    class Spread(toys.Counter):
        def observe(self):
            return np.array([90 + 20 * (self.t % 2)], np.float32)

    saved(DQN(normalize_observations=True, **SMALL), lambda: Spread(2))
    agent = DQN.load_from_checkpoint("a.ckpt")
    before = digest(agent)
    agent.act([500.0])
    trainer().test(agent, data_for(toys.Counter, 10), verbose=False)
    assert agent.policy.normalizer({"observation": torch.tensor([[110.0]])}).item() == pytest.approx(1)
    assert (digest(agent), agent.policy.normalizer.moments[0].count) == (before, 60)


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def truncate():
    path = pathlib.Path("a.ckpt")
    path.write_bytes(path.read_bytes()[:-999])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (truncate, "truncated"),
        (lambda: pathlib.Path("a.ckpt").write_bytes(b""), "truncated"),
        (lambda: pathlib.Path("a.ckpt").write_text("lr: 3"), "is not a checkpoint"),
        (lambda: torch.save({"weight": torch.ones(1)}, "a.ckpt"), "not written by lightning_rl"),
        (lambda: torch.save(Payload(), "a.ckpt"), "pickled objects"),
        (lambda: edit(lambda section: section.update(version=99)), "format 99.*Upgrade"),
        (lambda: os.remove("a.ckpt"), "Cannot read.*FileNotFound"),
    ],
)
def test_a_bad_file_names_its_fault(spoil, message):
    saved()
    spoil()
    with pytest.raises(RLError, match=message):
        DQN.load_from_checkpoint("a.ckpt")
    with pytest.raises(RLError, match=message):
        fit(DQN(**SMALL), "CartPole-v1", 200, "a.ckpt")
    assert not os.path.exists("ran")


def test_a_checkpoint_of_something_else():
    saved()
    with pytest.raises(RLError, match=r"env does not fit.*action is Discrete\(\d\) against Discrete"):
        observations = DQN.load_from_checkpoint("a.ckpt").spec.observation
        box = spaces.Box(*(bound.astype(np.float32) for bound in observations.bounds()))
        fit(DQN(**SMALL), lambda: toys.Any(box, spaces.Discrete(3)), 200, "a.ckpt")
    with pytest.raises(RLError, match="holds a DQN, not a PPO"):
        PPO.load_from_checkpoint("a.ckpt")
    with pytest.raises(RLError, match="weights are of other networks"):
        DQN.load_from_checkpoint("a.ckpt", hidden=[3])


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("agent", {"class_path": "trap.Trap"}),
        ("agent", {"class_path": "os.mkdir"}),
        ("agent", {"init_args": {"network": "trap.Trap"}}),
        ("agent", {"init_args": {"lr": {"class": "os.mkdir", "path": "ran"}}}),
        ("agent", {"init_args": {"gamma": {"class": "os.mkdir", "as": "instance", "path": "ran"}}}),
        ("agent", {"init_args": {"optimizer": {"class": "subprocess.Popen", "as": "factory"}}}),
        ("data", {"init_args": {"env": "trap:Trap-v0", "total_frames": 9}}),
        ("data", {"init_args": {"env": "os.mkdir", "env_kwargs": {"path": "ran"}, "total_frames": 9}}),
        ("data", {"init_args": {"env": "CartPole-v1", "postproc": ["trap.Trap"], "total_frames": 9}}),
    ],
)
def test_names_in_a_file_run_no_code(part, change, monkeypatch, tmp_path):
    (tmp_path / "trap.py").write_text("import os; os.mkdir('ran')")
    monkeypatch.syspath_prepend(tmp_path)
    saved()
    edit(lambda section: section[part].update(change))
    if part == "agent":
        with pytest.raises(RLError):
            RLModule.load_from_checkpoint("a.ckpt")
    with pytest.raises(SystemExit, match="2"):
        main(["test", "--ckpt_path", "a.ckpt"])
    assert not os.path.exists("ran")


def test_an_array_of_another_byte_order_keeps_its_values():
    assert format.unpack(format.pack(np.array([1.5, -2], ">f4"))).tolist() == [1.5, -2]


def test_a_folder_stays_one_when_a_url_names_it():
    saved(path="a.ckpt/checkpoint.pt")
    checkpoint = io.read("a.ckpt") | {"epoch": 77}
    io.write(checkpoint, pathlib.Path("a.ckpt").resolve().as_uri())
    assert (os.listdir("a.ckpt"), io.read("a.ckpt")["epoch"]) == (["checkpoint.pt"], 77)


def test_some_of_the_weights_load_into_an_agent_that_has_networks():
    agent, name = PPO(**SMALL), "critic.body.0.bias"
    with pytest.raises(RLError, match="no networks yet"):
        agent.load_state_dict({name: torch.ones(16)}, strict=False)
    agent.build_networks(data_for("CartPole-v1", 8))
    assert not agent.load_state_dict({name: torch.ones(16)}, strict=False).unexpected_keys
    assert torch.equal(agent.get_parameter(name), torch.ones(16))
    with pytest.raises(RLError, match="Missing key"):
        agent.load_state_dict({name: torch.ones(16)})


def test_the_error_of_a_layer_that_is_being_loaded_is_its_own():
    def refuse(*_):
        raise RuntimeError("Not this version.")

    agent = PPO(**SMALL).build_networks(data_for("CartPole-v1", 8))
    agent.critic.register_load_state_dict_pre_hook(refuse)
    with pytest.raises(RuntimeError, match="Not this version"):
        agent.load_state_dict(agent.state_dict())


def test_fsspec_urls():
    agent = saved(path="memory://runs/a.ckpt")
    assert digest(DQN.load_from_checkpoint("memory://runs/a.ckpt")) == digest(agent)
    assert len(fit(DQN(**SMALL), "CartPole-v1", 80, "memory://runs/a.ckpt", **REPLAY)[0].buffer) == 80


@pytest.mark.skipif(sys.platform != "linux", reason="uses /dev/full and user ids")
@pytest.mark.parametrize("fault", ["No space left", "Permission denied"])
def test_a_failed_write_is_an_error_and_leaves_the_old_file(fault, tmp_path):
    agent, user = saved(), os.geteuid()
    if fault == "No space left":
        os.symlink("/dev/full", "a.ckpt.partial")
    else:
        tmp_path.chmod(0o555)
        os.seteuid(user or 65534)
    try:
        with pytest.raises(RLError, match=fault):
            AtomicCheckpointIO().save_checkpoint({"large": torch.ones(100_000)}, "a.ckpt")
    finally:
        os.seteuid(user)
        tmp_path.chmod(0o755)
    assert digest(DQN.load_from_checkpoint("a.ckpt")) == digest(agent)
    assert os.listdir() == ["a.ckpt"]
