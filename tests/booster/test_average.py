"""`booster average`."""

import json

import pytest
import torch

from booster import Booster, CheckpointManager, read_tensors
from booster.cli import main
from tests.architectures import contents, tiny
from tests.ranks import run
from tests.training import assert_same, flip, start, values_of


@pytest.fixture
def average(capsys):
    def call(*arguments, status=0):
        capsys.readouterr()
        assert main(["average", *map(str, arguments)]) == status
        return "".join(capsys.readouterr())

    return call


def mean(state_dicts, weights):
    return {
        name: (
            sum(each[name].double() * w for each, w in zip(state_dicts, weights, strict=True)) / sum(weights)
        ).float()
        if last.is_floating_point()
        else last
        for name, last in state_dicts[-1].items()
    }


def saved(folder, *state_dicts):
    paths = [folder / f"{number}.pt" for number in range(len(state_dicts))]
    for path, state_dict in zip(paths, state_dicts, strict=True):
        torch.save(state_dict, path)
    return paths


def a_run(folder):
    trained, weights = start("zero3", batchnorm=True), []
    with CheckpointManager(trained.booster, folder, trained.state) as manager:
        for step in (1, 2, 3):
            weights.append(values_of(trained.train(1).model)["weights"])
            manager.save(step)
    return weights


def test_the_steps_of_a_run(average, tmp_path):
    weights = run(2, a_run, tmp_path / "run")[0]
    steps = sorted(tmp_path.glob("run/step-*"))
    assert "0.3333" in average(*steps, "-o", tmp_path / "even")
    loaded = start("single", seed=5, batchnorm=True)
    loaded.booster.load_model(loaded.model, tmp_path / "even")
    assert_same(values_of(loaded.model)["weights"], mean(weights, [1, 1, 1]), 1e-7)
    assert loaded.model.batchnorm.num_batches_tracked == 3

    result = json.loads(average(*steps, "-o", tmp_path / "weighted.pt", "--weights=1,1,2", "--json"))
    assert [row["share"] for row in result["sources"]] == [0.25, 0.25, 0.5]
    plain = torch.load(tmp_path / "weighted.pt")["model"]
    assert_same(plain, mean(weights, [1, 1, 2]), 1e-7)
    assert plain["head.weight"].data_ptr() == plain["embed.weight"].data_ptr()

    assert "--overwrite" in average(*steps, "-o", tmp_path / "even", status=2)
    flip(next(steps[1].glob("modeling/*.safetensors")))
    assert "damaged" in average(*steps, "-o", tmp_path / "even", "--overwrite", status=2)
    assert_same(read_tensors(tmp_path / "even"), mean(weights, [1, 1, 1]), 1e-7)


def test_one_of_several_models_as_an_export(average, tmp_path):
    models = [tiny("MixtralForCausalLM", seed) for seed in range(3)]
    for name, ema in zip("ab", models, strict=False):
        Booster("cpu").save_checkpoint(tmp_path / name, {"model": models[2], "ema": ema})
    average(tmp_path / "a", tmp_path / "b", "-o", tmp_path / "ours", "--part=ema", "--to=hf", "--dtype=bf16")
    models[2].load_state_dict(mean([model.state_dict() for model in models[:2]], [1, 1]))
    models[2].bfloat16().save_pretrained(tmp_path / "theirs")
    assert_same(contents(tmp_path / "ours"), contents(tmp_path / "theirs"))
    assert "--to hf" in average(tmp_path / "a", tmp_path / "theirs", "-o", tmp_path / "mixed", status=2)


def test_types_and_tensors_of_many_slices(average, tmp_path):
    common = {"mask": torch.tensor([0, -torch.inf]), "ids": torch.arange(3), "empty": torch.zeros(0, 2)}
    first, second = (
        common
        | {"large": torch.randn(1500, 3001), "half": torch.full((2,), 6e4).half(), "mixed": torch.ones(2).to(kind)}
        for kind in (torch.float32, torch.bfloat16)
    )
    average(*saved(tmp_path, first, second), "-o", tmp_path / "out")
    assert_same(read_tensors(tmp_path / "out"), first | {"large": (first["large"] + second["large"]) / 2})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"extra": torch.ones(1)}, "only the second has extra"),
        ({"weight": torch.ones(3)}, "'weight' is float32 [2] and float32 [3]"),
        ({"weight": torch.tensor([1, torch.nan])}, "'weight' has NaN or infinite values"),
        ({"weight": torch.tensor([1, torch.inf])}, "'weight' has NaN or infinite values"),
        ({"codes": torch.zeros(2, dtype=torch.int8)}, "int8 have no meaningful average"),
    ],
)
def test_what_has_no_average_is_refused(average, tmp_path, change, words):
    first = {"weight": torch.ones(2), "codes": torch.ones(2, dtype=torch.int8)}
    assert words in " ".join(average(*saved(tmp_path, first, first | change), "-o", tmp_path / "out", status=2).split())
    assert not (tmp_path / "out").exists()


def test_bad_arguments(average, tmp_path):
    first, second = saved(tmp_path, *[{"weight": torch.ones(2)}] * 2)
    output = "-o", tmp_path / "out"
    assert "two or more" in average(first, *output, status=2)
    assert "3 numbers for 2" in average(first, second, *output, "--weights=1,2,3", status=2)
    assert "does not apply" in average(first, second, *output, "--dtype=bf16", status=2)
    assert "does not exist" in average(first, tmp_path / "nowhere", *output, status=2)
    assert "is the source" in average(first, second, "-o", second, "--overwrite", status=2)
    for weights in ("1,0", "1,-1", "1,nan", "nan,1", "1,x"):
        with pytest.raises(SystemExit, match="2"):
            average(first, second, *output, f"--weights={weights}")
