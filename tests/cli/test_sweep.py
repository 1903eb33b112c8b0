"""Sweeps within one process: their options, searches and populations."""

import json
import pathlib
import random
import shutil
import sys

import optuna
import pytest
import yaml
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from lightning_rl import RLError, sweep
from lightning_rl.checkpoint import io
from lightning_rl.cli.main import main
from lightning_rl.cli.sweep.base import Base
from lightning_rl.cli.sweep.population import draw, perturb
from lightning_rl.cli.sweep.tasks import Shared
from lightning_rl.cli.sweep.trial import Trial
from tests.cli.sweeps import Pole, agent_in, write_config
from tests.helpers import assert_same, first_difference

pytestmark = pytest.mark.filterwarnings("ignore:An evaluation episode was cut off")
SPACE = {"model.lr": {"low": 1e-4, "high": 3e-2, "log": True}, "model.gamma": {"low": 0.5, "high": 1}}
POPULATION = {"space": SPACE, "population": 4, "rounds": 3}


@pytest.fixture(autouse=True)
def config(scratch_folder):
    write_config()
    pathlib.Path("space.yaml").write_text(yaml.safe_dump(SPACE))


def test_it_takes_the_flags_of_fit_and_ends_with_the_table(capsys):
    words = "sweep --preset ppo-cartpole --seeds 3 --model.hidden [5] --data.total_frames 256 --data.passes=1"
    main([*words.split(), "--data.test_episodes=1", "--data.val_episodes=1", "--trainer.accelerator=cpu"])
    agent = agent_in("sweep/seed_3")
    assert (agent.gamma, agent.frames, agent.hparams["hidden"]) == (0.98, 256, [5])
    assert capsys.readouterr().out.endswith(pathlib.Path("sweep/report/table.md").read_text())
    with pytest.raises(SystemExit):
        main(words.split())
    assert "holds a sweep of another config" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--seed 1", "Did you mean --seeds?"),
        ("other.yaml", "Write --config other.yaml."),
        ("--output s3://bucket/sweep", "output must be a local path"),
        ("--data.seed 1", "Give --seeds"),
        ("--trainer.default_root_dir here", "Give --output"),
        ("--ckpt_path a.ckpt", "init_from"),
        ("--trainer.devices 2", "one device"),
        ("--space space.yaml --trainer.precison 16", "Did you mean precision?"),
        ("--jobs 0", "jobs must be a whole number"),
        ("--seeds one", "seeds must be a whole number"),
        ("--population 4", "Give a space too"),
        ("--space space.yaml --rounds 4", "Give a population too"),
        ("--space space.yaml --population 4 --trials 3", "trials applies to a search"),
        ("--space space.yaml --population 4 --seeds 0 1", "a population has one seed"),
        ("--space space.yaml --schedule {9:{}}", "schedule would override"),
    ],
)
def test_a_mistake_is_named_before_anything_trains(words, message, capsys):
    with pytest.raises(SystemExit):
        main(["sweep", "--config", "c.yaml", *words.split()])
    assert message in capsys.readouterr().err
    assert not list(pathlib.Path().rglob("metrics.csv"))


def rows_of(folder):
    lines = pathlib.Path(folder, "report/table.md").read_text().splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in (lines[0], *lines[2:])]


def test_seeds_without_an_env_are_scored_by_their_tests():
    rows = "".join(f"{row % 7},{row % 7 / 10},{row // 5}\n" for row in range(100))
    pathlib.Path("log.csv").write_text("observation,action,episode\n" + rows)
    words = "--model=BC --model.hidden=[4] --data.dataset=log.csv --data.total_frames=2"
    (loss,) = sweep(flags=[*words.split(), "--trainer.accelerator=cpu"], seeds=[0]).values()
    headings, row = rows_of("sweep")
    assert headings[3] == "test/loss (IQM)" and float(row[3]) == pytest.approx(loss, rel=1e-2)


