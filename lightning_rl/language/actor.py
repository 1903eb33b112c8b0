"""A causal language model as an actor."""

import contextlib
import inspect
import json
import os
import pathlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_rl import (
    Actor,
    Component,
    ConfigError,
    Networks,
    ReplyGenerator,
    Step,
    check_int,
    check_range,
    resolve_component,
)
from lightning_rl.language.adapters import leave_base_unsaved, switched_off, with_adapters
from lightning_rl.language.chat import Chat
from lightning_rl.language.loading import ModelFiles
from lightning_rl.language.scoring import Scorer
from lightning_rl.language.tokens import PADDING, padded, unpadded


class LanguageModel(Actor):
    """A causal model of transformers, which replies in an env whose observations and actions are `Text`.

    A frame is one reply. Dropout is always off, and of the model's `generation_config` only the end tokens
    count, so replies are drawn from exactly the distribution that is learnt.

    Args:
        name: The model's name on the Hugging Face Hub, or its folder. Checkpoints name the whole path.
        revision: A branch, tag or commit on the Hub. Checkpoints name the commit.
        lora: The rank of LoRA adapters, which are then all that is trained and saved. Their alpha is twice
            that. If unset, the whole model is trained.
        lora_modules: The names of the layers that get adapters, such as `q_proj`. If unset, all linear
            layers but the output layer do.
        max_new_tokens: Where a reply is cut off. Its end token counts.
        max_prompt_tokens: The most tokens before a reply, with the chat template and all earlier turns.
        temperature: Divides the logits, both to sample and to learn from the samples.
        generator: Writes the replies: a `ReplyGenerator`, its name, or `{class: name, ...}`.

    Attributes:
        tokenizer: The model's.
        end_tokens: The ids that end a reply.
        model: Once it is built: the model of transformers, or with `lora` the `PeftModel` around it.
    """

    def __init__(
        self,
        name: str | os.PathLike[str] = "",
        *,
        revision: str | None = None,
        lora: int | None = None,
        lora_modules: Sequence[str] | None = None,
        max_new_tokens: int = 256,
        max_prompt_tokens: int = 512,
        temperature: float = 1.0,
        generator: Component | ReplyGenerator = ReplyGenerator,
    ) -> None:
        super().__init__()
        if not (name and isinstance(name, (str, os.PathLike))):
            raise ConfigError(
                "LanguageModel needs a name: that of a model on the Hugging Face Hub, or a folder."
            )
        self.lora = None if lora is None else check_int("lora", lora)
        if lora_modules is not None and (lora is None or isinstance(lora_modules, str) or not lora_modules):
            raise ConfigError(f"lora_modules needs lora, and must be a list of names; got {lora_modules!r}.")
        self._lora_modules = lora_modules
        self.max_new_tokens = check_int("max_new_tokens", max_new_tokens)
        self._longest = check_int("max_prompt_tokens", max_prompt_tokens) + self.max_new_tokens
        self.temperature = check_range("temperature", temperature, 1e-3)
        if not isinstance(generator, ReplyGenerator):
            generator = resolve_component("generator", generator, ReplyGenerator)()
        self.generator: Any = generator
        self._files = files = ModelFiles(os.fspath(name), revision)
        self.arguments["name"] = files.name
        if files.revision:
            self.arguments["revision"] = files.revision
        config = files.config.get_text_config(decoder=True)
        if self._longest > (context := getattr(config, "max_position_embeddings", None) or self._longest):
            raise ConfigError(
                f"max_prompt_tokens and max_new_tokens add up to {self._longest:,}, and {name} reads at most "
                f"{context:,} tokens. Lower them."
            )
        widths = self._longest - self.max_new_tokens, self.max_new_tokens
        self.codec = Chat(files.tokenizer, files.end_tokens, config.vocab_size, *widths)
        self.tokenizer, self.end_tokens = files.tokenizer, self.codec.end_tokens
        if self.lora:
            leave_base_unsaved(self)

    def build(self, networks: Networks) -> None:
        model = self._files.model()
        if "cache" not in inspect.signature(model.forward).parameters:
            raise ConfigError(f"LanguageModel: {type(model).__name__} takes no key-value cache.")
        self.scorer = Scorer(model, self._longest, self.max_new_tokens)
        self._fingerprint = self._files.fingerprint()
        self.model = model
        if self.lora:
            self.model = with_adapters(model, self.lora, self._lora_modules, self._files.revision)

    @property
    def transformer(self) -> Any:
        """The model of transformers, with any adapters inside it."""
        return self.model.get_base_model() if self.lora else self.model

    def forward(self, step: Step) -> "Replies":
        return Replies(self, step["observation"], self.temperature)

    def loss(self, batch: Step) -> Tensor:
        """`[rows]`: the surprise at each logged reply. The temperature is for sampling, and plays no part."""
        return -Replies(self, batch["observation"], 1.0).log_prob(batch["action"])

    def reference(self) -> contextlib.AbstractContextManager[None] | None:
        """With `lora`: a context in which the actor is its base model."""
        return switched_off(self.model) if self.lora else None

    def export(self, folder: str | os.PathLike[str]) -> None:
        """Write the tokenizer, and the model or with `lora` the adapter, as transformers and peft do."""
        # By default peft would ask the Hub whether the embeddings have been resized.
        self.model.save_pretrained(folder, **{"save_embedding_layers": False} if self.lora else {})
        self.tokenizer.save_pretrained(folder)
        # transformers would refuse to save a changed config if the model's own had any flaw.
        config = json.loads(self.transformer.generation_config.to_json_string())
        config["eos_token_id"] = sorted(self.end_tokens)
        pathlib.Path(folder, "generation_config.json").write_text(json.dumps(config, indent=2))

    def get_extra_state(self) -> dict[str, Any]:
        return {"name": self._files.name, "revision": self._files.revision, "weights": self._fingerprint}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        is_same_commit = state["revision"] and state["revision"] == self._files.revision
        if self.lora and not is_same_commit and state["weights"] != self._fingerprint:
            revision = f" at revision {state['revision']}" if state["revision"] else " as it was then"
            raise ConfigError(
                f"LanguageModel: the saved adapter is for {state['name']}{revision}, and the weights of "
                f"{self._files.name} are others. Give that model."
            )


