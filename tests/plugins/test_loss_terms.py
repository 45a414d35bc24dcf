"""Wherever a loss term comes from, its gradients arrive. The cases are fixed ones of the differential test."""

import pytest

from tests.differential.cases import Case
from tests.differential.jobs import check
from tests.training import DEEPSPEED, EVERY_ENGINE

SOURCES = [
    {"output": "distribution"},
    {"output": "object", "backward": "bare", "clip": "by_norm"},
    {"output": "spare_output", "weight_decay": True},
    {"terms": ("stashed",)},
    {"terms": ("hooked",)},
    {"terms": ("method",)},
    {"terms": ("submodule",)},
    {"terms": ("second_forward",)},
    {"loss_method": True, "passes": 2},
]


def assert_all(kind, cases):
    assert not [f"{verdict}\n{verdict.details}" for verdict in check(cases) if verdict.kind != kind]


@pytest.mark.slow_except("ddp|zero3")
@pytest.mark.parametrize("plugin", [*EVERY_ENGINE, "hybrid:zero_stage=1", "hybrid:zero_stage=3"])
def test_every_source_of_a_loss_trains_as_in_plain_pytorch(plugin):
    assert_all("same", [Case(0, plugin, block_classes=True, parts=("Plain",), **source) for source in SOURCES])


def test_torch_clips_the_averaged_gradients_of_a_bare_backward_from_a_method():
    options = {"loss_method": True, "backward": "bare", "clip": "torch_clip"}
    assert_all("same", [Case(0, plugin, **options) for plugin in ("ddp", "zero1", "zero3")])


def test_a_penalty_on_the_weights_works_where_they_are_whole_and_is_refused_elsewhere():
    assert_all("same", [Case(0, plugin, terms=("penalty",)) for plugin in ("ddp", DEEPSPEED[1])])
    assert_all("refused", [Case(0, "zero3", terms=("penalty",))])


def test_ddp_names_the_option_for_reentrant_checkpointing():
    (verdict,) = check([Case(0, "ddp", parts=("Reentrant",))])
    assert verdict.kind == "refused" and "find_unused_parameters=False" in verdict.details


def test_zeros_that_zero_grad_has_left_count_as_a_gradient_under_deepspeed():
    options = {"parts": ("SomeSteps",), "keep_grads": True, "weight_decay": True}
    assert_all("same", [Case(0, plugin, model_zero_grad=plugin == DEEPSPEED[1], **options) for plugin in DEEPSPEED])


def test_deepspeeds_stage_3_leaves_later_models_of_the_process_alone():
    assert_all("same", [Case(0, plugin, output="spare_output", weight_decay=True) for plugin in (DEEPSPEED[2], "ddp")])
