"""The public surface, and the coordinator."""

import inspect
import time

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from booster import Booster, DistCoordinator
from tests.ranks import run

POSITIONAL = {
    "boost": "model optimizer criterion dataloader lr_scheduler",
    "backward": "loss optimizer",
    "no_sync": "model optimizer",
    "execute_pipeline": "data_iter model criterion optimizer return_loss return_outputs",
    "save_model": "model checkpoint shard gather_dtensor prefix size_per_shard use_safetensors use_async",
    "load_model": "model checkpoint strict low_cpu_mem_mode num_threads",
    "save_optimizer": "optimizer checkpoint shard gather_dtensor prefix size_per_shard use_async",
    "load_optimizer": "optimizer checkpoint low_cpu_mem_mode num_threads",
    "save_lr_scheduler": "lr_scheduler checkpoint",
    "load_lr_scheduler": "lr_scheduler checkpoint",
}


@pytest.mark.parametrize("method", POSITIONAL)
def test_parameters_keep_their_names_and_order(method):
    parameters = inspect.signature(getattr(Booster("cpu"), method)).parameters.values()
    assert [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD] == POSITIONAL[method].split()


def test_mistakes_in_calls():
    booster, model = Booster("cpu"), nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(TypeError, match="as its criterion"):
        booster.boost(model, optimizer, DataLoader([1]))
    with pytest.raises(TypeError, match="as its optimizer"):
        booster.boost(model, DataLoader([1]))
    wrapped, *_ = booster.boost(model, optimizer)
    with pytest.raises(TypeError, match=r"optimizer that boost\(\) returned"):
        booster.backward(wrapped(torch.ones(2)).sum(), optimizer)
    with pytest.raises(TypeError, match="iterator"):
        booster.execute_pipeline([torch.ones(2)], wrapped, lambda outputs, batch: outputs.sum())
    with pytest.raises(ValueError, match="another Booster"):
        Booster("cpu").boost(wrapped)
    with pytest.raises(ValueError, match="not a device"):
        Booster("gpu")
    with pytest.raises(ValueError, match="checkpoint_timeout"):
        Booster(checkpoint_timeout=0)


def test_wrappers_pass_for_what_they_wrap():
    model = nn.Linear(2, 3)
    optimizer = torch.optim.AdamW([model.weight])
    wrapped, wrapped_optimizer, *_ = Booster("cpu").boost(model, optimizer)
    assert wrapped.unwrap() is model and wrapped.out_features == 3
    assert list(wrapped.state_dict()) == list(dict(wrapped.named_parameters())) == ["weight", "bias"]
    assert not wrapped.eval().unwrap().training
    steps = []
    wrapped_optimizer.register_step_post_hook(lambda *_: steps.append(1))
    wrapped_optimizer.add_param_group({"params": [model.bias], "lr": 0.5})
    wrapped_optimizer.step()
    wrapped_optimizer.load_state_dict(wrapped_optimizer.state_dict())
    assert wrapped_optimizer.param_groups is optimizer.param_groups and len(optimizer.param_groups) == 2
    assert steps == [1] and "lr: 0.5" in repr(wrapped_optimizer)


def coordinate(folder):
    coordinator = DistCoordinator()
    with coordinator.priority_execution(executor_rank=1):
        if coordinator.rank == 1:
            time.sleep(0.2)
            (folder / "cache").touch()
        assert (folder / "cache").exists()
    coordinator.block_all()
    only = coordinator.on_master_only()(lambda: "ran")()
    return coordinator.rank, coordinator.world_size, coordinator.is_master(), coordinator.is_last_process(), only


def test_coordinator(tmp_path):
    assert run(2, coordinate, tmp_path) == [(0, 2, True, False, "ran"), (1, 2, False, True, None)]


def test_coordinator_without_a_job(capsys):
    coordinator = DistCoordinator()
    coordinator.block_all()
    coordinator.print_on_master("hello")
    assert (coordinator.world_size, coordinator.local_rank, capsys.readouterr().out) == (1, 0, "hello\n")
