"""Training for real on the devices of a job, to compare the peak with the plan's."""

import gc
import warnings
from dataclasses import dataclass

import torch
import transformers
from torch import nn

from booster import Booster, plan
from booster.planner import pretrained
from booster.planner.optimizers import OPTIMIZERS
from booster.plugins.batches import call_on_batch
from tests import accelerator
from tests.ranks import run


def decoder(kind, width, layers, vocabulary, **more):
    sizes = {"intermediate_size": 3 * width, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": width // 8}
    options = {"hidden_size": width, "num_hidden_layers": layers, "vocab_size": vocabulary, **sizes, **more}
    return transformers.AutoConfig.for_model(kind, **options)


@dataclass
class Case:
    model: object
    """A config, or a function that returns a module and a batch."""
    plugin: str
    rows: int = 1
    length: int | None = None
    precision: str = "bf16"
    optimizer: str = "adamw"
    accumulate: bool = False

    def build(self):
        torch.manual_seed(0)
        if callable(self.model):
            return self.model()
        model = type(pretrained.build_model(self.model, trust_remote_code=False))(self.model)
        batch = pretrained.example_batch(model, self.rows, self.length)
        limits = {"labels": getattr(self.model, "vocab_size", 2)}
        return model, {name: _random(like, limits["labels"]) for name, like in batch.items()}

    def planned(self, devices):
        model, batch = self.build()
        options = {"precision": self.precision, "optimizer": self.optimizer, "accumulate": self.accumulate}
        return plan(model, batch=batch, devices=devices, memory="80GB", plugins=[self.plugin], **options).estimates[0]

    def measured(self):
        """This rank's peak in the second step, the first that has the optimizer's state throughout."""
        gc.collect()
        before = torch.accelerator.memory_allocated()
        model, batch = self.build()
        booster = Booster(None, self.precision, self.plugin)
        optimizer = OPTIMIZERS[self.optimizer]([p for p in model.parameters() if p.requires_grad], lr=1e-5)
        model, optimizer = booster.boost(model.train(), optimizer)[:2]
        for passes in (1, 1 + self.accumulate):
            torch.accelerator.reset_peak_memory_stats()
            for _ in range(passes):
                if self.plugin.startswith(("hybrid", "moe")):
                    booster.execute_pipeline(iter([batch]), model, _loss, optimizer)
                else:
                    booster.backward(_loss(call_on_batch(model, batch), batch), optimizer)
            optimizer.step()
            optimizer.zero_grad()
        return torch.accelerator.max_memory_allocated() - before


def _random(like, limit):
    return torch.randn(like.shape) if like.is_floating_point() else torch.randint(limit, like.shape)


def _loss(outputs, batch):
    return outputs.mean() if torch.is_tensor(outputs) else outputs.loss


def lora():
    import peft

    base = transformers.LlamaForCausalLM(decoder("llama", 256, 5, 1024)).bfloat16()
    tokens = torch.randint(1024, (1, 128))
    return peft.get_peft_model(base, peft.LoraConfig(r=8)), {"input_ids": tokens, "labels": tokens}


def encoder_of_torch():
    layers = (nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(5))
    return nn.Sequential(nn.Linear(16, 128), *layers, nn.Linear(128, 10)), torch.randn(4, 128, 16)


def _measure(cases):
    accelerator.fuse_attention()
    warnings.simplefilter("ignore")
    return [case.measured() for case in cases]


def measured_peaks(devices, cases, **options):
    """For each case, the highest peak of any rank."""
    return [max(peaks) for peaks in zip(*run(devices, _measure, cases, gpu=True, **options), strict=True)]
