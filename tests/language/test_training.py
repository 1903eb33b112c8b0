"""Whole runs: learning, logs, checkpoints, exports and the command."""

import collections
import csv
import inspect
import json
import pathlib
import re
import shutil
import sys

import peft
import pytest
import torch
import transformers
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lightning_rl
from lightning_rl import BC, GRPO, ConfigError, RLModule, export, record
from lightning_rl.checkpoint import limits
from lightning_rl.cli.main import main
from lightning_rl.language.scoring import Scorer
from lightning_rl.trainer.samples import _cell
from tests.conftest import ROOT
from tests.helpers import assert_same, check_resume, fit, mostly_slow, python, weights
from tests.integration.distributed.test_ranks import finish, results, start
from tests.integration.test_docs import code_of
from tests.language.tiny import PROMPTS, Calculator, actor, grpo, letters, on_prompts, save_model

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOG = [
    {"prompt": "x", "reply": "yes"},
    {"messages": [{"role": r, "content": c} for r, c in zip(["user", "assistant"] * 2, "y1z2", strict=True)]},
]


def write_jsonl(name, rows):
    pathlib.Path(name).write_text("\n".join(map(json.dumps, rows)))
    return name


def clone(model, frames, rows=LOG, lora=None):
    agent = BC(actor=actor(model, lora=lora, temperature=5), lr=2e-2)
    return fit(agent, None, frames, dataset=write_jsonl("log.jsonl", rows), batch_size=8, test_episodes=0)[1]


def test_grpo_learns_a_reply_for_each_prompt(model):
    rows = [{"prompt": "x", "kind": "isdigit"}, {"prompt": "y", "kind": "isalpha"}]
    options = on_prompts(lambda reply, row: getattr(reply, row["kind"])(), rows, group_size=32)
    agent = GRPO(actor=actor(model, max_new_tokens=1), lr=1e-2)
    fit(agent, frames=64 * 30, **options)
    replies = agent(["x", "y"] * 100, deterministic=False)
    assert sum(map(str.isdigit, replies[::2])) > 85 and sum(map(str.isalpha, replies[1::2])) > 85


def test_bc_learns_logged_conversations_and_to_end_its_turn(model):
    agent, state = clone(model, 60).lightning_module, {}
    assert [agent.act("x"), agent.act("y", state=state), agent.act("z", state=state)] == ["yes", "1", "2"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "x", "reply": "toolong"}, "line 2: The reply 'toolong' has 8 tokens"),
        ({"prompt": "x", "answer": "y"}, "line 2 has no reply, only prompt, answer"),
        ({"messages": LOG[1]["messages"][:1]}, "line 2: There is no message of the assistant"),
        ({"messages": LOG[1]["messages"][1:]}, "line 2: Each message of the assistant must follow"),
    ],
)
def test_a_bad_conversation_is_named(model, row, message):
    with pytest.raises(ConfigError, match=message):
        clone(model, 1, [LOG[0], row])


def test_logs_have_each_reward_the_lengths_and_samples_of_held_out_prompts(model):
    asked, held_out = [], ["<b>|*v*", "v2", "v3"]

    def one(reply, row):
        asked.append(row["prompt"])
        return 1

    val = {"new": {"env_kwargs": {"prompts": held_out, "reward": [letters, one]}}}
    options = on_prompts([letters, one], val_envs=val, val_episodes=3)
    _, trainer = fit(
        grpo(model, kl_coef=0.1), frames=24, with_trainer={"logger": TensorBoardLogger(".")}, **options
    )
    assert sorted(asked) == sorted([row["prompt"] for row in PROMPTS] * 4 + held_out)
    logged = {name: value.item() for name, value in trainer.callback_metrics.items()}
    for stage in ("train", "val", "val/new"):
        assert logged[f"{stage}/return"] == pytest.approx(logged[f"{stage}/reward/letters"] + 1)
        assert 1 <= logged[f"{stage}/reply_tokens"] <= 4 and logged[f"{stage}/reward_failures"] == 0
    assert logged["train/cut_off"] > 0 and logged["grpo/entropy"] > 0 and logged["grpo/reference_kl"] > 0
    folder = pathlib.Path(trainer.log_dir)
    assert "train/reward/one" in next(csv.reader((folder / "metrics.csv").open()))
    samples = list(map(json.loads, (folder / "samples.jsonl").read_text().splitlines()))
    assert sorted(sample["messages"][0]["content"] for sample in samples) == sorted(held_out)
    for sample in samples:
        prompt, reply = (message["content"] for message in sample["messages"])
        assert (sample["frames"], reply) == (24, trainer.lightning_module.act(prompt))
        assert sample["return"] == pytest.approx(letters(reply, None) + 1)
    (event,) = EventAccumulator(str(folder)).Reload().Tensors("val/samples/text_summary")
    assert _cell("<b>|*v*") == "&#60;b&#62;&#124;&#42;v&#42;"
    assert _cell("<b>|*v*") in event.tensor_proto.string_val[0].decode()