class Replies:
    """The distribution of replies to `[rows, max_prompt_tokens]` conversations. It computes when asked.

    An action is `[rows, max_new_tokens]` ids, and -1 after a reply's end.
    """

    _entropy: Tensor

    def __init__(self, actor: LanguageModel, conversations: Tensor, temperature: float) -> None:
        self._actor, self._temperature, self._device = actor, temperature, conversations.device
        self._prompts = list(map(unpadded, conversations.cpu().numpy()))

    def sample(self) -> Tensor:
        """Replies drawn at the temperature."""
        return self._generate(self._temperature)

    def mode(self) -> Tensor:
        """The replies in which each token is the likeliest."""
        return self._generate(0.0)

    def _generate(self, temperature: float) -> Tensor:
        actor, rows, most = self._actor, len(self._prompts), self._actor.max_new_tokens
        replies = actor.generator.generate(actor, self._prompts, temperature)
        if len(replies) != rows or not all(0 < len(reply) <= most for reply in replies):
            raise ConfigError(
                f"generator: {type(actor.generator).__name__} must give 1 to {most} token ids for each of "
                f"{rows} prompts, got the lengths {list(map(len, replies))}."
            )
        return torch.from_numpy(np.stack([padded(reply, most) for reply in replies])).to(self._device)

    def token_mask(self, action: Tensor) -> Tensor:
        """`[rows, max_new_tokens]`: where there are tokens."""
        return action != PADDING

    def token_log_probs(self, action: Tensor) -> tuple[Tensor, Tensor]:
        """`[rows, max_new_tokens]` each: the tokens' log-probabilities, and `token_mask`."""
        actor, mask = self._actor, self.token_mask(action)
        replies = list(map(unpadded, action.cpu().numpy()))
        log_probs, entropies = (
            values.new_zeros(mask.shape).masked_scatter(mask, values)
            for values in actor.scorer(actor.transformer, self._prompts, replies, self._temperature)
        )
        self._entropy = entropies.sum(1) / mask.sum(1).clamp(min=1)
        return log_probs, mask

    def log_prob(self, action: Tensor) -> Tensor:
        """`[rows]`: those of whole replies."""
        return self.token_log_probs(action)[0].sum(1)

    def entropy(self) -> Tensor:
        """`[rows]`: the mean over the tokens that were last scored, without a gradient."""
        return self._entropy
