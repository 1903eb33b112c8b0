"""A conversation as token ids. Ids are only ever appended, so a reply keeps those that were sampled."""

import dataclasses
from collections.abc import Collection, Iterator
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
from jinja2 import TemplateError  # It comes with torch.

from lightning_rl.core.aliases import Observation
from lightning_rl.envs.codec import Codec
from lightning_rl.errors import ConfigError
from lightning_rl.language.env import ChatEnv, TooLong
from lightning_rl.language.rows import Messages, Row, as_messages, read_rows, shown
from lightning_rl.language.tokens import PADDING, Tokens, padded, unpadded

#: For a model without a chat template: the texts one after the other, and an end token after each reply.
_PLAIN = "{% for m in messages %}{{ m.content }}{{ eos_token if m.role == 'assistant' }}{% endfor %}"
#: Stands for a reply, to find what a template writes after one.
_REPLY = "8f1c0e-reply-5d27"
_EXCHANGE = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _REPLY}]


class Chat(Codec):
    """An observation is the whole conversation so far, and an action is one reply.

    Args:
        tokenizer: The model's.
        end_tokens: Those at which the model's files say that generation stops.
        vocabulary: How many ids the model has.
        max_prompt_tokens: The width of an observation.
        max_new_tokens: That of an action.

    Attributes:
        end_tokens: With the one that the template puts after a reply.
    """

    def __init__(
        self,
        tokenizer: Any,
        end_tokens: Collection[int],
        vocabulary: int,
        max_prompt_tokens: int,
        max_new_tokens: int,
    ) -> None:
        self.tokenizer, self._vocabulary = tokenizer, vocabulary
        self.max_prompt_tokens, self.max_new_tokens = max_prompt_tokens, max_new_tokens
        special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        after = self._ids(self._render(_EXCHANGE, prompting=False).partition(_REPLY)[2])
        #: What ends a logged reply.
        self._end = next((token for token in after if token in special), tokenizer.eos_token_id)
        if self._end is None:
            raise ConfigError("LanguageModel: the tokenizer has no end token, so no reply could end.")
        self.end_tokens = frozenset({*end_tokens, self._end})

    def __deepcopy__(self, _: object) -> "Chat":
        return self  # Nothing in it changes.

    def spaces(self) -> tuple[gym.spaces.Box, gym.spaces.Box]:
        """Those of observations and of actions."""
        observation, action = (
            gym.spaces.Box(PADDING, self._vocabulary - 1, (width,), np.int32)
            for width in (self.max_prompt_tokens, self.max_new_tokens)
        )
        return observation, action

    def wrap(self, env: gym.Env[Any, Any]) -> ChatEnv:
        return ChatEnv(env, self, *self.spaces())

    def encode(self, observation: Observation, state: dict[str, Any]) -> np.ndarray:
        messages = as_messages(observation, "An observation")
        if tokens := state.get("tokens"):
            between = self._ids(self._render(_EXCHANGE + messages).partition(_REPLY)[2])
            # The model has written the end of its turn itself, unless it was cut off.
            if tokens[-1] in self.end_tokens and self._end in between[:2]:
                between = between[between.index(self._end) + 1 :]
            tokens = tokens + between
        else:
            is_plain = not self.tokenizer.chat_template  # A template writes any start token itself.
            tokens = self.tokenizer.encode(self._render(messages), add_special_tokens=is_plain, verbose=False)
        if not tokens:
            raise ConfigError("A prompt is empty, so the model has nothing to go on from.")
        if len(tokens) > self.max_prompt_tokens:
            raise TooLong(
                f"The conversation that ends in {shown(messages[-1]['content'])} has {len(tokens):,} tokens, "
                f"and max_prompt_tokens is {self.max_prompt_tokens:,}. Raise that, or shorten it."
            )
        state["tokens"] = tokens
        return padded(tokens, self.max_prompt_tokens)

    def decode(self, action: np.ndarray, state: dict[str, Any]) -> str:
        reply = unpadded(action)
        state["tokens"] = state["tokens"] + reply
        state["is_cut_off"] = self.end_tokens.isdisjoint(reply[-1:])
        # Other special tokens stay, since they may mark a tool call.
        words = reply if state["is_cut_off"] else reply[:-1]
        return self.tokenizer.decode(words, clean_up_tokenization_spaces=False)

    def episodes(self, dataset: Any) -> "Conversations":
        return Conversations(self, read_rows("dataset", dataset), *self.spaces())

    def logged_reply(self, text: str) -> np.ndarray:
        """The action that says this, and then ends its turn."""
        if len(tokens := [*self._ids(text), self._end]) > self.max_new_tokens:
            raise TooLong(
                f"The reply {shown(text)} has {len(tokens):,} tokens, and max_new_tokens is "
                f"{self.max_new_tokens:,}. Raise that, or shorten it."
            )
        return padded(tokens, self.max_new_tokens)

    def _render(self, messages: Messages, *, prompting: bool = True) -> str:
        template = None if self.tokenizer.chat_template else _PLAIN
        try:
            return self.tokenizer.apply_chat_template(
                messages, chat_template=template, add_generation_prompt=prompting, tokenize=False
            )
        except TemplateError as error:
            raise ConfigError(f"The model's chat template refuses {shown(messages)}: {error}") from error

    def _ids(self, text: str) -> Tokens:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)


@dataclasses.dataclass
class Conversations:
    """Logged conversations as episodes, with a step for each message of the assistant."""

    chat: Chat
    rows: list[Row]
    observation_space: gym.spaces.Box
    action_space: gym.spaces.Box

    def __iter__(self) -> Iterator[SimpleNamespace]:
        for row in self.rows:
            if "prompt" in row.values and "messages" not in row.values:
                messages = as_messages(row.get("prompt"), f"{row.place}: prompt")
                messages += as_messages([{"role": "assistant", "content": row.get("reply")}], row.place)
            else:
                messages = as_messages(row.get("messages"), f"{row.place}: messages")
            try:
                yield self._episode(messages)
            except ConfigError as error:
                raise ConfigError(f"{row.place}: {error}") from error

    def _episode(self, messages: Messages) -> SimpleNamespace:
        observations, actions, start = [], [], 0
        state: dict[str, Any] = {}
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            if index == start:
                raise ConfigError("Each message of the assistant must follow one of another role.")
            if message.get("tool_calls"):
                raise ConfigError("tool_calls would not be learnt. Write the calls into the reply's content.")
            observations.append(self.chat.encode(messages[start:index], state))
            actions.append(self.chat.logged_reply(message["content"]))
            self.chat.decode(actions[-1], state)
            start = index + 1
        if not actions:
            raise ConfigError("There is no message of the assistant to learn from.")
        is_last = np.arange(len(actions)) == len(actions) - 1
        return SimpleNamespace(
            observations=np.stack([*observations, observations[-1]]),
            actions=np.stack(actions),
            rewards=np.zeros(len(actions)),
            terminations=is_last,
            truncations=np.zeros_like(is_last),
        )