@pytest.mark.parametrize(("lora", "turns"), mostly_slow([(2, 1), (None, 3), (2, 3)], [(2, 1), (None, 3)]))
def test_a_resume_is_exact(model, lora, turns):
    options = on_prompts() if turns == 1 else {"env": Calculator, "group_size": 4}
    check_resume(lambda: grpo(model, lora, kl_coef=0.1), frames=40, stop=2, **options)


def test_after_a_resume_the_prompts_go_on_in_order(model):
    asked = []
    options = on_prompts(lambda reply, row: asked.append(row["prompt"]) or len(reply))
    fit(grpo(model), frames=24, with_trainer={"max_steps": 1}, **options)[1].save_checkpoint("a.ckpt")
    fit(grpo(model), frames=24, ckpt_path="a.ckpt", **options)
    assert sorted(asked[::4]) == sorted(row["prompt"] for row in PROMPTS)


@pytest.mark.parametrize(
    "change", mostly_slow([{"microbatch_size": 3}, {"workers": 2}], [{"microbatch_size": 3}]), ids=str
)
def test_microbatches_and_workers_give_the_same_update(model, change):
    agents = [grpo(model, None, optimizer="SGD", lr=lr) for lr in (0, 0.1, 0.1)]
    for agent, options in zip(agents, ({}, {}, change), strict=True):
        fit(agent, Calculator, 8, group_size=4, **options)
    before, whole, other = map(weights, agents)
    assert (whole - other).abs().max() < 1e-3 * (whole - before).abs().max()


def test_a_mean_over_tokens_costs_no_pass_to_count_them(model, monkeypatch):
    passes, score = collections.Counter(), Scorer.__call__
    monkeypatch.setattr(Scorer, "__call__", lambda *given: passes.update([average]) or score(*given))
    for average in ("tokens", "episodes"):
        fit(grpo(model, average=average), frames=8, **on_prompts(num_envs=8, microbatch_size=4))
    assert passes["tokens"] == passes["episodes"] > 0


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs gloo")
@pytest.mark.parametrize("lora", [2, 0])
def test_two_ranks_agree_and_resume_exactly_whole_and_sharded(lora):
    finish(start("-m", "tests.language.job", save_model("model", intermediate_size=5000), str(lora)))
    first, second = results("job")
    assert first == second == ["ddp", "sharded", "recomputed"]


