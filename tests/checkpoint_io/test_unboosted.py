"""CheckpointIO on models and optimizers that the script has distributed itself."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe, ScheduleLoopedBFS
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from booster import Booster, CheckpointError, CheckpointManager, read_tensors
from booster.checkpoint_io import CheckpointIO
from tests.ranks import run
from tests.training import assert_same, rank, values_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning:booster")

BATCH = torch.randn(8, 6, generator=torch.Generator().manual_seed(0))


class Layers(nn.Module):
    """Its width of 10 does not divide among four ranks."""

    def __init__(self, seed=0, keep=range(4)):
        super().__init__()
        torch.manual_seed(seed)
        layers = [nn.Sequential(nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 6)) for _ in range(4)]
        self.layers = nn.ModuleDict({str(number): layers[number] for number in keep})

    def forward(self, x):
        for layer in self.layers.values():
            x = layer(x)
        return x


def loss_of(output, _=None):
    return output.square().mean()


class Job:
    """Every rank trains on the same batch, so all layouts take the same steps."""

    def __init__(self, model, optimizer=None, run_pass=None, parameters=None):
        self.optimizer = optimizer or torch.optim.AdamW(parameters or model.parameters(), 0.01)
        self.model, self.run_pass = model, run_pass or (lambda: loss_of(model(BATCH)).backward())
        self.state = {"model": model, "optimizer": self.optimizer}

    def train(self, steps):
        for _ in range(steps):
            self.run_pass()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self


def sharded(model, mesh=None):
    for unit in (*model.layers.values(), model):
        fully_shard(unit, mesh=mesh or init_device_mesh("cpu", (dist.get_world_size(),)))
    return model


def grid():
    return init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("outer", "inner"))


def split(model, mesh):
    for layer in model.layers.values():
        parallelize_module(layer, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return model


def recomputed(seed):
    apply_activation_checkpointing(model := Layers(seed), check_fn=lambda each: isinstance(each, nn.Linear))
    return Job(DistributedDataParallel(torch.compile(model, backend="eager")))


def zero_redundancy(seed):
    model = DistributedDataParallel(Layers(seed))
    return Job(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01))


def pipeline(seed, shares, mesh=None):
    """`shares` has the layers of each stage. The stages are dealt to two ranks in turn."""
    group = mesh and mesh.get_group("inner")
    place = dist.get_rank(group)
    parts = {number: Layers(seed, keep) for number, keep in enumerate(shares) if number % 2 == place}
    parts = {number: sharded(part, mesh["outer"]) if mesh else part for number, part in parts.items()}
    stages = [
        PipelineStage(part, number, len(shares), torch.device("cpu"), group=group) for number, part in parts.items()
    ]
    schedule = (
        ScheduleLoopedBFS(stages, 2, loss_of) if len(stages) > 1 else ScheduleGPipe(stages[0], 2, loss_fn=loss_of)
    )

    def run_pass():
        schedule.step(BATCH) if place == 0 else schedule.step(target=BATCH)

    model = schedule if len(stages) > 1 else parts[place]
    return Job(model, None, run_pass, [parameter for part in parts.values() for parameter in part.parameters()])


def accelerated(seed):
    from accelerate import Accelerator

    model = Layers(seed)
    return Job(*Accelerator(cpu=True).prepare(model, torch.optim.AdamW(model.parameters(), 0.01)))


LAYOUTS = {
    "replicas": (2, lambda seed: Job(Layers(seed))),
    "ddp": (2, lambda seed: Job(DistributedDataParallel(Layers(seed)))),
    "recomputed": (2, recomputed),
    "accelerate": (2, accelerated),
    "zero_redundancy": (3, zero_redundancy),
    "fsdp": (3, lambda seed: Job(sharded(Layers(seed)))),
    "hsdp": (4, lambda seed: Job(sharded(Layers(seed), grid()))),
    "tp": (2, lambda seed: Job(split(Layers(seed), grid()["inner"]))),
    "fsdp_over_tp": (4, lambda seed: Job(sharded(split(Layers(seed), (mesh := grid())["inner"]), mesh["outer"]))),
    "pipeline": (2, lambda seed: pipeline(seed, [[0], [1, 2, 3]])),
    "looped_pipeline": (2, lambda seed: pipeline(seed, [[0], [1], [2], [3]])),
    "pipeline_of_fsdp": (4, lambda seed: pipeline(seed, [[0, 1], [2, 3]], grid())),
}


def load_train_and_save(layout, folder):
    job, io = LAYOUTS[layout][1](1), CheckpointIO()
    io.load_checkpoint(folder / "plain", job.state)
    io.save_checkpoint(folder / "untouched", job.state)
    job.train(2)
    with CheckpointManager(io, folder / "run", job.state) as manager:
        manager.save(4)
    io.save_checkpoint(folder / "straight", job.train(1).state)
    job = LAYOUTS[layout][1](2)
    with CheckpointManager(io, folder / "run", job.state) as manager:
        assert manager.resume() == 4
    io.save_checkpoint(folder / "resumed", job.train(1).state)


def loaded_values(path, booster=None):
    job = Job(Layers(3))
    model, optimizer, *_ = booster.boost(job.model, job.optimizer) if booster else (job.model, job.optimizer)
    (booster or CheckpointIO()).load_checkpoint(path, {"model": model, "optimizer": optimizer})
    return values_of(model, optimizer)


def values_under(plugin, path):
    return loaded_values(path, Booster("cpu", plugin=plugin))


@pytest.mark.slow_except("^(ddp|zero_redundancy|fsdp_over_tp|looped_pipeline)$")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_run_moves_from_plain_torch_to_a_layout_and_on_to_a_plugin(tmp_path, layout):
    plain = Job(Layers()).train(2)
    CheckpointIO().save_checkpoint(tmp_path / "plain", plain.state)
    run(LAYOUTS[layout][0], load_train_and_save, layout, tmp_path)
    assert_same(loaded_values(tmp_path / "untouched"), values_of(plain.model, plain.optimizer))
    straight = loaded_values(tmp_path / "straight")
    assert_same(straight, values_of(plain.train(3).model, plain.optimizer), 1e-4)
    assert_same(loaded_values(tmp_path / "resumed"), straight)
    assert_same(run(2, values_under, "zero3", tmp_path / "straight")[0], straight)


def separate_calls(folder):
    job, io = Job(sharded(Layers())).train(1), CheckpointIO()
    with pytest.raises(CheckpointError, match="names are unknown"):
        io.save_optimizer(job.optimizer, folder / "optimizer", shard=True)
    io.save_model(job.model, folder / "model", shard=True)
    io.save_optimizer(job.optimizer, folder / "optimizer", shard=True)
    model = DistributedDataParallel(Layers(1))
    named = torch.optim.AdamW(model.named_parameters())
    CheckpointIO().load_optimizer(named, folder / "optimizer")
    assert_same(values_of(model.module, named)["state"], values_of(job.model, job.optimizer)["state"])


def test_an_optimizer_alone_takes_its_names_from_an_earlier_model_or_its_own(tmp_path):
    run(2, separate_calls, tmp_path)


def halves(folder):
    groups = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
    half = rank() % 2
    mesh = dist.DeviceMesh.from_group(groups[half], "cpu")
    io, job = CheckpointIO(process_group=groups[half]), Job(sharded(Layers(half), mesh))
    with CheckpointManager(io, folder / str(half), job.state, every_steps=1) as manager:
        for step in range(1, 2 + half):  # The two halves do not keep step with each other.
            job.train(1)
            manager.maybe_save(step)
        assert manager.resume() == 1 + half
    with pytest.raises(CheckpointError, match=r"'layers\.0\.0\.weight' has other values on rank 1"):
        CheckpointIO().save_checkpoint(folder / "both", job.state)
    return values_of(job.model, job.optimizer)


def test_two_process_groups_keep_their_own_runs(tmp_path):
    values = run(4, halves, tmp_path)
    assert_same(loaded_values(tmp_path / "0/step-000000001"), values[0])
    assert_same(loaded_values(tmp_path / "1/step-000000002"), values[1])


def refusals(folder):
    io = CheckpointIO()
    renumbered = nn.Sequential(*Layers(keep=[2 * rank(), 2 * rank() + 1]).layers.values())
    with pytest.raises(CheckpointError, match=r"'0\.0\.weight' has other values on rank 1.*whole model"):
        io.save_model(renumbered, folder / "model", shard=True)
    flattened = FullyShardedDataParallel(Layers(), device_id=torch.device("cpu"))
    with pytest.raises(CheckpointError, match="FSDP1"):
        io.save_model(flattened, folder / "model", shard=True)
    with pytest.raises(CheckpointError, match="FSDP1"):
        CheckpointManager(io, folder / "run", {"model": flattened})
    (stage := Layers(keep=[rank()])).register_buffer("count", torch.tensor(rank()))
    with pytest.warns(UserWarning, match="their own buffer 'count'") if rank() == 0 else nullcontext():
        io.save_model(stage, folder / "stages.safetensors")


def test_what_would_lose_weights_is_refused(tmp_path):
    run(2, refusals, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["stages.safetensors"]
    assert_same(
        read_tensors(tmp_path / "stages.safetensors"), Layers(keep=[0, 1]).state_dict() | {"count": torch.tensor(0)}
    )
