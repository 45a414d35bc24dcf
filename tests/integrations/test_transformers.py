"""Booster's Trainer in place of transformers' own, which is the reference."""

import math
import warnings

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from booster import Booster, CheckpointDamagedError
from booster.integrations.transformers import CheckpointMixin, Trainer
from tests.integrations.killing import die_while_writing
from tests.ranks import run
from tests.training import assert_same, flip, values_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning:booster")

TOKENS = torch.randint(32, (24, 8), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]


def llama(seed=0):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, attention_dropout=0.2, tie_word_embeddings=True))


def with_adapter(seed=0):
    """Half of the adapter is frozen, as in LoRA-FA, and depends on the seed."""
    import peft

    base = llama()
    torch.manual_seed(seed)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM"))
    base.model.layers[0].self_attn.q_proj.lora_A.requires_grad_(False)
    return model


def make(folder, kind=Trainer, model=llama, callbacks=None, **options):
    defaults = {"max_steps": 8, "save_steps": 2, "learning_rate": 0.01, "per_device_train_batch_size": 2}
    arguments = TrainingArguments(str(folder), use_cpu=True, disable_tqdm=True, report_to=[], **defaults | options)
    return kind(model(), arguments, train_dataset=DATA, eval_dataset=DATA[:4], callbacks=callbacks)


def train(folder, resume=None, dies_at=None, **options):
    trainer = make(folder, **options)
    if dies_at:
        die_while_writing(f"checkpoint-{dies_at}")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.train(resume)
    assert trainer.is_deepspeed_enabled == ("deepspeed" in options)
    messages = " ".join(str(each.message) for each in caught)
    return values_of(trainer.model, None if "deepspeed" in options else trainer.optimizer), messages


def steps_in(folder):
    return sorted(int(path.name.partition("-")[2]) for path in folder.glob("checkpoint-*"))


def load_under(plugin, path):
    trainer = make(path.parent, transformers.Trainer, lambda: llama(1))
    trainer.create_optimizer()
    booster = Booster("cpu", plugin=plugin)
    model, optimizer, *_ = booster.boost(trainer.model, trainer.optimizer)
    booster.load_checkpoint(path, {"model": model, "optimizer": optimizer})
    return values_of(model, optimizer)


def test_a_run_that_is_killed_in_a_save_resumes_bit_for_bit(tmp_path):
    expected = run(2, train, tmp_path / "stock", kind=transformers.Trainer)[0][0]
    assert run(2, train, tmp_path, dies_at=6, save_total_limit=1, may_die=True) == [None, None]
    assert steps_in(tmp_path) == [4, 6]
    values, messages = run(2, train, tmp_path, get_last_checkpoint(tmp_path), save_total_limit=2)[0]
    assert_same(values, expected)
    assert "Skipping the checkpoint" in messages and steps_in(tmp_path) == [6, 8]
    assert_same(dict(AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-8").state_dict()), expected["weights"])
    assert_same(run(2, load_under, "zero3", tmp_path / "checkpoint-8")[0], expected)
    on_one_rank = train(tmp_path, True, max_steps=10)[0]
    assert {int(state["step"]) for state in on_one_rank["state"].values()} == {10}


@pytest.mark.slow
@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeed(tmp_path, stage):
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0}
    config = {"zero_optimization": zero, "train_micro_batch_size_per_gpu": "auto", "gradient_clipping": "auto"}
    expected = run(2, train, tmp_path, deepspeed=config)[0][0]
    assert_same(run(2, train, tmp_path, str(tmp_path / "checkpoint-4"), deepspeed=config)[0][0], expected)
    assert_same(run(2, load_under, "ddp", tmp_path / "checkpoint-8")[0]["weights"], expected["weights"])


def test_damaged_checkpoints_and_stock_ones_without_an_optimizer_are_passed_over(tmp_path):
    expected = train(tmp_path, kind=transformers.Trainer)[0]
    train(tmp_path, str(tmp_path / "checkpoint-4"))
    flip(next(tmp_path.glob("checkpoint-8/optimizer/*.safetensors")))
    flip(next(tmp_path.glob("checkpoint-6/model-*.safetensors")))
    (tmp_path / "checkpoint-4/optimizer.pt").unlink()
    with pytest.raises(CheckpointDamagedError):
        make(tmp_path).train(str(tmp_path / "checkpoint-8"))
    values, messages = train(tmp_path, True)
    assert_same(values, expected)
    assert messages.count("Skipping the checkpoint") == 3 and "has no optimizer" in messages


def test_a_stock_trainer_does_not_resume_without_the_optimizer(tmp_path):
    train(tmp_path, max_steps=2)
    with pytest.raises(FileNotFoundError, match=r"optimizer\.pt"):
        train(tmp_path, True, kind=transformers.Trainer)


@pytest.mark.parametrize("model", [llama, with_adapter])
def test_the_best_model_is_kept_and_loaded_at_the_end(tmp_path, model):
    best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "save_total_limit": 2}
    best |= {"metric_for_best_model": "loss", "greater_is_better": True, "model": model}
    expected = train(tmp_path / "stock", kind=transformers.Trainer, **best)[0]
    assert_same(train(tmp_path, **best)[0]["weights"], expected["weights"])
    assert steps_in(tmp_path) == steps_in(tmp_path / "stock") == [2, 8]