def test_the_table_of_a_search_names_its_trials_from_the_best_on():
    write_config(total_frames=64, eval_max_steps=5, env="tests.tools.test_report_and_sweep.Paid")
    study = optuna.create_study(storage="sqlite:///s.db", study_name="c", direction="maximize")
    for price in "132":
        study.enqueue_trial({"data.env_kwargs.price": price})
    sweep("c.yaml", space={"data.env_kwargs.price": [1, 2, 3]}, storage="sqlite:///s.db")
    wanted = [(f"trial_{n} env_kwargs.price={price}", 3 * price) for n, price in ((1, 3), (2, 2), (0, 1))]
    assert [(row[0], float(row[3])) for row in rows_of("sweep")[1:]] == wanted


@pytest.mark.parametrize(
    ("name", "content"),
    [("base.json", '{"model": "SAC"}'), ("base.json", "mine"), ("member_0/notes", "mine")],
)
def test_a_file_of_the_users_in_the_output_is_kept(name, content):
    (file := pathlib.Path("sweep", name)).parent.mkdir(parents=True)
    file.write_text(content)
    with pytest.raises(RLError, match="Choose a new folder"):
        sweep("c.yaml", **POPULATION)
    assert file.read_text() == content


def test_a_population_keeps_a_best_yaml_that_is_not_its_own():
    Base(["--config=c.yaml"]).claim(folder := pathlib.Path("sweep"))
    (folder / "best.yaml").write_text("mine")
    with pytest.raises(RLError, match=r"best\.yaml of another kind"):
        sweep("c.yaml", **POPULATION)


