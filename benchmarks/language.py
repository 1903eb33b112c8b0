"""Language models: replies a second beside TRL, and what GRPO learns of arithmetic and of a game.

python benchmarks/language.py speed         # needs `pip install trl`
python benchmarks/language.py arithmetic
python benchmarks/language.py game
"""

import argparse
import itertools
import pathlib
import statistics
import sys
import tempfile
import time
from typing import Any

import lightning as L
import torch

from lightning_rl import GRPO, ArithmeticEnv, LanguageModel, PromptEnv, RLDataModule
from lightning_rl.core import configs

ROOT = pathlib.Path(__file__).parent.parent
sys.path.append(str(ROOT))
from examples.guess_number import GuessNumber  # noqa: E402

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: Rank, group size and learning rate. The rate is so low that both keep sampling the same kind of reply.
LORA, GROUP, LR = 16, 8, 1e-6


def trainer(**options: Any) -> L.Trainer:
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    return L.Trainer(accelerator="cpu", num_sanity_val_steps=0, **quiet | {"logger": False} | options)


def length(reply: str, row: object = None) -> float:
    """A reward that differs within every group, so that no reply can be skipped."""
    return len(reply) / 100


def our_steps(prompts: list[str], replies: int, tokens: int, steps: int) -> list[float]:
    """The times at which steps end."""
    times = []

    class Clock(L.Callback):
        def on_train_batch_end(self, *_: Any) -> None:
            times.append(time.perf_counter())

    agent = GRPO(actor=LanguageModel(MODEL, lora=LORA, max_new_tokens=tokens), lr=LR, optimizer="AdamW")
    data = RLDataModule(
        PromptEnv,
        env_kwargs={"prompts": prompts, "reward": length},
        group_size=GROUP,
        num_envs=replies,
        total_frames=replies * steps,
        val_episodes=0,
        roles={"learner": {"threads": torch.get_num_threads()}},
        seed=0,
    )
    trainer(callbacks=[Clock()]).fit(agent, data)
    return times


def trl_steps(prompts: list[str], replies: int, tokens: int, steps: int) -> list[float]:
    """The same in TRL, without its defaults that are slower on a CPU: bfloat16 and recomputed activations."""
    import datasets
    import peft
    import transformers
    import trl

    times = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            times.append(time.perf_counter())

    def reward(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
        return [length(messages[0]["content"]) for messages in completions]

    with tempfile.TemporaryDirectory() as folder:
        config = trl.GRPOConfig(
            folder,
            per_device_train_batch_size=replies,
            num_generations=GROUP,
            max_completion_length=tokens,
            max_steps=steps,
            learning_rate=LR,
            beta=0.0,
            use_cpu=True,
            bf16=False,
            activation_checkpointing=False,
            model_init_kwargs={"dtype": "float32"},
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        rows = datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": p}]} for p in prompts])
        lora = peft.LoraConfig(
            task_type="CAUSAL_LM", r=LORA, lora_alpha=2 * LORA, target_modules="all-linear"
        )
        trl.GRPOTrainer(MODEL, reward, config, rows, peft_config=lora, callbacks=[Clock()]).train()
    return times


def speed(options: argparse.Namespace) -> None:
    """Whole steps: generation, rewards and one update. The first of each library is not counted."""
    prompts = [row.values["prompt"] for row in ArithmeticEnv().rows]
    lines = ["| Replies x tokens | lightning_rl | TRL | Ratio |", "|---|---|---|---|"]
    for tokens in options.tokens:
        rates = []
        for run in (our_steps, trl_steps):
            times = run(prompts, options.replies, tokens, options.steps + 1)
            rates.append(options.replies / statistics.median(b - a for a, b in itertools.pairwise(times)))
        ours, theirs = rates
        lines.append(f"| {options.replies} x {tokens} | {ours:.2f} | {theirs:.2f} | {ours / theirs:.2f} |")
    print(f"Replies a second, on {torch.get_num_threads()} threads:", *lines, sep="\n")


class Progress(L.Callback):
    """Prints each row of training metrics."""

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
        if trainer.log_every_n_steps:
            wanted = ("time/elapsed", "train/return", "train/reply_tokens", "grpo/entropy")
            found = (f"{name} {trainer.callback_metrics.get(name, 0):.3g}" for name in wanted)
            print(trainer.datamodule.frames, *found, sep=", ", flush=True)


def before_and_after(agent: GRPO, data: RLDataModule, folder: str) -> None:
    """Test the untrained model, train it, and test its last weights. Tests take the likeliest tokens."""
    runner = trainer(logger=L.pytorch.loggers.CSVLogger(folder), callbacks=[Progress()])
    before = runner.test(agent, data, verbose=False)[0]["test/return"]
    print(f"Before: {before:.1%}", flush=True)
    start = time.perf_counter()
    runner.fit(agent, data)
    minutes = (time.perf_counter() - start) / 60
    after = runner.test(agent, data, verbose=False)[0]["test/return"]
    print(f"Before: {before:.1%}. After {data.frames:,} replies in {minutes:.1f} minutes: {after:.1%}.")
    print(f"Sample replies are in {runner.log_dir}/samples.jsonl")


def arithmetic(options: argparse.Namespace) -> None:
    """The preset, on its 200 held-out prompts."""
    preset = configs.read(str(ROOT / "examples/configs/grpo-arithmetic.yaml"))
    model, data = preset["model"]["init_args"], preset["data"] | {"seed": options.seed, "val_episodes": 0}
    data |= {"val_envs": None, "total_frames": options.frames or data["total_frames"]}
    if options.room:  # How much of the gain is brevity: the untrained model, with room to explain itself.
        talker = GRPO(actor=model["actor"] | {"max_new_tokens": options.room})
        score = trainer().test(talker, RLDataModule(**data), verbose=False)[0]["test/return"]
        print(f"Untrained, with {options.room} tokens: {score:.1%}", flush=True)
    before_and_after(GRPO(**model), RLDataModule(**data), options.folder)


def game(options: argparse.Namespace) -> None:
    """The share of the seven numbers that are found. Guesses that ignore the hints find at most 43%."""
    actor = LanguageModel(MODEL, lora=16, max_new_tokens=2, max_prompt_tokens=96)
    agent = GRPO(actor=actor, lr=options.lr, normalize_advantages=False, drop_equal_groups=True)
    sizes = {"group_size": 8, "num_envs": 56, "total_frames": options.frames, "frames_per_log": 500}
    data = RLDataModule(GuessNumber, **sizes, val_episodes=0, test_episodes=7, seed=options.seed)
    before_and_after(agent, data, options.folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    each = {
        run: commands.add_parser(run.__name__, help=run.__doc__.replace("%", "%%"))
        for run in (speed, arithmetic, game)
    }
    for run, command in each.items():
        command.set_defaults(run=run)
    each[speed].add_argument("--replies", type=int, default=16)
    each[speed].add_argument("--tokens", type=int, nargs="+", default=[8, 32])
    each[speed].add_argument("--steps", type=int, default=3)
    each[arithmetic].add_argument(
        "--room", type=int, help="Also test the untrained model with so many tokens."
    )
    each[game].add_argument("--lr", type=float, default=2e-4)
    for run, frames in ((arithmetic, None), (game, 10_000)):
        each[run].add_argument("--frames", type=int, default=frames)
        each[run].add_argument("--seed", type=int, default=0)
        each[run].add_argument("--folder", default="language_logs")
    options = parser.parse_args()
    options.run(options)
