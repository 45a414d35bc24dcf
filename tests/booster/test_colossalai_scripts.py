"""What ColossalAI scripts use, without ColossalAI. tests/colossalai has the comparisons with the real one."""

import copy
import inspect
import logging
import os
import pickle
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffload, MixedPrecision
from torch.utils.data import DistributedSampler

import booster
from booster import Booster, CheckpointError, DistCoordinator, HybridAdam, LazyInitContext, plugins
from booster.plugins import colossalai_options
from tests.colossalai import script
from tests.ranks import run
from tests.splitting import job, stored_values
from tests.training import EVERY_ENGINE, assert_same, rank, start, values_of


def helpers(plugin, folder, first):
    trained = job(plugin, "mixtral", "adamw", seed=first)
    scheduler = torch.optim.lr_scheduler.ConstantLR(trained.optimizer, 1.0)
    objects = trained.booster, trained.model, trained.optimizer, scheduler
    if first:
        trained.step = script.load(str(folder / f"epoch-0_step-{first}"), *objects)
    trained.train(1)
    script.save(str(folder), *objects, 0, trained.step, DistCoordinator())


def test_their_checkpoint_helpers_work_under_every_plugin(tmp_path):
    names = [*EVERY_ENGINE[:-1], "gemini", "hybrid:tp_size=2", "hybrid:pp_size=2", "moe:ep_size=2"]
    for step, plugin in enumerate(names):
        run(2, helpers, plugin, tmp_path, step)
    reference = job(None, "mixtral", "adamw")
    reference.train(len(names))
    stored = stored_values(tmp_path / f"epoch-0_step-{len(names)}", "mixtral", "adamw")
    assert stored["groups"][0].pop("initial_lr") == 1e-2
    assert_same(stored, values_of(reference.model, reference.optimizer), 1e-5)


def test_options_work_warn_or_are_refused():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        plugins.TorchDDPPlugin(fp8_communication=False)
        plugins.LowLevelZeroPlugin(2, initial_scale=2**5, cpu_offload=True, overlap_communication=True)
        assert plugins.GeminiPlugin(enable_gradient_accumulation=True, tp_size=1, min_chunk_size_m=8).chunk_size_m == 8
        fsdp = plugins.TorchFSDPPlugin(mixed_precision=MixedPrecision(torch.bfloat16), cpu_offload=CPUOffload(True))
        assert (fsdp.precision, fsdp.cpu_offload) == (torch.bfloat16, True)
        plugins.HybridParallelPlugin(
            2, 2, sp_size=2, enable_sequence_parallelism=True, sequence_parallelism_mode="ring"
        )
        assert plugins.MoeHybridParallelPlugin(1, 1, 2, moe_dp_outside=True, sp_size=1).ep_size == 2
    with pytest.warns(UserWarning, match="enable_flash_attention has no effect"):
        plugins.get_plugin("hybrid:enable-flash-attention")
    for text in ("zero2:use_fp8", "gemini:tp_size=2", "zero1:communication_dtype=fp16", "hybrid:sp_size=2"):
        with pytest.raises(ValueError, match="is not supported"):
            plugins.get_plugin(text)


def test_every_option_is_in_the_docs():
    page = (Path(__file__).parents[2] / "docs/migrating.md").read_text()
    tables = (
        table for name, table in inspect.getmembers(colossalai_options) if name.isupper() and isinstance(table, dict)
    )
    assert [name for table in tables for name in table if f"`{name}`" not in page] == []


def test_hysteresis_and_the_bounds_of_the_loss_scale():
    options = "initial_scale=8", "hysteresis=2", "min_scale=4", "max_scale=8", "growth_interval=1"
    trained, scales = start("single", "sgd", *options, booster={"mixed_precision": "fp16"}), []
    for factor in [float("inf")] * 3 + [1e-3] * 2:
        trained.booster.backward(trained.model(trained.batch()[0]).mean() * factor, trained.optimizer)
        trained.optimizer.step(), trained.optimizer.zero_grad()
        scales.append(trained.optimizer.loss_scale)
    assert scales == [8, 4, 4, 8, 8]


def test_hybrid_adam_is_adamw_and_lazy_models_are_real():
    with pytest.warns(UserWarning, match="meta"), LazyInitContext(default_device="cpu"):
        assert not nn.Linear(2, 2).weight.is_meta
    ours = start("single", lambda groups: HybridAdam(model_params=groups, lr=1e-2, adamw_mode=True)).train(2)
    assert_same(values_of(ours.model), values_of(start(None).train(2).model))


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        (booster.LinearWarmupLR, {}, [1 / 3, 2 / 3, 1, 2 / 3, 1 / 3, 0, 0]),
        (booster.CosineAnnealingWarmupLR, {"eta_min": 0.2}, [0.5, 1, 1, 0.8, 0.4, 0.2]),
    ],
)
def test_schedulers_warm_up_and_resume(tmp_path, kind, options, expected):
    first, second = (kind(torch.optim.SGD(nn.Linear(1, 1).parameters(), 1.0), 5, 2, **options) for _ in range(2))
    before = script.rates(first, 3)
    Booster("cpu").save_lr_scheduler(first, tmp_path / "scheduler")
    Booster("cpu").load_lr_scheduler(second, tmp_path / "scheduler")
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    assert before + script.rates(second, len(expected) - 3) == pytest.approx(expected)
    with pytest.raises(ValueError, match="0 or more"):
        kind(first.optimizer, 5, -1)