def test_an_adapter_is_saved_without_its_base(tmp_path):
    import peft

    expected = train(tmp_path, model=with_adapter)[0]
    opened = peft.PeftModel.from_pretrained(llama(), tmp_path / "checkpoint-8")
    assert_same(dict(opened.state_dict()), expected["weights"])
    assert "embed_tokens" not in (tmp_path / "checkpoint-8/modeling/model.safetensors.index.json").read_text()
    assert_same(train(tmp_path, str(tmp_path / "checkpoint-4"), model=lambda: with_adapter(1))[0], expected)


class Diverges(TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == 3:
            model.lm_head.weight.data[0] = math.nan


def test_the_last_finite_checkpoint_stays_and_resumes(tmp_path):
    assert "NaN" in train(tmp_path, callbacks=[Diverges()], save_total_limit=1)[1]
    assert steps_in(tmp_path) == [2, 8]
    values, messages = train(tmp_path, True)
    assert "checkpoint-8 has NaN" in messages and values["weights"]["lm_head.weight"].isfinite().all()


def test_code_that_reads_a_checkpoint_at_once_finds_it_whole(tmp_path):
    seen = []

    class Reads(TrainerCallback):
        def on_save(self, args, state, control, **_):
            seen.append((tmp_path / f"checkpoint-{state.global_step}/checkpoint.json").exists())

    class SavesOwnFile(Trainer):
        def _save(self, output_dir=None, state_dict=None):
            torch.save(self.model.model.norm.state_dict(), f"{output_dir}/norm.bin")

    expected = train(tmp_path, kind=SavesOwnFile, callbacks=[Reads()])[0]
    assert seen == [True] * 4 and (tmp_path / "checkpoint-8/norm.bin").exists()
    assert_same(train(tmp_path, str(tmp_path / "checkpoint-4"), kind=SavesOwnFile)[0], expected)


def test_what_other_code_writes_into_a_checkpoint_does_not_spoil_it(tmp_path):
    class Exports(TrainerCallback):
        def on_save(self, args, state, control, model, **_):
            model.save_pretrained(folder := tmp_path / f"checkpoint-{state.global_step}")
            (folder / "config.json").write_text((folder / "config.json").read_text() + "\n")

    expected = train(tmp_path, callbacks=[Exports()])[0]
    values, messages = train(tmp_path, str(tmp_path / "checkpoint-4"))
    assert_same(values, expected)
    assert "config.json has changed" in messages
    other = train(tmp_path, kind=transformers.Trainer, learning_rate=0.5)[0]
    assert_same(train(tmp_path, str(tmp_path / "checkpoint-6"), learning_rate=0.5)[0], other)
    assert "holds an earlier run" in train(tmp_path, save_total_limit=9)[1]
    assert not list(tmp_path.glob("*/optimizer.pt"))


def train_sharded(folder, resume):
    from transformers.distributed import DistributedConfig

    model = AutoModelForCausalLM.from_pretrained(folder / "base", distributed_config=DistributedConfig(fsdp_size=2))
    return train(folder, resume, model=lambda: model)[0]


@pytest.mark.slow
def test_a_model_that_transformers_has_sharded(tmp_path):
    llama().save_pretrained(tmp_path / "base")
    expected = run(2, train_sharded, tmp_path, None)[0]
    assert_same(run(2, train_sharded, tmp_path, str(tmp_path / "checkpoint-4"))[0], expected)
    assert_same(dict(AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-8").state_dict()), expected["weights"])


def test_saving_only_the_model(tmp_path):
    train(tmp_path, save_only_model=True, max_steps=2)
    assert "has no optimizer or scheduler" in train(tmp_path, True, save_only_model=True, max_steps=4)[1]


def fine_tune_with_trl(folder, resume):
    from datasets import Dataset
    from tokenizers import Tokenizer, models
    from trl import SFTConfig, SFTTrainer

    class Mine(CheckpointMixin, SFTTrainer):
        pass

    words = Tokenizer(models.WordLevel({str(number): number for number in range(32)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="1", pad_token="0")
    config = SFTConfig(
        str(folder), use_cpu=True, bf16=False, report_to=[], max_steps=4, save_steps=2, per_device_train_batch_size=2
    )
    data = Dataset.from_dict({"input_ids": TOKENS.tolist()})
    trainer = Mine(llama(), config, train_dataset=data, processing_class=tokenizer)
    trainer.train(resume)
    return values_of(trainer.model, trainer.optimizer)


@pytest.mark.slow
def test_the_mixin_with_trl(tmp_path):
    expected = run(2, fine_tune_with_trl, tmp_path, None)[0]
    assert_same(run(2, fine_tune_with_trl, tmp_path, str(tmp_path / "checkpoint-2"))[0], expected)
    assert (tmp_path / "checkpoint-4/checkpoint.json").exists() and (tmp_path / "README.md").exists()
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "checkpoint-4").eos_token == "1"
