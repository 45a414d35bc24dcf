"""Optimizers that need each matrix whole, on sharded weights."""

import pytest
import torch
from safetensors.torch import save_file

from booster import Booster, read_tensors
from booster.plugins.whole_tensors import exchange
from tests.ranks import run
from tests.splitting import MODELS, Job
from tests.training import assert_same


def is_matrix(name, parameter):
    return parameter.ndim == 2 and not any(word in name for word in ("embed", "wte", "wpe"))


class Flagged(torch.optim.Optimizer):
    """One optimizer for all: a flag in the state chooses the update, and the group counts the steps."""

    def __init__(self, model):
        first, *others = model.parameters()
        super().__init__([{"params": [first, *others[1:]]}, {"params": others[:1]}], {"lr": 0.01, "step": 0})
        for name, parameter in model.named_parameters():
            self.state[parameter]["whole"] = parameter.ndim > 1 and "embed" not in name

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["step"] += 1
            for parameter in (p for p in group["params"] if p.grad is not None):
                state = self.state[parameter]
                average = state.setdefault("average", torch.zeros_like(parameter)).lerp_(parameter.grad, 0.5)
                if state.get("whole"):
                    state["rows"] = average.norm(dim=-1, keepdim=True) + average.norm(dim=0).sum() + parameter.norm()
                    average = average / state["rows"]
                parameter.sub_(average * (group["lr"] / group["step"]))


def muon_and_adamw(model):
    named = dict(model.named_parameters())
    matrices = [p for name, p in named.items() if is_matrix(name, p)]
    others = [p for name, p in named.items() if not is_matrix(name, p)]
    return [torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(others, foreach=False)]


OPTIMIZERS = {
    "muon": muon_and_adamw,
    "adafactor": lambda model: [torch.optim.Adafactor(model.parameters())],
    "flagged": lambda model: [Flagged(model)],
}


def gradients_of(name, step):
    generator = torch.Generator().manual_seed(step)
    return {key: torch.randn(p.shape, generator=generator) for key, p in MODELS[name]().named_parameters()}


def start(plugin, name, kind, seed):
    torch.manual_seed(seed)
    model = MODELS[name]()
    optimizers, booster = OPTIMIZERS[kind](model), Booster("cpu", plugin=plugin)
    boosted = [booster.boost(model, optimizer)[:2] for optimizer in optimizers]
    return booster, boosted[0][0], {f"optimizer{number}": pair[1] for number, pair in enumerate(boosted)}


def legs(plugins, name, kind, folder, first):
    """Each plugin resumes the one before, and takes a step. A second model shards the given gradients."""
    exchange.ROUND_ELEMENTS = 500  # So that a step takes several rounds, some with several matrices.
    for step, plugin in enumerate(plugins, first):
        booster, model, optimizers = start(plugin, name, kind, step)
        if step:
            booster.load_checkpoint(folder / str(step - 1), {"model": model, **optimizers})
        carrier = booster.boost(MODELS[name]())[0]
        booster.load_model(carrier, folder / f"gradients{step}.safetensors", strict=False)
        for parameter, gradient in zip(model.parameters(), carrier.parameters(), strict=True):
            parameter.grad = gradient.detach().clone() if gradient.numel() else None
        for optimizer in optimizers.values():
            optimizer.step()
        booster.save_checkpoint(folder / str(step), {"model": model, **optimizers})


RELAYS = {
    ("gpt2", "muon"): {
        4: ["zero3", "hybrid:tp_size=2,zero_stage=3", "zero2:shard_size=2", "hybrid:tp_size=2,zero_stage=1"],
        2: ["hybrid:tp_size=2", "zero1", "zero3"],
    },
    ("llama", "adafactor"): {3: ["zero3", "ddp"], 4: ["hybrid:tp_size=2,pp_size=2", "hybrid:pp_size=2,zero_stage=2"]},
    ("mixtral", "flagged"): {4: ["moe:ep_size=2,zero_stage=3", "moe:ep_size=2,zero_stage=1", "zero3", "moe:ep_size=4"]},
}


@pytest.mark.slow_except("muon")
@pytest.mark.parametrize(("name", "kind"), RELAYS)
def test_given_equal_gradients_any_relay_of_layouts_is_one_process_to_the_bit(tmp_path, name, kind):
    gradients = [gradients_of(name, step) for step in range(sum(map(len, RELAYS[name, kind].values())))]
    booster, model, optimizers = start("single", name, kind, 0)
    for step, values in enumerate(gradients):
        save_file(values, tmp_path / f"gradients{step}.safetensors")
        for key, parameter in model.named_parameters():
            parameter.grad = values[key].clone()
        for optimizer in optimizers.values():
            optimizer.unwrap().step()
    booster.save_checkpoint(tmp_path / "expected", {"model": model, **optimizers})
    done = 0
    for ranks, plugins in RELAYS[name, kind].items():
        run(ranks, legs, plugins, name, kind, tmp_path, done)
        done += len(plugins)
    for part in ("model", *optimizers):
        actual, expected = (read_tensors(tmp_path / each, part=part) for each in (str(done - 1), "expected"))
        # AdamW's vectorised kernels round the last few elements of a shard in another way.
        exact = {key for key, value in expected.items() if kind != "muon" or is_matrix(key, value)}
        assert_same({key: actual[key] for key in exact}, {key: expected[key] for key in exact})
        assert_same(dict(actual), dict(expected), 1e-6)


def trained(plugin, folder):
    torch.manual_seed(0)
    model = MODELS["llama"]()
    job = Job("llama", None, model, torch.optim.Adafactor(model.parameters()))
    job.train(1)  # The state of this step is there before `boost`.
    if plugin is not None:
        job.booster = Booster("cpu", plugin=f"{plugin},max_norm=0.1")
        job.model, job.optimizer, *_ = job.booster.boost(model, job.optimizer)
    job.train(2, clip=0.1 if plugin is None else None)
    if plugin is None:
        return {key: value.detach() for key, value in model.named_parameters()}
    job.save(folder)
    return {
        key: p.numel()
        for key, p in MODELS["llama"]().named_parameters()
        if job.optimizer.state.get(job.model.unwrap().get_parameter(key))
    }


@pytest.mark.slow_except("zero3")
@pytest.mark.parametrize("plugin", ["zero3:activation_checkpointing", "hybrid:tp_size=2"])
def test_real_steps_with_earlier_state_and_balanced_owners(tmp_path, plugin):
    first, second = run(2, trained, plugin, tmp_path)
    stored, expected = read_tensors(tmp_path, part="model"), trained(None, None)
    assert_same({key: stored[key] for key in expected}, expected, 1e-5)
    first, second = ({key: size for key, size in each.items() if "norm" not in key} for each in (first, second))
    assert first.keys().isdisjoint(second) and 0.8 < sum(first.values()) / sum(second.values()) < 1.25


def placement():
    _, model, optimizers = start("zero3", "llama", "flagged", 0)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizers["optimizer0"].step()
    state = optimizers["optimizer0"].state[model.unwrap().model.embed_tokens.weight]
    return len(state["average"].to_local()), [group["step"] for group in optimizers["optimizer0"].param_groups]


def test_what_is_elementwise_stays_sharded_and_counters_agree():
    assert run(2, placement) == [(17, [1, 1]), (16, [1, 1])]
