"""CheckpointIO on a DeepSpeed engine that the script has built itself."""

import pytest
import torch
import torch.distributed as dist

from booster import CheckpointError, read_tensors
from booster.checkpoint_io import CheckpointIO
from tests.checkpoint_io.test_unboosted import BATCH, Job, Layers, loaded_values, loss_of, values_under
from tests.ranks import run
from tests.training import assert_same, values_of

FP16 = {"fp16": {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 2}}
PRECISIONS = {"fp32": {}, "bf16": {"bf16": {"enabled": True}}, "fp16": FP16}


def engine_of(seed, stage, precision="fp32"):
    import deepspeed

    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # It only asks whether the processor is fast at it.
    model = Layers(seed)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    zero = {"stage": stage, "stage3_param_persistence_threshold": 10}
    config = {"train_micro_batch_size_per_gpu": len(BATCH), "zero_optimization": zero, "gradient_clipping": 0.0}
    config |= PRECISIONS[precision]
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def train(engine, steps):
    for _ in range(steps):
        engine.backward(loss_of(engine(BATCH.to(next(engine.parameters()).dtype))))
        engine.step()
    return {"model": engine}


def load_train_and_save(stage, precision, folder):
    io, engine = CheckpointIO(), engine_of(1, stage, precision)
    io.load_checkpoint(folder / "plain", {"model": engine})
    with torch.no_grad():  # The half-precision copies that it computes with have the loaded values too.
        output = engine(BATCH.to(next(engine.parameters()).dtype)).float()
    assert_same(output, Job(Layers()).train(2).model(BATCH).detach(), 0.01)
    io.save_checkpoint(folder / "untouched", {"model": engine})
    io.save_checkpoint(folder / "middle", train(engine, 3), use_async=True)
    io.save_checkpoint(folder / "straight", train(engine, 2))
    again = engine_of(2, stage, precision)
    io.load_checkpoint(folder / "middle", {"model": again})
    io.save_checkpoint(folder / "resumed", train(again, 2))
    assert again.global_steps == engine.global_steps == 5
    if precision == "fp16":
        scales = [getattr(each.optimizer, "loss_scale_config", each.optimizer).cur_scale for each in (again, engine)]
        assert scales[0] == scales[1] > 2**8


@pytest.mark.slow_except("^3-bf16")
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("stage", range(4))
def test_a_run_moves_from_plain_torch_to_an_engine_and_on_to_a_plugin(tmp_path, stage, precision):
    plain = Job(Layers()).train(2)
    CheckpointIO().save_checkpoint(tmp_path / "plain", plain.state)
    run(2, load_train_and_save, stage, precision, tmp_path)
    assert_same(loaded_values(tmp_path / "untouched"), values_of(plain.model, plain.optimizer))
    straight = loaded_values(tmp_path / "straight")
    if precision == "fp32":
        assert_same(straight, values_of(plain.train(5).model, plain.optimizer), 1e-4)
    assert_same(loaded_values(tmp_path / "resumed"), straight)
    assert_same(run(2, values_under, "zero1", tmp_path / "straight")[0], straight)


def parts_of_an_engine(folder):
    io, engine = CheckpointIO(), engine_of(0, 3)
    io.save_model(engine.module, folder / "module.safetensors")
    assert_same(read_tensors(folder / "module.safetensors"), dict(Layers().state_dict()))
    with pytest.raises(CheckpointError, match="partitioned by DeepSpeed's ZeRO-3"):
        io.save_checkpoint(folder / "bare", {"weight": next(engine.parameters())})
    engine.has_moe_layers = True
    with pytest.raises(CheckpointError, match="mixture-of-experts"):
        io.save_model(engine, folder / "experts.safetensors")
    dist.barrier()


def test_stage_3_never_commits_empty_tensors(tmp_path):
    run(2, parts_of_an_engine, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["module.safetensors"]
