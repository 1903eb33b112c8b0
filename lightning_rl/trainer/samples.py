"""A table of evaluation episodes for people to read, in the run's folder and in TensorBoard."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import fsspec
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_rl.trainer.reporting import run_directory


def log_samples(trainer: Trainer, stage: str, frames: int, rows: Sequence[Mapping[str, Any]]) -> None:
    """Add rows to samples.jsonl, and show them as `STAGE/samples`. Every rank must call this."""
    if not trainer.loggers or trainer.sanity_checking:
        return
    fs, path = fsspec.url_to_fs(os.path.join(run_directory(trainer), "samples.jsonl"))
    if not (trainer.is_global_zero and rows):
        return
    fs.makedirs(path.rpartition("/")[0], exist_ok=True)
    with fs.open(path, "a", encoding="utf-8", errors="backslashreplace") as file:
        for row in rows:
            file.write(json.dumps({"frames": frames, "stage": stage, **row}, ensure_ascii=False) + "\n")
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(map(_cell, row.values())) for row in rows)]
    for logger in trainer.loggers:
        if isinstance(logger, TensorBoardLogger):
            table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
            logger.experiment.add_text(f"{stage}/samples", table, frames)


def _cell(value: object) -> str:
    """A value as Markdown in which no character has a meaning. Each item of a list gets a line."""
    if isinstance(value, list):
        return "<br>".join(map(_cell, value))
    text = ": ".join(map(str, value.values())) if isinstance(value, Mapping) else str(value)
    return re.sub(r"[^a-zA-Z0-9 ]", lambda found: "<br>" if found[0] == "\n" else f"&#{ord(found[0])};", text)
