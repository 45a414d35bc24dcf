"""What a script ties to its parameters and optimizer before `boost` goes on working, or the plugin objects."""

import warnings

import pytest
import torch
from torch import nn

from booster import Booster, read_tensors
from tests.ranks import run
from tests.training import DEEPSPEED, assert_same, rank

INPUTS = torch.randn(2, 4, 8, generator=torch.Generator().manual_seed(0))


class Scaled(torch.optim.Optimizer):
    """SGD with a rate that each parameter carries as an attribute."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                parameter.sub_(parameter.grad, alpha=0.1 * getattr(parameter, "lr_scale", 1))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 8))


def train(plugin, habit, folder):
    model, mask = network(), torch.arange(64)[:, None] % 2
    parameters = list(model.parameters())
    optimizer = Scaled(parameters)
    if habit == "hook":
        model[0].weight.register_hook(lambda grad: grad * mask)
        model[0].bias.register_hook(torch.zeros_like).remove()
    if habit == "attribute":
        model[2].weight.lr_scale = 5
    if habit == "step hook":
        optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_norm_(parameters, 0.01) is None or None)
    booster = Booster("cpu", plugin=plugin) if plugin else None
    if booster:
        model, optimizer, *_ = booster.boost(model, optimizer)
    if habit == "late hook":
        next(model.parameters()).register_hook(lambda grad: grad * mask)
    if habit == "load_state_dict":
        model.load_state_dict({name: value * 2 for name, value in network().state_dict().items()})
    for _ in range(2):
        outputs = model(INPUTS[rank()] if booster else INPUTS[0] if habit == "constant" else INPUTS)
        if not booster:
            outputs.square().mean().backward()
        elif habit == "constant" and rank() == 1:
            booster.backward(torch.tensor(0.0, requires_grad=True), optimizer, weight=0)
        else:
            booster.backward(outputs.square().mean(), optimizer, weight=4)
        if habit == "list":
            nn.utils.clip_grad_norm_(parameters, 0.01)
        optimizer.step()
        optimizer.zero_grad()
    if not booster:
        return dict(model.state_dict())
    booster.save_model(model, folder / "model.safetensors")
    return read_tensors(folder / "model.safetensors")


def try_habits(plugin, folder):
    for habit in ("hook", "late hook", "attribute", "constant", "list", "step hook", "load_state_dict"):
        if "deepspeed" in plugin and habit in ("list", "step hook"):
            with pytest.raises(RuntimeError, match="DeepSpeed keeps gradients in its own partitions"):
                train(plugin, habit, folder)
        elif (plugin, habit) != (DEEPSPEED[2], "load_state_dict"):
            assert_same(train(plugin, habit, folder), train(None, habit, None), 1e-6, habit)


@pytest.mark.slow_except("zero1|zero3|stage=2")
@pytest.mark.parametrize("plugin", ["ddp", "zero1", "zero2", "zero3", "gemini", "hybrid", *DEEPSPEED])
def test_hooks_attributes_and_lists_from_before_boost(tmp_path, plugin):
    run(2, try_habits, plugin, tmp_path)


def drop_the_outputs():
    booster, model = Booster("cpu", plugin="ddp"), network()
    model, optimizer, *_ = booster.boost(model, Scaled(model.parameters()))
    model(INPUTS)
    with pytest.raises(RuntimeError, match="does not depend on the model"):
        booster.backward(torch.zeros((), requires_grad=True), optimizer)


def test_a_constant_loss_without_the_outputs_raises():
    run(2, drop_the_outputs)


def decay_by_hand():
    booster, model = Booster("cpu", "bf16", DEEPSPEED[1]), network()
    model, optimizer, *_ = booster.boost(model, Scaled(model.parameters()))
    with pytest.warns(UserWarning, match="sees only their bf16 copies"):
        for _ in range(2):
            booster.backward(model(INPUTS).mean(), optimizer)
            optimizer.step()
            next(model.parameters()).data.mul_(0.999)


def test_edits_of_deepspeeds_bf16_copies_warn():
    run(2, decay_by_hand)


class Renormalised(nn.Linear):
    def forward(self, x):
        self.weight.data.div_(self.weight.data.norm())
        return super().forward(x)


def edit_in_forward():
    model = Booster("cpu", plugin="zero3").boost(Renormalised(8, 8))[0]
    with pytest.warns(UserWarning, match="The forward pass changes 'weight' in place"):
        model(INPUTS)


def test_an_edit_of_gathered_weights_warns():
    run(2, edit_in_forward)


def llama_step(plugin, prepare=lambda model: None, term=lambda model: 0, **inputs):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=32, attn_implementation="eager", **sizes))
    booster = Booster("cpu", plugin=plugin)
    model, optimizer, *_ = booster.boost(model, Scaled(model.parameters()))
    ids = torch.arange(12).view(2, 6)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        prepare(model)
        for _ in range(2):
            batches = iter([{"input_ids": ids, "labels": ids, **inputs}])
            booster.execute_pipeline(batches, model, lambda outputs, _: outputs.loss + term(model), optimizer)
            optimizer.step()
    return " ".join(str(each.message) for each in caught if "booster" in each.filename)


def side_terms(plugin):
    def hook(model):
        model.model.layers[0].mlp.act_fn.register_forward_hook(lambda *_: None)

    def store(model):
        mlp = model.model.layers[0].mlp
        mlp.forward = lambda x, forward=mlp.forward: setattr(mlp, "auxiliary", x.mean()) or forward(x)

    def penalty(model):
        return sum(parameter.square().sum() for parameter in model.parameters())

    assert llama_step(plugin) == ""
    assert "A forward hook on 'model.layers.0.mlp.act_fn'" in llama_step(plugin, hook)
    assert "`attentions` cover only" in llama_step(plugin, output_attentions=True)
    if "pp_size" in plugin:
        assert ("'model.layers.0.mlp.auxiliary' is computed" in llama_step(plugin, store)) == (rank() == 0)
    else:
        edit = llama_step(plugin, lambda model: model.model.layers[0].mlp.up_proj.weight.data[5].zero_())
        assert "an index or a norm refers to the part alone" in edit
    if plugin == "hybrid:tp_size=2":
        assert llama_step(plugin, term=penalty) == ""
    else:
        with pytest.raises(RuntimeError, match="The loss uses parameters directly"):
            llama_step(plugin, term=penalty)


@pytest.mark.parametrize("options", ["pp_size=2", "tp_size=2", "tp_size=2,enable_sequence_parallelism"])
def test_a_split_model_objects_to_terms_that_it_cannot_follow(options):
    run(2, side_terms, f"hybrid:{options}")
