"""The architectures in the table of docs/models.md train as one plain process does, or are refused."""

import re
from pathlib import Path

import pytest
import torch

from booster.plugins.groups import ParallelGroup
from booster.plugins.hybrid.derive import find_policy
from booster.plugins.hybrid.shard_spec import ShardSpecs
from booster.plugins.hybrid.tensor_plan import TensorPlan
from tests.ranks import run
from tests.sweep import ARCHITECTURES, NO_PIPELINE, outcomes, transformers

TP, PP = "hybrid:tp_size=2", "hybrid:pp_size=2"
FULL_SIZES = {"BloomForCausalLM": {"hidden_size": 4096, "n_layer": 30, "n_head": 32}}  # Its default is tiny.
QUARTERS = [list(ARCHITECTURES)[start::4] for start in range(4)]


def sweep(names, plugins, folder, kind="sgd"):
    return {name: outcomes(name, plugins, folder, kind) for name in names}


@pytest.mark.slow
@pytest.mark.parametrize("names", QUARTERS, ids=lambda names: names[0])
def test_each_architecture_trains_alike_or_is_refused(tmp_path, names):
    first, second = run(2, sweep, names, [TP, PP], tmp_path, limit=280)
    assert first == second
    for name, (tensor, pipeline) in first.items():
        assert tensor == "equal", name
        assert re.match(f"ValueError: .*{NO_PIPELINE[name]}" if name in NO_PIPELINE else "equal", pipeline), name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "options", "kind", "names"),
    [
        (8, "tp_size=2,pp_size=2,zero_stage=3", "adamw", "T5ForConditionalGeneration"),
        (4, "tp_size=2,pp_size=2,activation_checkpointing", "adamw", "GptOssForCausalLM"),
        (4, "tp_size=2,zero_stage=3,activation_checkpointing", "sgd", "DeepseekV3ForCausalLM"),
        (4, "pp_size=2,zero_stage=2", "adamw", "LlavaForConditionalGeneration"),
        (2, "tp_size=2,enable_sequence_parallelism", "sgd", "ViTForImageClassification GPTNeoXForCausalLM"),
    ],
)
def test_with_other_options(tmp_path, ranks, options, kind, names):
    found = run(ranks, sweep, names.split(), [f"hybrid:{options}"], tmp_path, kind, limit=280)
    assert found == [{name: ["equal"] for name in names.split()}] * ranks


def published():
    page = (Path(__file__).parents[2] / "docs/models.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| (\d+)% \| (\d+)% \| (\w+)", page, re.MULTILINE)
    return {name: (int(split), int(gathered), pipeline) for name, split, gathered, pipeline in rows}


def test_the_table_has_the_sweeps_verdicts():
    verdicts = {name: "refused" if name in NO_PIPELINE else "yes" for name in ARCHITECTURES}
    assert {name: row[2] for name, row in published().items()} == verdicts


def shares(name):
    """The percentages of a full-sized model's parameters that two ranks split, and that they split as a last resort."""
    kind = getattr(transformers, name)
    with torch.device("meta"):
        model = kind(kind.config_class(**FULL_SIZES.get(name, {})))
    specs = ShardSpecs.whole(model, ParallelGroup(0, 1))
    plan = TensorPlan(model, find_policy(model, pipeline=False), ParallelGroup(0, 2), specs)
    gathered = [
        module.weight
        for module, style in plan.styles.items()
        if style.kind in ("row", "column") and style.whole_outside and not style.partial_output
        if module is not model.get_output_embeddings()
    ]
    split, total = [each for each in model.parameters() if specs[each].cut], model.num_parameters()
    return tuple(round(100 * sum(each.numel() for each in part) / total) for part in (split, gathered))


@pytest.mark.slow
def test_the_table_has_the_shares_that_are_split():
    assert {name: row[:2] for name, row in published().items()} == {name: shares(name) for name in ARCHITECTURES}