def test_the_accelerator_and_the_base_of_data_parallel_plugins():
    accelerator = booster.get_accelerator()
    assert accelerator.get_current_device() == booster.get_current_device() == Booster().device
    assert accelerator.name == Booster().device.type and accelerator.max_memory_allocated() >= 0
    accelerator.synchronize(), accelerator.empty_cache()
    names = ("ddp", "zero2", "zero3", "gemini", "hybrid", "moe")
    assert [name for name in names if not isinstance(plugins.get_plugin(name), booster.DPPluginBase)] == [*names[-2:]]


def logs(folder):
    chatty = logging.getLogger("chatty")
    chatty.setLevel(logging.DEBUG)
    logger = booster.get_dist_logger()
    booster.disable_existing_loggers()
    assert chatty.level == logging.WARNING and booster.get_dist_logger() is logger
    logger.log_to_file(folder)
    logger.info("all"), logger.info("first", ranks=[0]), logger.warning("50% second", [1]), logger.debug("none")
    return [line.partition(": ")[2] for line in (folder / f"rank_{rank()}.log").read_text().splitlines()]


def test_the_logger_takes_ranks(tmp_path):
    assert run(2, logs, tmp_path) == [["all", "first"], ["all", "50% second"]]


def on_one_rank(folder):
    files, model = booster.GeneralCheckpointIO(), nn.Linear(2, 2)
    if rank() == 1:
        files.save_model(model, folder / "model", shard=True, use_async=True)
        files.synchronize()
    dist.barrier()
    files.load_model(model, folder / "model")
    with pytest.raises(CheckpointError, match="leave gaps"):
        files.save_model(start("zero3").model, folder / f"sharded {rank()}")
    return values_of(model)


def test_general_checkpoint_io_needs_no_other_rank(tmp_path):
    assert_same(*run(2, on_one_rank, tmp_path))


class StatefulSampler(DistributedSampler):
    """A sampler that skips what a resumed run has seen, as ColossalAI's applications have."""

    start_index = 0

    def __iter__(self):
        return iter(list(super().__iter__())[self.start_index :])

    def __len__(self):
        return self.num_samples - self.start_index

    def set_start_index(self, start_index):
        self.start_index = start_index


def own_sampler():
    loader = plugins.TorchDDPPlugin().prepare_dataloader(range(8), 1, distributed_sampler_cls=StatefulSampler)
    for sampler in (loader.sampler, copy.copy(loader.sampler), pickle.loads(pickle.dumps(loader)).sampler):
        assert isinstance(sampler, StatefulSampler)
    loader.sampler.set_start_index(start_index=2)
    return [int(batch) for batch in loader]


def test_a_loaders_sampler_is_of_the_given_class():
    assert run(2, own_sampler) == [[4, 6], [5, 7]]


def by_grad(plugin):
    trained = start(plugin, "sgd")
    outputs = trained.model(torch.arange(4))
    trained.optimizer.backward_by_grad(outputs, outputs / 9) if plugin else outputs.backward(outputs / 9)
    trained.optimizer.step()
    return values_of(trained.model)


def test_backward_by_grad():
    assert_same(by_grad("single"), by_grad(None), 1e-6)


def attributes():
    plugin = plugins.MoeHybridParallelPlugin(tp_size=1, pp_size=2, ep_size=2)
    groups = plugin.dp_group, plugin.tp_group, plugin.pp_group, plugin.ep_group, plugin.moe_dp_group
    Booster("cpu", plugin=plugin)
    dist.barrier()  # a rank that leaves at once would cut off those that are still connecting
    assert plugins.TorchDDPPlugin().stage_manager is None and plugin.dp_group is groups[0]
    return plugin.stage_manager.is_last_stage(), *map(dist.get_process_group_ranks, groups)


def test_stage_manager_and_groups():
    assert run(4, attributes)[2] == (True, [2, 3], [2], [0, 2], [2, 3], [2])


def relaunch(launcher, port):
    number = rank()
    DistCoordinator().block_all()
    DistCoordinator().destroy()
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "TORCHELASTIC_USE_AGENT_STORE"):
        del os.environ[name]
    with pytest.raises(RuntimeError, match="is not set"):
        launcher("127.0.0.1", port)
    os.environ.update(
        dict.fromkeys(["SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"], str(number))
    )
    os.environ.update(SLURM_NPROCS="2", OMPI_COMM_WORLD_SIZE="2")
    launcher("127.0.0.1", port, backend="nccl", seed=3)
    dist.all_reduce(total := torch.tensor(DistCoordinator().local_rank + 1))
    return int(total), torch.initial_seed()


@pytest.mark.parametrize("launcher", [booster.launch_from_slurm, booster.launch_from_openmpi])
def test_launchers(launcher, reserve_port):
    assert run(2, relaunch, launcher, reserve_port()) == [(3, 3)] * 2
