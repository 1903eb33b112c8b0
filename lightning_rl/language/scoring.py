"""The log-probabilities of replies, without ever holding the logits of all their tokens."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lightning_rl.language.packing import pack
from lightning_rl.language.tokens import Tokens

#: A piece holds at most about this many logits for each row.
_LOGITS_PER_ROW = 1 << 21


class Scorer:
    """Knows how one model may be run. It is given that model, or a copy, with each call.

    Args:
        model: A causal model of transformers, in evaluation mode.
        longest: The most tokens of a prompt and its reply.
        longest_reply: The most of a reply.

    Attributes:
        attends_freely: Whether a mask and position ids say all about which tokens see which. That is not so
            with recurrent layers, a sliding window or ALiBi.
        pieces: In how many the logits are made. It does not depend on the data, so that all ranks call a
            sharded output layer equally often.
    """

    def __init__(self, model: Any, longest: int, longest_reply: int) -> None:
        from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

        self.attends_freely = model.is_backend_compatible() and all(
            type(layer) is DynamicLayer
            or (type(layer) is DynamicSlidingWindowLayer and layer.get_max_length() >= longest)
            for layer in DynamicCache(config=model.config).layers
        )
        self._has_plain_head = _has_plain_head(model)
        vocabulary = model.config.get_text_config(decoder=True).vocab_size
        self.pieces = math.ceil(longest_reply * vocabulary / _LOGITS_PER_ROW)

    def __call__(
        self, model: Any, prompts: Sequence[Tokens], replies: Sequence[Tokens], temperature: float
    ) -> tuple[Tensor, Tensor]:
        """For the tokens of all replies in turn: log-probabilities, and entropies without a gradient."""
        rows, device = list(zip(prompts, replies, strict=True)), model.device
        packed = pack([prompt + reply[:-1] for prompt, reply in rows], device, branch=self.attends_freely)
        before = [
            place
            for path, (prompt, reply) in zip(packed.paths, rows, strict=True)
            for place in path[len(prompt) - 1 :][: len(reply)]
        ]
        tokens = torch.tensor([token for reply in replies for token in reply], device=device).long()
        places, which = torch.tensor(before, device=device).long().unique(return_inverse=True)
        inputs = {"input_ids": packed.ids, "position_ids": packed.positions, "use_cache": False}
        # Without a mask, transformers would take the positions of the padding for further sequences.
        mask = packed.attention_mask(torch.promote_types(model.dtype, torch.float32))
        inputs["attention_mask"] = torch.ones_like(packed.ids) if mask is None else mask
        if self._has_plain_head:
            head, states = model.get_output_embeddings(), model.base_model(**inputs)[0].flatten(0, 1)[places]
        else:
            head, states = nn.Identity(), model(**inputs).logits.flatten(0, 1)[places]

        def score(states: Tensor, which: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
            logits = head(states)
            log_probs = (
                logits.to(torch.promote_types(logits.dtype, torch.float32)) / temperature
            ).log_softmax(-1)
            with torch.no_grad():
                entropy = -(log_probs.exp() * log_probs).nansum(-1)
            return log_probs[which, tokens], entropy[which]

        if self.pieces == 1:
            return score(states, which, tokens)
        results, taken, start = [], [], 0
        for piece in states.tensor_split(self.pieces):
            own = ((which >= start) & (which < start + len(piece))).nonzero()[:, 0]
            # The backward pass makes the logits again, a piece at a time.
            results.append(checkpoint(score, piece, which[own] - start, tokens[own], use_reentrant=False))
            taken.append(own)
            start += len(piece)
        order = torch.cat(taken).argsort()
        log_probs, entropies = (torch.cat(parts)[order] for parts in zip(*results, strict=True))
        return log_probs, entropies


@torch.no_grad()
def _has_plain_head(model: Any) -> bool:
    """Whether the logits are just the output layer's result for the last states, neither scaled nor capped.

    The answer must not depend on the weights, which on most ranks of a sharded model mean nothing yet.
    """
    addresses: dict[str, int] = {}

    def note_states(_: nn.Module, __: object, outputs: Sequence[Tensor]) -> None:
        addresses["states"] = outputs[0].data_ptr()

    def replace_logits(_: nn.Module, inputs: Sequence[Tensor], logits: Tensor) -> Tensor:
        addresses["read"] = inputs[0].data_ptr()
        return torch.full_like(logits, 100)

    with (
        model.base_model.register_forward_hook(note_states),
        model.get_output_embeddings().register_forward_hook(replace_logits),
    ):
        logits = model(input_ids=torch.arange(2)[None], use_cache=False).logits
    return bool((logits == 100).all()) and addresses.get("states") == addresses["read"]
