"""Expert parallelism."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from booster import Booster, CheckpointError
from tests.ranks import run
from tests.splitting import POLICY, assert_matches_plain, job, stored_values, train_and_save
from tests.training import assert_same, rank, values_of

EXPERTS = replace(POLICY, experts="blocks.*.experts")


@pytest.mark.slow_except("2-.-adamw")
@pytest.mark.parametrize("kind", ["sgd", "adamw"])
@pytest.mark.parametrize(("ep_size", "ranks"), [(2, 2), (4, 4), (2, 4)])
def test_experts_with_and_without_replicas(tmp_path, ep_size, ranks, kind):
    assert_matches_plain(tmp_path, ranks, f"moe:ep_size={ep_size}", "mixtral", kind, options={"max_norm": 0.1})


@pytest.mark.slow_except("^zero_stage=1|^pp_size=2-4|^tp_size")
@pytest.mark.parametrize(
    ("options", "ranks", "name"),
    [
        ("zero_stage=1", 4, "qwen2_moe"),
        ("zero_stage=2,num_microbatches=2", 2, "qwen3_moe"),
        ("zero_stage=3,activation_checkpointing", 4, "mixtral"),
        ("pp_size=2", 4, "qwen2_moe"),
        ("tp_size=2", 4, "mixtral"),
        ("pp_size=2,zero_stage=3", 8, "mixtral"),
    ],
)
def test_combinations(tmp_path, options, ranks, name):
    assert_matches_plain(
        tmp_path, ranks, f"moe:ep_size=2,{options}", name, "adamw", batches=2, options={"max_norm": 0.1}
    )


@pytest.mark.slow_except("^-2")
@pytest.mark.parametrize("favourites", [None, 1])
@pytest.mark.parametrize(("options", "ranks"), [("", 2), ("zero_stage=3", 4), ("pp_size=2,zero_stage=1", 4)])
def test_a_users_experts_also_when_one_gets_every_token(tmp_path, options, ranks, favourites):
    plugin, policy = f"moe:ep_size=2,{options}", {"custom_policy": EXPERTS}
    assert_matches_plain(tmp_path, ranks, plugin, "own", "adamw", options=policy, experts=4, favourites=favourites)


def one_sided(plugin, folder):
    """Equal logits send every token to the same two experts, and nothing before them needs a gradient."""
    trained = job(plugin, "mixtral", "adamw", num_local_experts=8)
    for name, parameter in trained.model.named_parameters():
        parameter.requires_grad_("experts" in name)
        if name.endswith("gate.weight"):
            parameter.detach().zero_()
    trained.train(2)
    return trained.save(folder) if plugin else values_of(trained.model, trained.optimizer)


def test_a_rank_that_receives_no_tokens(tmp_path):
    run(4, one_sided, "moe:ep_size=4", tmp_path)
    assert_same(stored_values(tmp_path, "mixtral", "adamw", num_local_experts=8), one_sided(None, None), 1e-5)


@pytest.mark.parametrize("name", ["mixtral", "qwen2_moe"])
def test_the_auxiliary_loss_is_that_of_ddp_also_through_a_pipeline(tmp_path, name):
    def trained(ranks, plugin, on=True):
        folder = tmp_path / f"{ranks}{on}"
        losses = run(ranks, train_and_save, plugin, name, "sgd", folder, 1, output_router_logits=on)
        return torch.tensor(losses[:2]), stored_values(folder, name)

    expected = trained(2, "ddp")
    assert_same(trained(4, "moe:ep_size=2,pp_size=2,num_microbatches=1"), expected, 1e-5)
    assert (expected[0] - trained(2, "ddp", on=False)[0]).min() > 0.5


class Tutel(nn.Module):
    """Each rank builds its own experts, under the same keys."""

    def __init__(self, experts):
        super().__init__()
        self.dense = nn.Linear(3, 3)
        self.experts = nn.Parameter(torch.randn(experts, 3, 3))
        self.register_buffer("uses", torch.rand(experts))
        self._ddp_params_and_buffers_to_ignore = ["experts", "uses"]

    def forward(self, x):
        return self.dense(x) @ self.experts


def rank_local(plugin, experts, folder, saving):
    torch.manual_seed(rank() + 10 * saving)
    model, booster = Tutel(experts), Booster("cpu", plugin=plugin)
    built = model.experts.detach().clone()
    model, optimizer, *_ = booster.boost(model, torch.optim.AdamW(model.parameters()))
    assert torch.equal(model.experts, built)
    state = {"model": model, "optimizer": optimizer}
    if saving:
        booster.backward(model(torch.randn(2, 3)).square().mean(), optimizer)
        optimizer.step()
        booster.save_checkpoint(folder, state)
    else:
        booster.load_checkpoint(folder, state)
    return torch.cat(
        [model.experts.flatten(1), optimizer.state[model.experts]["exp_avg"].flatten(1), model.uses[:, None]], 1
    ).detach()


def too_few(folder):
    with pytest.raises(CheckpointError, match=r"'experts' is \[4, 3, 3\] in the checkpoint and \[2, 3, 3\]"):
        rank_local("moe", 1, folder, False)
    with pytest.raises(ValueError, match="Use the plugin 'moe'"):
        rank_local("ddp", 2, folder, False)


@pytest.mark.parametrize("plugin", ["moe", "moe:ep_size=2,zero_stage=1", "moe:zero_stage=3"])
def test_rank_local_experts_are_all_saved(tmp_path, plugin):
    saved = torch.cat(run(2, rank_local, plugin, 2, tmp_path, True))
    assert len(saved.unique()) == saved.numel()
    stored = [key for file in (tmp_path / "modeling").glob("*.safetensors") for key in load_file(file)]
    assert sorted(stored) == ["dense.bias", "dense.weight", "experts", "uses"]
    for ranks in (1, 4):
        assert_same(torch.cat(run(ranks, rank_local, "moe", 4 // ranks, tmp_path, False)), saved)
    run(2, too_few, tmp_path)


def refusals():
    for words, plugin, name, arguments in [
        ("does not divide the 2 data-parallel ranks", "ep_size=4", "mixtral", {}),
        ("the 3 experts.*ep_size of 1, 3", "ep_size=2", "mixtral", {"num_local_experts": 3}),
        (r"Policy\(experts", "ep_size=2", "llama", {}),
        ("is a bare list", "ep_size=2", "own", {"options": {"custom_policy": replace(POLICY, experts="blocks")}}),
    ]:
        with pytest.raises(ValueError, match=words):
            job(f"moe:{plugin}", name, **arguments)


def test_what_cannot_work_is_refused():
    run(2, refusals)


def generate():
    return job("moe:ep_size=2", "mixtral").model.generate(
        torch.tensor([[3]]), max_new_tokens=2 + rank(), eos_token_id=None
    )


def test_ranks_may_finish_generating_at_different_times():
    assert [tokens.shape[1] for tokens in run(2, generate)] == [3, 4]
