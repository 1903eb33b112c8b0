"""Compare the loss and gradient of GRPO and its variants with those of TRL's GRPOTrainer. It needs `trl`.

TRL samples one batch from a tiny model, and both make two updates on it with SGD. In the second, the ratios
have moved, some are clipped, and the policy differs from its reference. Ours is a whole fit, whose actor
gives TRL's replies again.
"""

import copy
import itertools
import logging
import tempfile
import warnings
from typing import Any

import datasets
import gymnasium as gym
import lightning as L
import tokenizers
import torch
import transformers
import trl
from torch import Tensor

from lightning_rl import GRPO, Actor, Loss, RLDataModule

WORDS = ["<pad>", "<end>", *"abcdef"]
PROMPTS, GROUP, WIDTH, LR, TOLERANCE = ["a b", "c a", "f e", "d d"], 4, 8, 0.3, 1e-5
#: Our arguments, and TRL's.
VARIANTS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "GRPO": ({"average": "episodes"}, {"loss_type": "grpo"}),
    "DAPO": ({"clip_high": 0.28}, {"loss_type": "dapo", "epsilon_high": 0.28}),
    "Dr. GRPO": (
        {"average": "constant", "normalize_advantages": False},
        {"loss_type": "dr_grpo", "scale_rewards": "none"},
    ),
    "GSPO": (
        {"average": "episodes", "ratio": "action", "clip": 3e-4, "clip_high": 4e-4},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    ),
}
Update = tuple[float, Tensor]


def score(reply: list[int]) -> float:
    return float(sum(token in (2, 3) for token in reply))


def gradient_of(model: torch.nn.Module) -> Tensor:
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def save_model(folder: str) -> None:
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<end>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    ids = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    config = transformers.LlamaConfig(vocab_size=len(WORDS), initializer_range=0.2, **sizes, **ids)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def theirs(
    folder: str, kl: float, options: dict[str, Any]
) -> tuple[Any, dict[str, Tensor], list[Update], float]:
    """The starting model, the batch, the two updates, and the share of tokens that the second clips."""
    sizes = {"num_generations": GROUP, "per_device_train_batch_size": GROUP * len(PROMPTS)}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    config = trl.GRPOConfig(
        folder, max_completion_length=WIDTH, num_iterations=2, beta=kl, **sizes, **plain, **options
    )
    rows = [{"prompt": prompt} for prompt in PROMPTS for _ in range(GROUP)]
    trainer = trl.GRPOTrainer(
        folder,
        lambda completion_ids, **_: list(map(score, completion_ids)),
        config,
        datasets.Dataset.from_list(rows),
    )
    start, model = transformers.AutoModelForCausalLM.from_pretrained(folder), trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    batch = trainer._generate_and_score_completions(rows)
    optimizer, updates = torch.optim.SGD(model.parameters(), LR), []
    for _ in range(2):
        optimizer.zero_grad()
        (loss := trainer.compute_loss(model, batch)).backward()
        updates.append((loss.item(), gradient_of(model)))
        optimizer.step()
    return start, batch, updates, trainer._metrics["train"]["clip_ratio/region_mean"][-1]


class Prompts(gym.Env):
    observation_space = gym.spaces.Discrete(len(PROMPTS))
    action_space = gym.spaces.MultiDiscrete([len(WORDS) + 1] * WIDTH, start=[-1] * WIDTH)

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        return seed % len(PROMPTS), {}

    def step(self, action: Any) -> Any:
        return 0, score(action.tolist()), True, False, {}


class Replies:
    def __init__(self, model: torch.nn.Module, prompts: Tensor, replies: Tensor) -> None:
        self.model, self.prompts, self.replies = model, prompts, replies

    def sample(self) -> Tensor:
        return self.replies

    mode = sample

    def token_log_probs(self, action: Tensor) -> tuple[Tensor, Tensor]:
        tokens = action.clamp(min=0)
        logits = self.model(torch.cat([self.prompts, tokens], 1)).logits[:, -WIDTH - 1 : -1]
        return logits.log_softmax(-1).gather(-1, tokens[..., None])[..., 0], action >= 0

    def log_prob(self, action: Tensor) -> Tensor:
        return torch.mul(*self.token_log_probs(action)).sum(1)

    def entropy(self) -> Tensor:
        return torch.zeros(len(self.prompts))


def ours(
    model: torch.nn.Module, batch: dict[str, Tensor], kl: float, options: dict[str, Any]
) -> list[Update]:
    replies = batch["completion_ids"].masked_fill(batch["completion_mask"] == 0, -1)
    replies = torch.nn.functional.pad(replies, (0, WIDTH - replies.shape[1]), value=-1)
    losses, gradients = [], []

    class Repeating(Actor):
        def build(self, networks: Any) -> None:
            self.model = copy.deepcopy(model)

        def forward(self, step: Any) -> Replies:
            rows = step["observation"] * GROUP + torch.arange(len(step["observation"])) % GROUP
            return Replies(self.model, batch["prompt_ids"][rows], replies[rows])

    class Watched(GRPO):
        def loss(self, batch: Any) -> Loss:
            losses.append((result := super().loss(batch))[0].item())
            return result

        def on_before_optimizer_step(self, optimizer: Any) -> None:
            gradients.append(gradient_of(self.actor))

    agent = Watched(actor=Repeating(), kl_coef=kl, optimizer="SGD", lr=LR, max_grad_norm=None, **options)
    sizes = {"group_size": GROUP, "num_envs": len(replies), "total_frames": len(replies), "passes": 2}
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    L.Trainer(accelerator="cpu", **quiet).fit(agent, RLDataModule(Prompts, val_episodes=0, **sizes))
    return list(zip(losses, gradients, strict=True))


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    print(f"TRL {trl.__version__}. The largest values and differences, over both updates.\n")
    print("| Variant | KL | Clipped | Loss | Difference | Gradient | Difference |\n" + "|---" * 7 + "|")
    worst = 0.0
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder)
        for (name, (own, other)), kl in itertools.product(VARIANTS.items(), (0.0, 0.5)):
            model, batch, expected, clipped = theirs(folder, kl, other)
            pairs = list(zip(expected, ours(model, batch, kl, own), strict=True))
            loss = max(abs(a - b) for (a, _), (b, _) in pairs)
            gradient = max((a - b).abs().max().item() for (_, a), (_, b) in pairs)
            sizes = max(abs(a) for a, _ in expected), max(a.abs().max() for _, a in expected)
            figures = f"{sizes[0]:.3f} | {loss:.0e} | {sizes[1]:.3f} | {gradient:.0e}"
            print(f"| {name} | {kl} | {clipped:.0%} | {figures} |", flush=True)
            worst = max(worst, loss, gradient)
    if worst > TOLERANCE:
        raise SystemExit(f"A difference exceeds {TOLERANCE}.")


if __name__ == "__main__":
    main()
