"""Writing replies to a batch of prompts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_rl.core import names
from lightning_rl.language.tokens import PADDING, Tokens, common_length


class ReplyGenerator(names.RecordsArguments, names.Storable):
    """Writes a `LanguageModel`'s replies. Override `generate` to have an inference server write them.

    This one runs the model itself, with a key-value cache. Rows share a computation for as long as their
    tokens are equal, and a row leaves the batch when its reply ends.
    """

    @torch.no_grad()
    def generate(self, actor: Any, prompts: Sequence[Tokens], temperature: float) -> list[Tokens]:
        """The token ids of a reply to each prompt, from the actor's present weights.

        A reply ends with the first of `actor.end_tokens`, or else after `actor.max_new_tokens`.

        Args:
            actor: The `LanguageModel`.
            prompts: The token ids of each conversation so far.
            temperature: Divides the logits, and nothing else may change them. With 0, take the likeliest.
        """
        distinct = dict.fromkeys(map(tuple, prompts))
        batch = _Batch(actor.transformer, list(distinct), share=actor.scorer.attends_freely)
        place = {prompt: index for index, prompt in enumerate(distinct)}
        #: For each unfinished reply, its row of the batch.
        going = {row: place[tuple(prompt)] for row, prompt in enumerate(prompts)}
        replies: list[Tokens] = [[] for _ in prompts]
        while True:
            tokens = _choose(batch.logits, list(going.values()), temperature)
            branches: dict[tuple[int, int], int] = {}
            for (row, parent), token in zip(list(going.items()), tokens, strict=True):
                replies[row].append(token)
                if token in actor.end_tokens or len(replies[row]) == actor.max_new_tokens:
                    del going[row]
                else:
                    going[row] = branches.setdefault((parent, token), len(branches))
            if not going:
                return replies
            batch.keep([parent for parent, _ in branches])
            batch.extend([[token] for _, token in branches])


class _Batch:
    """Sequences that a model has read, and the `[rows, vocabulary]` logits of what follows them."""

    logits: Tensor

    def __init__(self, model: Any, prompts: Sequence[tuple[int, ...]], *, share: bool) -> None:
        self._model, self._cache = model, None
        # The first and the last in sorted order have no more in common than all have.
        shared = min(common_length(min(prompts), max(prompts)), min(map(len, prompts)) - 1)
        self._mask = torch.ones(len(prompts), 0, dtype=torch.long, device=model.device)
        if share and shared and len(prompts) > 1:
            self._mask = self._mask[:1]
            self.extend([prompts[0][:shared]])
            self.keep([0] * len(prompts))
            prompts = [prompt[shared:] for prompt in prompts]
        self.extend(prompts)

    def keep(self, rows: list[int]) -> None:
        """Go on with these rows, each as often as it is named."""
        if self._cache is not None and rows != list(range(len(self._mask))):
            index = torch.tensor(rows, device=self._mask.device)
            self._cache.reorder_cache(index)
            self._mask = self._mask[index]

    def extend(self, tokens: Sequence[Sequence[int]]) -> None:
        """Read further tokens of each row. Those of the shorter rows are padded on the left."""
        width = max(map(len, tokens))
        ids = self._mask.new_tensor([[PADDING] * (width - len(own)) + list(own) for own in tokens])
        self._mask = torch.cat([self._mask, ids != PADDING], 1)
        outputs = self._model(
            input_ids=ids.clamp(min=0),
            attention_mask=self._mask,
            position_ids=(self._mask.cumsum(1) - 1).clamp(min=0)[:, -width:],
            cache=self._cache,
            use_cache=True,
            logits_to_keep=1,
        )
        self._cache, self.logits = outputs.cache, outputs.logits[:, -1].float()


def _choose(logits: Tensor, rows: list[int], temperature: float) -> Tokens:
    """A token for each of `rows`, which may name a row of the logits several times."""
    if not temperature:
        return logits.argmax(-1)[rows].tolist()
    if torch.are_deterministic_algorithms_enabled():  # torch then refuses `cumsum` of floats on CUDA.
        logits = logits.cpu()
    # One random number for each row, where `multinomial` would draw one for each token of the vocabulary.
    below = (logits / temperature).softmax(-1).cumsum(-1)[rows]
    drawn = (1 - torch.rand_like(below[:, -1:])) * below[:, -1:]
    return torch.searchsorted(below, drawn)[:, 0].clamp(max=logits.shape[1] - 1).tolist()
