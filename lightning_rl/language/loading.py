"""A model's files, from a folder or the Hugging Face Hub, without running code that comes with them."""

import contextlib
import json
import os
import pathlib
import zlib
from collections.abc import Iterator
from typing import Any

import torch

from lightning_rl.checkpoint import limits
from lightning_rl.errors import ConfigError, require
from lightning_rl.networks.modes import keep_in_eval

#: Names the one model whose own code may run. As an argument, a checkpoint could set it.
TRUST = "LIGHTNING_RL_TRUST_REMOTE_CODE"
#: transformers loads the first of these that it finds.
_WEIGHTS = ["model.safetensors", "model.safetensors.index.json"]
_WEIGHTS += ["pytorch_model.bin", "pytorch_model.bin.index.json"]


class ModelFiles:
    """Reads a model's small files at once, and its weights when asked.

    Attributes:
        name: That on the Hub, or a folder's absolute path. A relative one could pass for a name on the Hub.
        revision: The commit that all files come from; None for a folder.
        config: The model's configuration.
        tokenizer: Its tokenizer.
        end_tokens: The ids at which its own files say that generation stops.
    """

    def __init__(self, name: str, revision: str | None) -> None:
        transformers = require("transformers", "language", "LanguageModel")
        self.name = name = _absolute(name)
        if (name.startswith(".") or os.path.isabs(name)) and not os.path.isdir(name):
            raise ConfigError(f"LanguageModel: there is no folder {name}. If it has moved, give actor again.")
        if revision and os.path.isdir(name):
            raise ConfigError(f"revision applies to a model on the Hub, and {name} is a folder.")
        if os.path.isfile(os.path.join(name, "adapter_config.json")):
            raise ConfigError(
                f"LanguageModel: {name} holds an adapter. Go on from its checkpoint with init_from, or merge "
                "it into its base with peft's merge_and_unload."
            )
        with self._reading():
            hub = transformers.utils
            path = hub.cached_file(name, "config.json", revision=revision)
            self._folder = pathlib.Path(path or name).parent
            self.revision = None if os.path.isdir(name) else hub.extract_commit_hash(path, None)
            is_trusted = _absolute(os.environ.get(TRUST, "")) == name
            self._options = {"revision": self.revision, "trust_remote_code": is_trusted}
            # A config could name an attention kernel, which would be downloaded and run.
            self.config = transformers.AutoConfig.from_pretrained(
                name, attn_implementation=None, **self._options
            )
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, **self._options)
            try:
                ends = transformers.GenerationConfig.from_pretrained(
                    name, revision=self.revision
                ).eos_token_id
            except OSError:  # The file is optional.
                ends = None
        if getattr(self.config, "quantization_config", None):
            raise ConfigError(f"LanguageModel: {name} is quantised. Name the model that it was made from.")
        ends = ends if isinstance(ends, list) else [ends]
        self.end_tokens = {*ends, self.tokenizer.eos_token_id} - {None}

    def model(self) -> Any:
        """The causal model in float32, and without dropout, which would change each probability."""
        transformers = require("transformers", "language", "LanguageModel")
        # These files hold the weights, so their size says nothing of a checkpoint's.
        with self._reading(), limits.lifted():
            model, found = transformers.AutoModelForCausalLM.from_pretrained(
                self.name, config=self.config, dtype=torch.float32, output_loading_info=True, **self._options
            )
        if missing := found["missing_keys"]:
            raise ConfigError(f"LanguageModel: {self.name} has no weights for {min(missing)}.")
        return keep_in_eval(model)

    def fingerprint(self) -> int:
        """After `model`: a number that tells its weights from retrained ones, by samples of their files."""
        checksum = 0
        for path in self._weight_files():
            size = path.stat().st_size
            with path.open("rb") as file:
                for start in range(0, size, 1 + size // 1024):
                    file.seek(start)
                    checksum = zlib.crc32(file.read(64), checksum)
        return checksum

    def _weight_files(self) -> list[pathlib.Path]:
        own = getattr(self.config, "transformers_weights", None)
        found = [
            self._folder / name for name in ([own] if own else _WEIGHTS) if (self._folder / name).is_file()
        ]
        if found and found[0].suffix == ".json":
            shards = json.loads(found[0].read_bytes())["weight_map"].values()
            return [self._folder / name for name in sorted({*shards})]
        return found[:1]

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            if "trust_remote_code" in str(error):
                raise ConfigError(
                    f"LanguageModel: {self.name} comes with code of its own, which was not run. If you trust "
                    f"it, set the environment variable {TRUST} to the model's name."
                ) from error
            cause = str(error).strip().partition("\n")[0][:300]
            raise ConfigError(f"LanguageModel: cannot load {self.name}: {cause}") from error


def _absolute(name: str) -> str:
    return os.path.abspath(name) if os.path.isdir(name) else name
