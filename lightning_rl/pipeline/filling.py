"""Taking a dataset through the postproc at the start of a run, unless a checkpoint's replay holds it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence

import torch

from lightning_rl.buffers.base import Buffer
from lightning_rl.buffers.dataset import MixedBuffer
from lightning_rl.buffers.decoding import decoded
from lightning_rl.checkpoint.migrations import UNKNOWN
from lightning_rl.core.aliases import StateDict
from lightning_rl.core.fields import VALID, Fields
from lightning_rl.core.ranks import Ranks
from lightning_rl.core.seeds import derive, isolated
from lightning_rl.datasets.dealing import chunks
from lightning_rl.datasets.pieces import Selection
from lightning_rl.envs.layout import Layout
from lightning_rl.errors import ConfigError
from lightning_rl.pipeline.config import DataConfig
from lightning_rl.pipeline.resuming import names_dataset
from lightning_rl.pipeline.view import Intake
from lightning_rl.specs import Key

_WAY_OUT = "go on from a file without replay, such as best.ckpt."


@dataclasses.dataclass
class Filling:
    """Gives a dataset's rows to one rank's buffer.

    Attributes:
        dataset: The rows to learn from, if there are any, until `run` lets them go.
        buffer: The run's. If it is a `MixedBuffer`, the rows go to its own buffer for them.
        fingerprint: By which checkpoints know the dataset.
    """

    dataset: Selection | None
    buffer: Buffer
    settings: DataConfig
    layout: Layout
    intake: Intake
    ranks: Ranks

    def __post_init__(self) -> None:
        self.fingerprint = self.dataset and self.dataset.fingerprint
        self._apart = self.buffer.dataset if isinstance(self.buffer, MixedBuffer) else None

    def adopt(self, saved: Sequence[StateDict]) -> None:
        """Fit each rank's saved replay to the dataset, or refuse one that it does not hold or name."""
        dataset, theirs, is_named = self.dataset, saved[0]["dataset"], names_dataset(saved[0])
        if dataset is None:
            if is_named:
                raise ConfigError(
                    f"dataset is not in the checkpoint, which only names it. Give it, or {_WAY_OUT}"
                )
            self.fingerprint = None if theirs == UNKNOWN else theirs
            return
        if theirs != UNKNOWN and not dataset.has_fingerprint(theirs):
            cause = "dataset, columns and held_out give other rows than those in the checkpoint's replay"
            if is_named:
                cause = (
                    f"dataset: {dataset.dataset.path or 'it'} has changed since the checkpoint was saved, or "
                    "columns and held_out now give other rows of it"
                )
            raise ConfigError(f"{cause}. Keep the old ones, or {_WAY_OUT}")
        if self._apart is not None and not is_named:
            if sum(int(own["buffer"]["head"].sum()) for own in saved) != len(dataset):
                raise ConfigError(
                    "dataset_share is new, but the checkpoint's replay has the dataset's rows among "
                    f"collected ones. Leave it unset, or {_WAY_OUT}"
                )
            for own in saved:  # Replay holds nothing else, so it starts empty.
                own["buffer"]["head"] = own["buffer"]["tail"]

    def run(self, ingest: Callable[[Fields, str, Buffer], int], saved: StateDict | None) -> int:
        """Give `ingest` each chunk, and return the rows of all ranks. `saved` is any rank's state."""
        dataset, self.dataset, has_replay = self.dataset, None, bool(saved and saved["buffer"])
        if dataset is None or (has_replay and self._apart is None):
            return 0
        is_known = has_replay or dataset.is_learnt or (saved and dataset.has_fingerprint(saved["dataset"]))
        seed = derive(self.settings.seed, "prefill", self.ranks.rank)
        unobserved = self.intake.unobserved() if is_known else contextlib.nullcontext()
        images = dataset.dataset.images
        left_out = [*images.shapes] if images and self._apart is not None else []
        with isolated(seed, torch.device("cpu")), unobserved, _without(left_out, self.layout):
            for fields in self._chunks(dataset, left_out):
                ingest(fields, "The dataset", self.buffer if self._apart is None else self._apart)
        return len(dataset)

    def _chunks(self, dataset: Selection, left_out: list[Key]) -> Iterator[Fields]:
        layout, images = self.layout, dataset.dataset.images
        size = layout.row_bytes(left_out)
        for fields in chunks(dataset, size, self.ranks, self.settings.num_envs, self.intake.chain.delay):
            for key, shape in layout.acted.items():  # No policy of ours acted here.
                fields[key] = torch.zeros(*fields[VALID].shape[:2], *shape, dtype=layout.floats)
            yield decoded(fields, images, with_next=True) if images and not left_out else fields


@contextlib.contextmanager
def _without(images: list[Key], layout: Layout) -> Iterator[None]:
    """Explains why chunks lack the keys of these images."""
    others = {name for key in layout.spec.observations if key not in images for name in key}
    try:
        yield
    except KeyError as error:
        # A TensorDict quotes the key that it lacks, and then lists those that it has.
        lack = str(error).partition(" with keys")[0]
        if any(f'"{name}"' in lack and name not in others for key in images for name in key):
            raise ConfigError(
                "postproc, or an extension's on_chunk, reads an image, and the dataset's stay in their files "
                "until they are sampled. Use an encoder, or on_minibatch."
            ) from error
        raise
