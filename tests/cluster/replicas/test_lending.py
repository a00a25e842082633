"""A gateway without weights must judge every base and adapter as one that has them."""

import asyncio
import pickle
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
import towers

from lorafleet.cluster.base_model import ServedModel
from lorafleet.cluster.errors import Unavailable
from lorafleet.cluster.replicas import lending
from lorafleet.cluster.replicas.lending import BaseOutline, BorrowedBase, Lenders, read_piece
from lorafleet.cluster.replicas.transport import ReplicaLost
from lorafleet.cluster.settings import Settings
from lorafleet.models.adapter.starts.finder import StartingPairs
from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.models.limits import LIMITS

SETTINGS = Settings(model="base")
QUANTIZED = sorted((Path(__file__).parents[2] / "fixtures").glob("*/model"))


def borrowed(folder, tmp_path, read=None):
    lender = BaseCheckpoint(folder)
    configs = tmp_path / "configs"
    shutil.copytree(folder, configs, ignore=shutil.ignore_patterns("*.safetensors"))
    outline = pickle.loads(pickle.dumps(BaseOutline.of(lender, None)))
    return BorrowedBase(configs, outline, read or partial(read_piece, lender))


def agreed_report(adapter, base, other):
    """The report on an adapter, which must be the same from the base's folder and from `other`."""
    settings = Settings(model=str(base))
    report = ServedModel.of(settings, other).inspect(adapter)
    assert report == ServedModel.open(settings, base).inspect(adapter)
    return report


def test_the_fingerprints_and_a_plain_lora_need_no_weights(base, new_adapter, tmp_path):
    other = borrowed(base, tmp_path, lambda name, _: pytest.fail(name))
    assert BaseOutline.of(other, None) == BaseOutline.of(BaseCheckpoint(base), None)
    assert "lora" in agreed_report(new_adapter(), base, other).features


@pytest.mark.parametrize("tied", [False, True])
def test_an_adapter_that_is_compared_with_the_base_gets_the_same_report(
    tmp_path, tied, monkeypatch
):
    monkeypatch.setattr(lending, "_PIECE_BYTES", 1001)
    base = tiny.make_base(tmp_path / "base", tie_word_embeddings=tied)
    folder = tiny.make_adapter(tmp_path / "a", base, use_dora=True, modules_to_save=tiny.TABLES)
    assert "dora" in agreed_report(folder, base, borrowed(base, tmp_path)).features


def test_starting_pairs_come_from_borrowed_weights(base, new_adapter, tmp_path):
    folder = new_adapter(init_lora_weights="pissa", target_modules=["down_proj"])
    other = borrowed(base, tmp_path)
    start, _ = agreed_report(folder, base, other).starts
    own = StartingPairs(BaseCheckpoint(base)).find(start)
    torch.testing.assert_close(StartingPairs(other).find(start), own)


def test_an_adapter_of_a_vision_tower_gets_the_same_report(tmp_path):
    base = towers.make_base(tmp_path / "base", "qwen2_vl")
    folder = towers.make_adapter(tmp_path / "a", base, use_dora=True)
    assert "dora" in agreed_report(folder, base, borrowed(base, tmp_path)).features


@pytest.mark.parametrize("folder", QUANTIZED, ids=lambda each: each.parent.name)
def test_a_quantized_bases_weights_arrive_unchanged(folder, tmp_path):
    own, other = BaseCheckpoint(folder), borrowed(folder, tmp_path)
    for module in own.site_map.modules.values():
        assert torch.equal(other.weight(module), own.weight(module))


def read_from(answers):
    """What a checker's thread gets from replicas that answer so, and then with None."""

    async def answer(*_):
        if isinstance(found := answers.pop(0) if answers else None, Exception):
            raise found
        return found

    async def read():
        lenders = Lenders(SimpleNamespace(link=lambda _: SimpleNamespace(call=answer)), SETTINGS)
        return await asyncio.to_thread(lenders.read_piece, "weight", 0)

    return asyncio.run(read())


def test_a_lost_replica_and_one_of_another_deployment_are_passed_over():
    assert read_from([ReplicaLost(), None, b"values"]) == b"values"


def test_without_a_lender_the_caller_is_told_to_try_again(monkeypatch):
    monkeypatch.setattr(LIMITS.process, "base_weights_seconds", 0.05)
    with pytest.raises(Unavailable, match="try again"):
        read_from([])
