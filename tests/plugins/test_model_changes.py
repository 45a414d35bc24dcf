"""A change to a model after `boost` trains as in plain PyTorch, or the error says to make it before."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from booster import Booster, read_tensors
from tests.ranks import run
from tests.training import DEEPSPEED, EVERY_ENGINE, assert_same, rank, start, values_of


def layer(model):
    return model.model.layers[0].mlp.up_proj


def new_head(model, optimizer):
    model.lm_head = nn.Linear(16, 32, bias=False)
    optimizer.add_param_group({"params": list(model.lm_head.parameters())})


def with_lora(model):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))


EDITS = {
    "new head": new_head,
    "new weight": lambda model, _: setattr(model.lm_head, "weight", nn.Parameter(torch.full((32, 16), 0.01))),
    "resize": lambda model, _: model.resize_token_embeddings(40, mean_resizing=False),
    "tie": lambda model, _: setattr(model.lm_head, "weight", model.model.embed_tokens.weight),
    "weight norm": lambda model, _: parametrizations.weight_norm(layer(model)),
    "double": lambda model, _: model.double(),
    "scale data": lambda model, _: layer(model).weight.data.mul_(0.5),
    "assign data": lambda model, _: setattr(layer(model).weight, "data", layer(model).weight.data * 0.5),
    "initialise": lambda model, _: nn.init.constant_(layer(model).weight, 0.02),
    "freeze": lambda model, _: layer(model).requires_grad_(False),
    "drop a layer": lambda model, _: model.model.layers.pop(1),
    "merge": lambda model, _: model.merge_and_unload(),
}


def train_with_edit(plugin, name, file):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=32, use_cache=False, **sizes))
    model = with_lora(model) if name == "merge" else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    booster = Booster("cpu", plugin=plugin) if plugin else None
    if booster:
        model, optimizer, *_ = booster.boost(model, optimizer)
    torch.manual_seed(1)
    EDITS[name](model, optimizer)
    for step in range(0 if name == "merge" else 2):
        ids = torch.randint(32, (4, 6), generator=torch.Generator().manual_seed(step))
        ids = ids[booster.plugin.dp_rank :: booster.plugin.dp_size] if booster else ids
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        logits = model(input_ids=torch.arange(6)[None]).logits
    if booster:
        booster.save_model(model, file)
    weights = read_tensors(file) if booster else model.state_dict()
    return logits, [value for key, value in sorted(weights.items()) if "mlp" in key]


def try_edits(plugin, names, folder):
    refused = set()
    for name in names:
        try:
            result = train_with_edit(plugin, name, folder / f"{name}.safetensors")
        except Exception as error:
            assert "before boost()" in str(error), name
            refused.add(name)
        else:
            assert_same(result, train_with_edit(None, name, None), 1e-5, name)
    return refused


REFUSED = {
    "ddp": {"resize"},
    "zero3": {"resize", "new weight", "tie", "weight norm", "assign data"},
    DEEPSPEED[1]: {"resize", "new head", "double"},
    DEEPSPEED[2]: {"resize", "new head", "new weight", "scale data", "assign data", "initialise", "merge", "double"},
    "hybrid:tp_size=2": {"resize", "new head", "new weight", "weight norm", "merge"},
}
NOT_TRIED = {
    DEEPSPEED[2]: {"weight norm"},  # torch itself fails on the empty weight, in the script's own call.
}


@pytest.mark.slow_except("zero3|stage=3")
@pytest.mark.parametrize("plugin", REFUSED)
def test_an_edit_works_or_is_refused(tmp_path, plugin):
    names = [name for name in EDITS if name not in NOT_TRIED.get(plugin, ())]
    assert run(2, try_edits, plugin, names, tmp_path) == [REFUSED[plugin]] * 2


def convert_late():
    trained = start("zero3").train(1)
    trained.model.double()
    with pytest.raises(RuntimeError, match=r"was converted to torch\.float64 after boost"):
        trained.train(1)


def test_an_engines_own_error_names_the_change():
    run(2, convert_late)


def save_after_a_lost_edit(folder):
    trained = start("zero3")
    weight = trained.model.embed.weight
    weight.data = weight.data * 2
    with pytest.warns(UserWarning, match="assigned to the `.data` of 'embed.weight'"):
        trained.booster.save_model(trained.model, folder / "model.safetensors")


def test_a_save_warns_of_a_lost_edit(tmp_path):
    run(2, save_after_a_lost_edit, tmp_path)


def clamp_data_under_bf16():
    trained = start(DEEPSPEED[1], "sgd", booster={"mixed_precision": "bf16"}).train(1)
    trained.model.embed.weight.data.clamp_(-0.25, 0.25)
    return trained.train(1).values()["weights"]["embed.weight"].abs().max()


def test_a_change_through_data_reaches_deepspeeds_master_weights():
    assert all(0.2 < largest < 0.3 for largest in run(2, clamp_data_under_bf16))


def train_compiled(plugin, precision=None):
    def build():
        model = start(None).model
        model.blocks[0] = torch.compile(model.blocks[0], backend="eager")
        return torch.compile(model, backend="eager")

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trained = start(plugin, "sgd", model=build, booster={"mixed_precision": precision}).train(2)
    with torch.no_grad():
        return trained.model(torch.arange(5)), any("torch.compile has no effect" in str(w.message) for w in caught)


@pytest.mark.slow_except("stage=3")
@pytest.mark.parametrize(("plugin", "precision"), [("ddp", None), (DEEPSPEED[1], "bf16"), (DEEPSPEED[2], None)])
def test_a_model_that_was_compiled_before_boost(plugin, precision):
    (expected, _), *_ = run(1, train_compiled, None)
    logits, warned = run(2, train_compiled, plugin, precision)[0]
    assert_same(logits, expected, 0.2 if precision else 1e-4)
    assert warned == (plugin == DEEPSPEED[2])


class Growing(nn.Linear):
    """Keeps a table as long as its longest input."""

    def __init__(self, persistent):
        super().__init__(1, 1)
        self.register_buffer("table", None, persistent=persistent)

    def forward(self, x):
        self.table = torch.arange(len(x)).cos()
        return super().forward(x * self.table[1])


def grow_buffers(plugin):
    def step(persistent, length):
        booster, model = Booster("cpu", plugin=plugin), Growing(persistent)
        model, optimizer, *_ = booster.boost(model, torch.optim.SGD(model.parameters()))
        booster.backward(model(torch.ones(length, 1)).sum(), optimizer)
        optimizer.step()
        return values_of(model)["weights"]

    assert "table" not in step(False, 2 + rank())
    assert len(step(True, 3)["table"]) == 3
    if "hybrid" not in plugin:  # It shares only the buffers that boost() saw.
        with pytest.raises(RuntimeError, match=r"'table' is \[2\].* on rank 0 and \[3\].* on rank 1.*persistent=False"):
            step(True, 2 + rank())


@pytest.mark.slow_except("ddp")
@pytest.mark.parametrize("plugin", [*EVERY_ENGINE[::3], "hybrid"])
def test_a_buffer_whose_size_differs_by_rank_is_named(plugin):
    run(2, grow_buffers, plugin)
