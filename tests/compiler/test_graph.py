"""What a compiled run on a GPU needs, as far as it can be seen without one."""

import gc
import sys

import pytest

from lightning_rl import RLError
from lightning_rl.compiler.graph import _without_collection, require_compiler


def test_a_gpu_needs_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(RLError, match="compile=True needs Triton"):
        require_compiler("cuda")


def test_collection_is_paused_and_then_as_it_was():
    with _without_collection():
        with _without_collection():
            assert not gc.isenabled()
        assert not gc.isenabled()
    assert gc.isenabled()
