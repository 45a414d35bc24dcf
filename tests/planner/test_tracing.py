"""A trace allocates what a real pass would, without memory."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from booster import plan
from booster.planner import phantoms, repeats
from booster.planner.gpu_kernels import GpuKernels
from booster.planner.optimizers import optimizer_cost
from booster.planner.recorder import Recorder
from tests.planner.peaks import decoder


def test_a_phantom_has_the_shapes_of_a_cpu_tensor_and_shares_storage_with_its_views():
    huge = phantoms.phantom_parameter((1 << 20, 1, 1 << 20), torch.float32, trained=True)
    assert isinstance(huge, nn.Parameter) and huge.device.type == "cpu"
    assert phantoms.storage_of(huge[3].t()) is phantoms.storage_of(huge)
    result = (huge * 2).squeeze_(1)
    assert result.shape == result.meta.shape == (1 << 20, 1 << 20) and result.sum().item() == 0


def test_positions_and_masks_keep_their_values_and_routers_spread_the_load():
    scores = phantoms.phantom_parameter((1 << 16, 4), torch.float32, trained=False)
    with Recorder():
        positions = torch.arange(1 << 16)
        assert (positions.diff() == 1).all() and scores[positions < 5].shape == (5, 4)
        assert scores.topk(2).indices.flatten().bincount().tolist() == [1 << 15] * 4
        assert isinstance(positions[:, None] >= positions, phantoms.Phantom)


def test_attention_keeps_no_scores_even_with_dropout():
    query = phantoms.phantom_parameter((1, 8, 1 << 16, 64), torch.bfloat16, trained=True)
    with GpuKernels(), Recorder() as recorder:
        output = F.scaled_dot_product_attention(query, query, query, dropout_p=0.1, is_causal=True)
    assert recorder.spans[0].forward.peak == output.nbytes + 8 * (1 << 16) * 4


@pytest.mark.parametrize(
    ("name", "cost"), {"adamw": (2, 1), "adamw-fused": (2, 0), "sgd": (0, 0), "sgd-momentum": (1, 0)}.items()
)
def test_an_optimizers_state_and_temporaries(name, cost):
    assert optimizer_cost(name) == cost


def test_tracing_a_few_blocks_gives_what_tracing_all_does(monkeypatch):
    config = decoder("qwen3", 64, 8, 256, layer_types=["full_attention"] * 2 + ["sliding_attention"] * 6)
    config.sliding_window = 16
    plugins = ["ddp:activation_checkpointing", "hybrid:pp_size=2"]
    options = {"devices": 2, "memory": "1GB", "batch_size": 2, "sequence_length": 64, "plugins": plugins}
    few = plan(config, **options).estimates
    monkeypatch.setattr(repeats, "_TRACED", 100)
    assert [each.peak for each in few] == pytest.approx([each.peak for each in plan(config, **options).estimates], 0.01)