DEADLY = """
import itertools, os, signal
from tests.language.tiny import letters
calls = itertools.count()

def reward(reply, row):
    if os.environ.get("DIES") == os.environ.get("LOCAL_RANK", "0") and next(calls) == 44:
        os.kill(os.getpid(), signal.SIGKILL)
    return letters(reply, row)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs gloo and POSIX signals")
@pytest.mark.parametrize(("ranks", "strategy"), [(1, "auto"), (2, "fsdp2")])
def test_a_killed_run_ends_with_the_weights_of_an_unbroken_one(model, ranks, strategy):
    pathlib.Path("deadly.py").write_text(DEADLY)
    kwargs = {"prompts": write_jsonl("p.jsonl", PROMPTS), "reward": "deadly.reward"}
    own = {"class": "LanguageModel", "name": model, "lora": 2, "max_new_tokens": 3}
    command = ["-m", "lightning_rl", "fit", "--trainer.accelerator=cpu"]
    command += [f"--trainer.devices={ranks}", f"--trainer.strategy={strategy}"]
    words = ["--model=GRPO", f"--model.actor={json.dumps(own)}", "--model.kl_coef=0.1", "--data.seed=0"]
    words += ["--data.env=lightning_rl.PromptEnv", f"--data.env_kwargs={json.dumps(kwargs)}"]
    words += [f"--data.total_frames={80 * ranks}", "--data.val_episodes=0", "--data.test_episodes=0"]
    finish(start(*command, *words, "--trainer.default_root_dir=whole"))
    finish(start(*command, *words, DIES=str(ranks - 1)), code=None)
    last = "lightning_logs/version_0/checkpoints/last.ckpt"
    killed, whole = (RLModule.load_from_checkpoint(path) for path in (last, f"whole/{last}"))
    assert killed.frames == 32 * ranks and not torch.equal(weights(killed), weights(whole))
    finish(start(*command, "--ckpt_path", last, "--import", "deadly"))
    assert_same(RLModule.load_from_checkpoint(last), whole)


@pytest.mark.parametrize("lora", [2, None])
def test_a_checkpoint_and_an_export_reply_as_the_agent_does(model, lora):
    fit(agent := grpo(model, lora, lr=0.1), Calculator, 16)[1].save_checkpoint("a.ckpt")
    keys = [key for key in torch.load("a.ckpt")["state_dict"] if "actor.model" in key]
    assert {".lora_" in key for key in keys} == {bool(lora)}
    assert_same(RLModule.load_from_checkpoint("a.ckpt"), agent)
    export("a.ckpt", "out")
    library = peft.AutoPeftModelForCausalLM if lora else transformers.AutoModelForCausalLM
    loaded, tokenizer = library.from_pretrained("out"), transformers.AutoTokenizer.from_pretrained("out")
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": "x0"}], add_generation_prompt=True, return_tensors="pt"
    )
    torch.testing.assert_close(loaded(**inputs).logits, agent.actor.model(**inputs).logits)
    for call, message in [
        (lambda: export("a.ckpt", "out"), "exists and is not empty"),
        (lambda: export("a.ckpt", "a.onnx"), "exported as a folder"),
        (lambda: record("a.ckpt", "a.gif"), "cannot be filmed or collected"),
    ]:
        with pytest.raises(ConfigError, match=message):
            call()


def test_an_adapter_loads_onto_a_larger_base_than_its_file_but_not_onto_another(monkeypatch):
    folder = save_model("model", intermediate_size=20_000)
    agent = GRPO(actor=actor(folder, lora=1, lora_modules=["q_proj"]))
    fit(agent, frames=8, **on_prompts())[1].save_checkpoint("a.ckpt")
    monkeypatch.setattr(limits, "size_limit", lambda path: 1 << 20)  # The base has 7 MB.
    assert_same(RLModule.load_from_checkpoint("a.ckpt"), agent)
    saved = torch.load("a.ckpt")
    saved["lightning_rl"]["agent"]["init_args"]["actor"]["lora"] = 10**6
    torch.save(saved, "huge.ckpt")
    with pytest.raises(ConfigError, match="far more than the checkpoint holds"):
        RLModule.load_from_checkpoint("huge.ckpt")
    save_model("model", intermediate_size=20_000, seed=1)
    with pytest.raises(ConfigError, match=r"the saved adapter is for .*model as it was then"):
        RLModule.load_from_checkpoint("a.ckpt")


def test_grpo_starts_from_a_clone(model):
    (trainer := clone(model, 5, lora=2)).save_checkpoint("clone.ckpt")
    agent = GRPO(init_from="clone.ckpt", lr=0, kl_coef=0.1)
    fit(agent, frames=8, **on_prompts())[1].save_checkpoint("a.ckpt")
    fit(RLModule.load_from_checkpoint("a.ckpt"), frames=16, ckpt_path="a.ckpt", **on_prompts())
    assert_same(agent.actor, trainer.lightning_module.actor)
    wider = actor(model, lora=2, max_new_tokens=6, max_prompt_tokens=60)
    fit(GRPO(init_from="clone.ckpt", actor=wider, lr=0), frames=8, **on_prompts())
    assert_same(wider, trainer.lightning_module.actor)


@pytest.mark.parametrize("precision", mostly_slow(["bf16-mixed", "bf16-true", "64-true"], []))
def test_other_precisions(model, precision):
    fit(agent := grpo(model), frames=16, with_trainer={"precision": precision}, **on_prompts())
    assert isinstance(agent.act("x"), str)


@pytest.mark.parametrize("workers", mostly_slow([0, 1], [0]))
def test_the_command_fits_resumes_and_exports(model, workers, capsys):
    kwargs = {"prompts": write_jsonl("p.jsonl", PROMPTS), "reward": "tests.language.tiny.letters"}
    own = {"class": "LanguageModel", "name": model, "lora": 2, "max_new_tokens": 3}
    words = ["--model=GRPO", f"--model.actor={json.dumps(own)}", f"--data.env_kwargs={json.dumps(kwargs)}"]
    words += ["--data.env=lightning_rl.PromptEnv", "--data.total_frames=32", "--data.test_episodes=6"]
    words += [f"--data.workers={workers}"]
    main(["fit", *words])
    last = "lightning_logs/version_0/checkpoints/last.ckpt"
    main(["fit", "--ckpt_path", last, "--data.total_frames=48", "--import", "tests.language.tiny"])
    main(["export", "--ckpt_path", last.replace("last", "best"), "--output", "out"])
    assert (
        capsys.readouterr().out.count("Test return") == 2
        and torch.load(last)["state_dict"]["_extra_state"]["frames"] == 48
    )
    assert pathlib.Path("out/adapter_model.safetensors").exists()


def test_the_guide_runs(model):
    code = code_of(ROOT / "docs/language-models.md").replace(REAL, pathlib.Path(model).as_posix())
    code = re.sub(r"total_frames=[\d_]+", "total_frames=16", code).replace("num_envs=32", "num_envs=8")
    code = code.replace("_episodes=50", "_episodes=2")
    exec(code, {"__name__": "page"})
    assert pathlib.Path("adder/adapter_config.json").exists()


@pytest.mark.slow
def test_the_preset_trains_the_real_model_and_names_its_revision():
    sizes = "--data.total_frames 8 --data.num_envs 8 --data.test_episodes 2 --data.val_episodes 1"
    python("-m", "lightning_rl", "fit", "--preset", "grpo-arithmetic", *sizes.split(), timeout=1500)
    path = pathlib.Path("lightning_logs/version_0/checkpoints/best.ckpt")
    saved = torch.load(path)["lightning_rl"]["agent"]["init_args"]["actor"]
    assert saved["name"] == REAL and re.fullmatch("[0-9a-f]{40}", saved["revision"])
    assert path.stat().st_size < 30e6
    agent, state = RLModule.load_from_checkpoint(path), {}
    messages = [{"role": "user", "content": "Say hello."}]
    messages += [{"role": "assistant", "content": agent.act(messages, state=state)}, messages[0]]
    agent.actor.codec.encode("Say hello.", state)
    wanted = agent.actor.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert agent.actor.tokenizer.decode(state["tokens"]) == wanted


def test_a_folder_is_found_from_elsewhere_and_can_be_given_again(monkeypatch):
    fit(agent := grpo(save_model("model")), frames=8, **on_prompts())[1].save_checkpoint("a.ckpt")
    pathlib.Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert_same(RLModule.load_from_checkpoint("../a.ckpt"), agent)
    shutil.move("../model", "moved")
    with pytest.raises(ConfigError, match="If it has moved, give actor again"):
        RLModule.load_from_checkpoint("../a.ckpt")
    loaded = RLModule.load_from_checkpoint("../a.ckpt", actor=actor("moved", lora=2))
    assert torch.equal(weights(loaded), weights(agent))
    loaded.actor.export("out")
    words = ["--ckpt_path=../a.ckpt", "--model.actor.name=moved", "--data.total_frames=16"]
    main(["fit", *words, "--import=tests.language.tiny", "--data.test_episodes=0"])


def hangs_once(reply, row):
    if not pathlib.Path("hung").exists():
        pathlib.Path("hung").touch()
        sum(range(10**15))  # It heeds no signal.
    return len(reply)


@pytest.mark.slow
def test_a_worker_is_replaced_if_its_reward_function_cannot_be_interrupted(model):
    pathlib.Path("hanging.py").write_text(f"import pathlib\n{inspect.getsource(hangs_once)}")
    code = f"""
import hanging
from tests.helpers import fit
from tests.language.tiny import grpo, on_prompts
options = on_prompts(hanging.hangs_once, workers=1, worker_timeout=5, worker_restarts=1, test_episodes=0)
fit(agent := grpo({model!r}), frames=16, **options)
print(agent.frames)
"""
    done = python("-c", code)
    assert "It is replaced" in done.stderr and done.stdout.split() == ["16"]


@pytest.mark.slow
def test_other_agents_train_and_load_without_this_folder():
    shutil.copytree(lightning_rl.__path__[0], "lightning_rl", ignore=shutil.ignore_patterns("language"))
    code = """
import os, lightning_rl
from tests.helpers import ROLLOUT, fit
assert lightning_rl.__path__ == [os.path.abspath("lightning_rl")]
for agent, sizes in ((lightning_rl.PPO(), ROLLOUT), (lightning_rl.GRPO(), {})):
    fit(agent, "CartPole-v1", 64, **sizes)[1].save_checkpoint("a.ckpt")
    print(lightning_rl.RLModule.load_from_checkpoint("a.ckpt").frames >= 64)
"""
    assert python("-c", code).stdout.split() == ["True", "True"]