@pytest.mark.parametrize(("address", "variable"), [("local", ""), ("auto", "local")])
def test_a_sweep_starts_no_ray_cluster(address, variable, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray.tune", None)  # Without the refusal, too, nothing could start.
    monkeypatch.setenv("RAY_ADDRESS", variable)
    with pytest.raises(RLError, match="must name a running cluster"):
        sweep("c.yaml", ray=address)


def test_a_config_that_is_edited_meanwhile_changes_no_trial():
    base = Base(["--config", "c.yaml", "--trainer.max_epochs", "7", "--save_every_minutes=2"])
    write_config(total_frames=5)
    base.write(best := pathlib.Path("best.yaml"), {"model.lr": 0.5})
    found = yaml.safe_load(best.read_text())
    assert (found["data"]["init_args"]["total_frames"], found["model"]["init_args"]) == (640, {"lr": 0.5})
    assert found["trainer"] == {"accelerator": "cpu", "enable_progress_bar": False, "max_epochs": 7}
    assert found["save_every_minutes"] == 2


def test_a_resumed_seed_keeps_a_scheduled_value_over_a_later_flag(monkeypatch):
    write_config(total_frames=192, val_episodes=0, test_episodes=0)
    options = {"flags": ["--schedule={128: {model.gamma: 0.5}}", "--model.gamma=0.9"], "seeds": [0]}
    monkeypatch.setattr(Pole, "steps_left", 150)
    with pytest.raises(SystemExit):
        sweep("c.yaml", **options)
    sweep("c.yaml", **options)
    assert agent_in("sweep").gamma == 0.5


@pytest.mark.parametrize("step", [30, 100])
def test_a_member_that_a_signal_stops_just_before_its_pause_still_validates(step, monkeypatch):
    trial = Trial("member_0", pathlib.Path("member_0"), {"data.seed": 0}, until=60)
    monkeypatch.setattr(Pole, "steps_left", step)
    monkeypatch.setattr(Pole, "sends_signal", True)
    with pytest.raises(SystemExit):
        trial(["--config=c.yaml"])
    for _ in range(2):  # The second time, it is paused already.
        outcome = trial(["--config=c.yaml"])
        assert (outcome.frames, [each.frames for each in outcome.validations]) == (128, [128])


def test_gpus_are_divided_unless_the_user_chooses():
    def devices(gpus, jobs):
        return "".join(Shared([], True).on(gpus, job, jobs)[0][-2] for job in range(jobs))

    assert (devices(4, 4), devices(2, 4), devices(2, 3), devices(4, 2)) == ("0123", "0011", "001", "02")
    for flags, takes in (("auto", True), ("cpu", False), ("auto --trainer.devices [1]", False)):
        shared = Base(f"--config c.yaml --trainer.accelerator {flags}".split()).shared()
        assert (shared.on(2, 1, 2) != shared.words) == takes


def test_a_perturbed_point_is_new_valid_and_mostly_near():
    space = {"a": FloatDistribution(1e-5, 1, log=True), "b": IntDistribution(2, 10, step=4)}
    space |= {"c": CategoricalDistribution(["x", "y", "z"]), "d": IntDistribution(1, 3, log=True)}
    rng, seen, near = random.Random(0), {name: set() for name in space}, 0
    for _ in range(400):
        point = {name: draw(each, rng) for name, each in space.items()}
        new = perturb(point, space, rng)
        near += 0.1 <= new["a"] / point["a"] <= 10  # A fifth of five decades.
        for name in space:
            seen[name].add(new[name])
    assert (seen["b"], seen["c"], seen["d"]) == ({2, 6, 10}, {*"xyz"}, {1, 2, 3})
    assert 1e-5 <= min(seen["a"]) < 1e-4 and 0.1 < max(seen["a"]) <= 1
    assert 310 < near < 360  # 3/4 are moved, and 36% of those drawn anew are near too: 336.
    assert all(perturb({"c": "x"}, {"c": space["c"]}, rng) != {"c": "x"} for _ in range(50))


@pytest.mark.parametrize(
    ("model", "name", "choices"),
    [
        ("PPO", "model.hidden", [[4], [8]]),
        ("PPO", "data.total_frames", [640, 1280]),
        pytest.param("PPO", "model.orthogonal_init", [True, False], marks=pytest.mark.slow),
        pytest.param("DQN", "model.n_step", [3, 5], marks=pytest.mark.slow),
    ],
)
def test_a_population_refuses_what_a_resume_cannot_change(model, name, choices):
    write_config(model, **({"passes": None, "frames_per_cycle": 1} if model == "DQN" else {}))
    with pytest.raises(RLError, match=f"space: {name} (cannot change|must be the same)"):
        sweep("c.yaml", space={name: choices}, population=2)
    assert [path.name for path in pathlib.Path("sweep").iterdir()] == ["base.json"]


@pytest.mark.slow
def test_a_population_resumes_and_its_schedule_replays_the_winner(capsys, monkeypatch):
    best = sweep("c.yaml", "whole", **POPULATION)
    state = json.loads(pathlib.Path("whole/population.json").read_text())
    assert [*best["schedule"]] == [256, 512] and any(each["copies"] for each in state["rounds"])
    for each in state["rounds"]:
        for member, source in each["copies"].items():
            scores = each["scores"]
            assert (scores[member], scores[str(source)]) == (min(scores.values()), max(scores.values()))
    winner = capsys.readouterr().out.partition("The winner is ")[2].splitlines()[0]
    headings, *rows = rows_of("whole")
    assert headings[3] == "test/return (IQM)" and rows[0][0] == pathlib.Path(winner).parts[1]
    for member, runs, frames, score, *_ in rows:
        tested = json.loads(pathlib.Path("whole", member, "result.json").read_text())["test/return"]
        assert (runs, frames, float(score)) == ("1", "640", tested)
    assert len(rows) == 4
    main(["fit", "--config", "whole/best.yaml", "--trainer.default_root_dir=replay"])
    for name in ("last.ckpt", "best.ckpt"):
        assert_same(agent_in("replay", name), agent_in(winner, name))

    # The winner may never have changed its values, so a member that has is replayed too.
    member, ((_, first), *later) = next(
        (number, points) for number, points in enumerate(state["members"]) if points[0][1] != points[-1][1]
    )
    words = ["fit", "--config=c.yaml", "--data.seed=0", *(f"--{k}={v}" for k, v in first.items())]
    main([*words, f"--schedule={dict(later)}", "--trainer.default_root_dir=changed"])
    main([*words, "--trainer.default_root_dir=constant"])
    assert_same(agent_in("changed"), agent_in(f"whole/member_{member}"))
    assert first_difference(agent_in("constant"), agent_in("changed"))

    def half_a_copy(source, target):
        pathlib.Path(target, "half").mkdir(parents=True)
        raise SystemExit(137)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(shutil, "copytree", half_a_copy)
        sweep("c.yaml", "broken", **POPULATION)
    monkeypatch.setattr(Pole, "steps_left", 700)
    with pytest.raises(SystemExit):
        sweep("c.yaml", "broken", **POPULATION)
    assert sweep("c.yaml", "broken", **POPULATION) == best
    for member in range(4):
        assert_same(agent_in(f"broken/member_{member}"), agent_in(f"whole/member_{member}"))
    with pytest.raises(RLError, match="rounds differs"):
        sweep("c.yaml", "broken", **POPULATION | {"rounds": 4})
    with pytest.raises(RLError, match="another kind"):
        sweep("c.yaml", "broken", space=SPACE)


class Fragile(Pole):
    """The third one that gets far into training fails."""

    count = 0

    def step(self, action):
        Fragile.count += self.steps == 120
        if Fragile.count == 3 and self.steps == 120:
            raise ZeroDivisionError
        return super().step(action)


@pytest.mark.slow
def test_a_member_that_fails_goes_on_from_another():
    write_config(env=f"{__name__}.Fragile", eval_max_steps=20)
    sweep("c.yaml", space=SPACE, population=3, rounds=2)
    (first,) = json.loads(pathlib.Path("sweep/population.json").read_text())["rounds"]
    assert [*first["scores"]] == ["0", "1"] and [*first["copies"]] == ["2"]
    assert agent_in("sweep/member_2").frames == 640


@pytest.mark.slow
def test_a_search_resumes_a_trial_survives_a_failure_and_prunes(monkeypatch):
    write_config(eval_max_steps=200)
    space, url = {"model.lr": [0, 0.01, -1], "model.gamma": {"low": 0.9, "high": 0.99}}, "sqlite:///shared.db"
    study = optuna.create_study(storage=url, study_name="c", direction="maximize")
    for lr, gamma in (("-1", 0.9), ("0.01", 0.9), ("0.01", 0.95), ("0.01", 0.99), ("0", 0.9)):
        study.enqueue_trial({"model.lr": lr, "model.gamma": gamma})
    monkeypatch.setattr(Pole, "steps_left", 750)
    with pytest.raises(SystemExit):
        sweep("c.yaml", space=space, trials=5, storage=url, seeds=[0, 1])
    assert 0 < agent_in("sweep/trial_1/seed_0").frames < 640
    best = sweep("c.yaml", space=space, trials=5, storage=url, seeds=[0, 1])
    states = [TrialState.FAIL, *[TrialState.COMPLETE] * 3, TrialState.PRUNED]
    assert [trial.state for trial in study.trials] == states
    assert agent_in("sweep/trial_4").frames < 640 and best == study.best_params | {"model.lr": 0.01}
    assert len(list(pathlib.Path("sweep/trial_1/seed_0").rglob("resumed"))) == 1
    main(["fit", "--config=sweep/best.yaml", "--model.gamma=0.9", "--data.seed=0"])
    assert_same(agent_in("lightning_logs"), agent_in("sweep/trial_1/seed_0"))


@pytest.mark.slow
def test_a_seed_with_a_logger_of_the_users_resumes(monkeypatch):
    flags = ["--trainer.logger={class_path: CSVLogger, init_args: {save_dir: logs}}"]
    monkeypatch.setattr(Pole, "steps_left", 500)
    with pytest.raises(SystemExit):
        sweep("c.yaml", flags=flags, seeds=[0])
    assert 0 < agent_in("sweep").frames < 640
    sweep("c.yaml", flags=flags, seeds=[0])
    assert json.loads(pathlib.Path("logs/lightning_logs/version_1/session.json").read_text())["start"] > 0
    assert io.read(next(pathlib.Path("sweep").rglob("last.ckpt")))["epoch"] == 4
