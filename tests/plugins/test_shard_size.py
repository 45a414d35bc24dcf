"""Sharding within groups of ranks, with replicas across the groups."""

import os

import pytest
import torch
from torch.distributed.fsdp import ShardingStrategy

from booster import Booster, plugins
from tests.ranks import run
from tests.splitting import assert_each_matches_plain, job
from tests.training import rank

GROUPS = {
    "plain": [
        ("zero3:shard_size=2", "llama", "sgd"),
        ("zero2:shard_size=2", "gpt2", "adamw"),
        ("gemini:shard_size=2,offload_disk_frac=0.5", "llama", "adamw"),
        ("zero1:shard_size=2", "llama", "adamw"),
    ],
    "hybrid": [
        ("hybrid:zero_stage=3,shard_size=2", "llama", "adamw"),
        ("hybrid:zero_stage=1,shard_size=2", "gpt2", "sgd"),
        ("hybrid:tp_size=2,zero_stage=2,shard_size=1", "llama", "sgd"),
        ("moe:ep_size=2,zero_stage=3,shard_size=2", "mixtral", "sgd"),
        ("zero3:shard_size=1", "llama", "adamw"),
    ],
}


@pytest.mark.slow_except("plain")
@pytest.mark.parametrize("group", GROUPS)
def test_it_trains_and_clips_as_one_process(tmp_path, group):
    assert_each_matches_plain(tmp_path, 4, GROUPS[group])


@pytest.mark.slow
def test_with_tensor_parallelism(tmp_path):
    assert_each_matches_plain(tmp_path, 8, [("hybrid:tp_size=2,zero_stage=3,shard_size=2", "llama", "sgd")])


def layouts():
    weight = job("zero3:shard_size=2", "llama").model.unwrap().model.embed_tokens.weight
    partitioned = job("zero1:shard_size=2", "llama", "adamw")
    partitioned.train(1)
    owned = sorted(name for name, p in partitioned.model.named_parameters() if partitioned.optimizer.state.get(p))
    with pytest.raises(ValueError, match=r"shard_size=3 does not divide the 4 ranks.*1, 2, 4"):
        Booster("cpu", plugin="zero3:shard_size=3")
    with pytest.raises(ValueError, match="shard_size=4 does not divide the 2 ranks"):
        Booster("cpu", plugin="hybrid:tp_size=2,zero_stage=3,shard_size=4")
    os.environ["LOCAL_WORLD_SIZE"] = "2"
    assert plugins.TorchFSDPPlugin(sharding_strategy=ShardingStrategy.HYBRID_SHARD).shard_size == 2
    assert plugins.LowLevelZeroPlugin(2, extra_dp_size=4).shard_size == 1
    assert plugins.GeminiPlugin(extra_dp_size=2).shard_size == 2
    with pytest.warns(UserWarning, match="extra_dp_size has no effect, as it does not divide"):
        assert plugins.GeminiPlugin(extra_dp_size=3).shard_size is None
    return rank(), weight.to_local().detach(), owned


def test_neighbours_shard_and_the_groups_are_replicas():
    _, shards, owned = zip(*run(4, layouts), strict=True)
    assert [len(shard) for shard in shards] == [17, 16, 17, 16] and torch.equal(shards[1], shards[3])
    assert owned[:2] == owned[2:] and owned[0] and owned[1] and set(owned[0]).isdisjoint(owned[1])
