"""Whatever a script brings to `boost` or to a model ends up where its kernels need it."""

import copy
from collections import UserDict
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader

from booster import Booster, read_tensors
from tests.devices.jobs import boost_measured, needs_deepspeed, on_devices
from tests.training import DEEPSPEED, GEMINI, Run, assert_same, start, values_of, with_options

pytestmark = pytest.mark.gpu
OPTIMIZERS = {
    "adagrad": partial(torch.optim.Adagrad, lr=0.05, initial_accumulator_value=0.1),
    "fused": partial(torch.optim.AdamW, lr=0.01, fused=True),
    "nadam": partial(torch.optim.NAdam, lr=0.01),
}


def boosted_late(plugin, kind):
    """Two steps on the host, and two more after `boost`."""
    plain = start(None, OPTIMIZERS[kind], seed=-100 * torch.distributed.get_rank()).train(2)
    booster = Booster(plugin=with_options(plugin))
    model, optimizer = booster.boost(plain.model, plain.optimizer)[:2]
    return values_of(Run(booster, model, optimizer, plain.scheduler, step=2).train(2).model)


@pytest.mark.parametrize(
    "plugins",
    [
        pytest.param(["ddp", "zero3:cpu_offload"], id="common"),
        pytest.param(
            ["zero1", "zero3", "zero2:cpu_offload", GEMINI, "gemini:offload_optim_frac=1,offload_param_frac=0.5"],
            id="others",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            [DEEPSPEED[0], f"{DEEPSPEED[2]},offload_optimizer"],
            id="deepspeed",
            marks=[needs_deepspeed, pytest.mark.slow],
        ),
    ],
)
def test_state_from_before_boost_follows_its_parameter(plugins):
    cases = [partial(boosted_late, plugin, kind) for plugin in plugins for kind in OPTIMIZERS]
    expected = {kind: values_of(start(None, build).train(4).model) for kind, build in OPTIMIZERS.items()}
    for case, actual in zip(cases, on_devices(*cases), strict=True):
        assert_same(actual, expected[case.args[1]], 1e-4, str(case.args))


def with_outsider(plugin):
    """A parameter that is in no model, with a gradient and state from before `boost`."""
    torch.manual_seed(0)
    model, offset = nn.Linear(3, 3), nn.Parameter(torch.ones(3))
    optimizer = torch.optim.Adagrad([*model.parameters(), offset], lr=0.1)
    offset.grad = torch.ones(3)
    if plugin is not None:
        model, optimizer = Booster(plugin=plugin).boost(model, optimizer)[:2]
    for _ in range(2):
        (model(torch.eye(3)) + offset).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return offset.detach().cpu()


def with_sparse_embeddings(plugin, build):
    """The ranks look up different numbers of rows, some of them the same."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(40, 3, sparse=True))
    if build is not torch.optim.SparseAdam:
        model.append(nn.Linear(3, 2))
    optimizer, tokens, share = build(model.parameters(), lr=0.1), torch.arange(24).square() % 37, 1
    if plugin is not None:
        booster = Booster(plugin=plugin)
        model, optimizer = booster.boost(model, optimizer)[:2]
        share = booster.plugin.dp_size
        tokens = tokens.tensor_split(list(range(1, share)))[booster.plugin.dp_rank]
    for step in range(3):
        (model(tokens + step).square().sum() * share / 24).backward()
        assert next(model.parameters()).grad.is_sparse
        optimizer.step()
        optimizer.zero_grad()
    return values_of(model)


def test_outside_parameters_and_sparse_gradients_train_as_in_one_process():
    cases = [partial(with_outsider, plugin) for plugin in ("ddp", "zero1", "zero3", "gemini", "hybrid")]
    builds = torch.optim.SparseAdam, torch.optim.SGD
    cases += [partial(with_sparse_embeddings, plugin, build) for plugin in ("ddp", "zero1") for build in builds]
    for case, actual in zip(cases, on_devices(*cases), strict=True):
        assert_same(actual, case.func(None, *case.args[1:]), 1e-5, repr(case))


class Graph:
    """Like PyTorch Geometric's batches."""

    def __init__(self):
        self.values, self.sizes = torch.ones(2), torch.ones(1)

    def to(self, device):
        moved = copy.copy(self)
        moved.values = self.values.to(device)
        return moved


class MovesInPlace(Graph):
    def to(self, device):
        self.values = self.values.to(device)


@dataclass(frozen=True)
class Fields:
    values: torch.Tensor
    others: object = None


class Echo(nn.Linear):
    def forward(self, batch):
        return batch


def make_batch(_=None):
    packed = pack_sequence([torch.ones(2)])
    return Graph(), MovesInPlace(), Fields(torch.ones(2), [Graph()]), UserDict(graph=Graph()), packed, nn.Linear(1, 1)


def batches():
    booster = Booster(plugin="ddp")
    model, _, _, loader, _ = booster.boost(Echo(1, 1), dataloader=DataLoader(range(8), collate_fn=make_batch))
    for graph, in_place, fields, mapping, packed, module in (model(make_batch()), list(loader)[0]):  # noqa: RUF015
        moved = graph.values, in_place.values, fields.values, fields.others[0].values, mapping["graph"].values
        assert {tensor.device for tensor in (*moved, packed.data)} == {booster.device}
        assert graph.sizes.is_cpu and packed.batch_sizes.is_cpu and module.weight.is_cpu
    placed, settings = Fields(torch.ones(2, device=booster.device), torch.ones(1)), Fields(None)
    assert model(placed) is placed and model(settings) is settings


def test_batches_that_are_objects_move_to_the_device():
    on_devices(batches)


def mostly_frozen():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(256, 256).requires_grad_(False) for _ in range(16)), nn.Linear(256, 2))


def frozen_in_bf16(plugin, folder):
    booster, model, blank = Booster(None, "bf16", plugin), mostly_frozen(), mostly_frozen().to("meta")
    original, average = copy.deepcopy(model.state_dict()), copy.deepcopy(model).requires_grad_(False)
    model, optimizer, peak = boost_measured(booster, model, torch.optim.SGD(model[-1].parameters(), 0.1))
    assert peak < 0.6, peak
    booster.backward(model(torch.ones(256)).sum(), optimizer)
    optimizer.step()

    average = booster.boost(average)[0]
    booster.update_ema(average, model, 0.0)
    booster.save_checkpoint(folder / "first", {"model": model, "average": average})
    blank = booster.boost(blank, torch.optim.SGD(blank[-1].parameters(), 0.1))[0]
    booster.load_checkpoint(folder / "first", {"model": blank, "average": average})
    assert blank(torch.ones(256)).equal(model(torch.ones(256)))
    with torch.no_grad():
        blank.module[0].bias.data.fill_(2)
    booster.save_checkpoint(folder / "second", {"model": blank})

    saved = read_tensors(folder / "first", part="model")
    assert_same(saved, original | {name: saved[name] for name in ("16.weight", "16.bias")})
    assert_same(read_tensors(folder / "first", part="average"), saved, 1e-8)
    assert_same(read_tensors(folder / "second", part="model"), saved | {"0.bias": torch.full([256], 2.0)})


@needs_deepspeed
def test_deepspeed_keeps_only_bf16_on_the_device_and_saves_frozen_weights_as_they_came(tmp_path):
    on_devices(*(partial(frozen_in_bf16, plugin, tmp_path / plugin[-1]) for plugin in DEEPSPEED[:2]))
