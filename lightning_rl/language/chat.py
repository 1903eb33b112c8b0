"""A conversation as token ids. Ids are only ever appended, so a reply keeps those that were sampled."""

import dataclasses
import datetime
import json
import re
from collections.abc import Collection, Iterable, Iterator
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
#: Text on its two sides is tokenised apart, so that it cannot spell a special token.
_BREAK = "8f1c0e-break-5d27"
#: What templates take for today. The real date would change the prompts of a resumed run.
_DATE = datetime.date(2026, 1, 1)
_ASKS_DATE = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")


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
        self._is_plain = not tokenizer.chat_template
        template = _PLAIN if self._is_plain else tokenizer.get_chat_template()
        self._template = _ASKS_DATE.sub(lambda call: json.dumps(_DATE.strftime(call[2])), template)
        self._checked: set[tuple[object, ...]] = set()
        # SentencePiece puts a space before a text, and drops it when it decodes. After these ids it does not.
        self._anchor = tokenizer.encode("\n", add_special_tokens=False)
        self._special = special = {
            index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special
        }
        after = self._ids(self._render(_EXCHANGE, prompting=False).partition(_REPLY)[2])
        #: What ends a logged reply.
        self._end = next((token for token in after if token in special), tokenizer.eos_token_id)
        if self._end is None:
            raise ConfigError("LanguageModel: the tokenizer has no end token, so no reply could end.")
        self.end_tokens = frozenset({*end_tokens, self._end})

    def __deepcopy__(self, _: object) -> "Chat":
        return self  # It holds nothing of an episode.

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
            between = self._ids(self._turn(messages, is_first=False), goes_on=self._is_plain)
            # The model has written the end of its turn itself, unless it was cut off.
            if tokens[-1] in self.end_tokens and self._end in between[:2]:
                between = between[between.index(self._end) + 1 :]
            tokens = tokens + between
        else:
            # A template writes any start token itself.
            text = self._turn(messages, is_first=True)
            tokens = self.tokenizer.encode(text, verbose=False) if self._is_plain else self._ids(text)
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
        anchor = self._anchor if self._is_plain else []
        start, text = (
            self.tokenizer.decode(ids, clean_up_tokenization_spaces=False) for ids in (anchor, anchor + words)
        )
        return text.removeprefix(start)

    def episodes(self, dataset: Any) -> "Conversations":
        return Conversations(self, read_rows("dataset", dataset), *self.spaces())

    def logged_reply(self, text: str) -> np.ndarray:
        """The action that says this, and then ends its turn."""
        ends = (self._special[token] for token in self.end_tokens if token in self._special)
        tokens = [*self._ids(_as_text(text, ends), goes_on=self._is_plain), self._end]
        if len(tokens) > self.max_new_tokens:
            raise TooLong(
                f"The reply {shown(text)} has {len(tokens):,} tokens, and max_new_tokens is "
                f"{self.max_new_tokens:,}. Raise that, or shorten it."
            )
        return padded(tokens, self.max_new_tokens)

    def _turn(self, messages: Messages, *, is_first: bool) -> str:
        """The text of the messages that start a conversation or follow a reply."""

        def written(contents: Iterable[str]) -> str:
            changed = [message | {"content": text} for message, text in zip(messages, contents, strict=True)]
            return (
                self._render(changed) if is_first else self._render(_EXCHANGE + changed).partition(_REPLY)[2]
            )

        roles = [message["role"] for message in messages]
        if (is_first, *roles) not in self._checked:
            text = written(markers := [f"8f1c0e-{index}-5d27" for index in range(len(roles))])
            for role, marker in zip(roles, markers, strict=True):
                if marker not in text:
                    raise ConfigError(
                        f"The model's chat template leaves out the {role} message of {shown(messages)}. "
                        "Give it another role, such as user."
                    )
            self._checked.add((is_first, *roles))
        # Special tokens may mark a reply's tool call. Without a template, a prompt has to write its own.
        return written(
            text if self._is_plain or role == "assistant" else _as_text(text, self._special.values())
            for role, text in zip(roles, (message["content"] for message in messages), strict=True)
        )

    def _render(self, messages: Messages, *, prompting: bool = True) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages, chat_template=self._template, add_generation_prompt=prompting, tokenize=False
            )
        except TemplateError as error:
            raise ConfigError(f"The model's chat template refuses {shown(messages)}: {error}") from error

    def _ids(self, text: str, *, goes_on: bool = False) -> Tokens:
        """With `goes_on`, the ids that the text has after other text."""
        first, *others = text.split(_BREAK)
        tokens = self.tokenizer.encode(first, add_special_tokens=False, verbose=False)
        if goes_on:
            anchored = self.tokenizer.encode(f"\n{first}", add_special_tokens=False, verbose=False)
            if anchored[: len(self._anchor)] == self._anchor:  # Or else the two have merged.
                tokens = anchored[len(self._anchor) :]
        return tokens + [token for other in others for token in self._ids(other, goes_on=True)]


def _as_text(text: str, special: Iterable[str]) -> str:
    """The text with a break inside each of these special tokens."""
    for token in special:
        text = text.replace(token, token[0] + _BREAK + token[1:])
    return text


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
