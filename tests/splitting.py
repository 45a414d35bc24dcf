"""Small models for the plugins that split them, and one loop that trains them with or without Booster."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from booster import Booster
from booster.plugins import Policy, get_plugin
from tests.ranks import run
from tests.training import assert_same, rank, values_of

transformers = pytest.importorskip("transformers", "5.27")  # The device tests run with whatever is installed.

VOCABULARY = 33
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 4}
TEXT = {**SIZES, "num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 20, "eos_token_id": 1}
MOE = {**TEXT, "num_hidden_layers": 2, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
QWEN_MOE = {**MOE, "num_experts": 4, "moe_intermediate_size": 8}
GPT2 = {"n_embd": 16, "n_layer": 3, "n_head": 4, "vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 1}
STILL = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
BERT = {**SIZES, "num_attention_heads": 4, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


def pretrained(kind, config, **values):
    return lambda **more: kind.from_config(getattr(transformers, config)(**values | more))


class Experts(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.members = nn.ModuleList(nn.Sequential(nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 16)) for _ in range(count))

    def forward(self, tokens, indices, weights):
        result = torch.zeros_like(tokens)
        for number in indices.unique().tolist():
            rows, slots = torch.where(indices == number)
            result = result.index_add(0, rows, self.members[number](tokens[rows]) * weights[rows, slots, None])
        return result


class Layer(nn.Module):
    def __init__(self, experts, favourites):
        super().__init__()
        self.norm, self.favourites = nn.LayerNorm(16), favourites
        self.mlp = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
        self.gate, self.experts = (nn.Linear(16, experts), Experts(experts)) if experts else (None, None)

    def forward(self, x):
        x = x + self.mlp(self.norm(x))
        if self.experts is None:
            return x
        tokens = x.flatten(0, 1)
        weights, indices = self.gate(tokens).softmax(-1)[:, : self.favourites].topk(1)
        return x + self.experts(tokens, indices, weights).view_as(x)


class Own(nn.Module):
    """A user's model, with a tie, and a parameter that the policy leaves to every stage."""

    def __init__(self, experts=0, favourites=None):
        super().__init__()
        self.embed, self.gain = nn.Embedding(VOCABULARY, 16), nn.Parameter(torch.tensor(0.3))
        self.blocks = nn.ModuleList(Layer(experts, favourites) for _ in range(3))
        self.head = nn.Linear(16, VOCABULARY)
        self.head.weight = self.embed.weight

    def forward(self, input_ids):
        x = self.embed(input_ids) * self.gain
        for block in self.blocks:
            x = block(x)
        return self.head(x) * self.gain


POLICY = Policy(
    tensor={"blocks.*.mlp.0": "colwise", "blocks.*.mlp.2": "rowwise", "embed": "embedding_rowwise"},
    layers="blocks",
    first=["embed"],
    last=["head"],
)


def sequential():
    shared = nn.ReLU(inplace=True)
    return nn.Sequential(
        nn.Embedding(VOCABULARY, 8), nn.Linear(8, 65), shared, nn.Linear(65, 12), shared, nn.Linear(12, VOCABULARY)
    )


causal = partial(pretrained, transformers.AutoModelForCausalLM)
MODELS = {
    "llama": causal("LlamaConfig", **TEXT, tie_word_embeddings=True),
    "qwen2": causal("Qwen2Config", **TEXT),
    "qwen3": causal("Qwen3Config", **TEXT, head_dim=4),
    "mistral": causal("MistralConfig", **TEXT, sliding_window=3),
    "gpt2": causal("GPT2Config", **GPT2, **STILL),
    "mixtral": causal("MixtralConfig", **MOE, num_local_experts=4),
    "qwen2_moe": causal("Qwen2MoeConfig", **QWEN_MOE, shared_expert_intermediate_size=8),
    "qwen3_moe": causal("Qwen3MoeConfig", **QWEN_MOE, head_dim=4),
    "bert": pretrained(transformers.AutoModelForMaskedLM, "BertConfig", **BERT),
    "bert classifier": pretrained(transformers.AutoModelForSequenceClassification, "BertConfig", **BERT),
    "own": Own,
    "sequential": sequential,
}


def loss_of(outputs, batch):
    if isinstance(outputs, torch.Tensor):
        return F.cross_entropy(
            outputs.flatten(0, 1), (batch["labels"] if isinstance(batch, dict) else batch[1]).flatten()
        )
    return outputs.loss


@dataclass
class Job:
    name: str
    booster: Booster | None
    model: Any
    optimizer: Any
    rows: int = 12
    step: int = 0

    def batch(self):
        """Lengths vary from step to step and from row to row. Each run of three rows has equally many labels, so that
        the mean over data-parallel ranks is that of the whole batch."""
        generator, length = torch.Generator().manual_seed(self.step), (7, 4, 8)[self.step % 3]
        ids = torch.randint(VOCABULARY, (self.rows, length), generator=generator)
        mask = torch.arange(length) < length - torch.arange(self.rows)[:, None] % 3
        batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
        if self.name == "bert classifier":
            batch["labels"] = ids[:, 0] % 2
        if self.booster is not None:
            plugin = self.booster.plugin
            batch = {key: value.tensor_split(plugin.dp_size)[plugin.dp_rank] for key, value in batch.items()}
        return (batch["input_ids"], batch["input_ids"].flip(1)) if self.name == "sequential" else batch

    def plain_loss(self, batch):
        if self.name in ("own", "sequential"):
            return loss_of(self.model(batch["input_ids"] if isinstance(batch, dict) else batch[0]), batch)
        return self.model(**batch).loss

    def train(self, steps, *, clip=None, batches=1):
        losses = []
        for _ in range(steps):
            for _ in range(batches):
                if self.booster is None:
                    (loss := self.plain_loss(self.batch())).backward()
                else:
                    loss = self.booster.execute_pipeline(iter([self.batch()]), self.model, loss_of, self.optimizer)[
                        "loss"
                    ]
                losses.append(loss.item())
                self.step += 1
            if clip is not None:
                assert nn.utils.clip_grad_norm_(self.model.parameters(), clip) > clip
            self.optimizer.step()
            self.optimizer.zero_grad()
        return losses

    @property
    def state(self):
        return {"model": self.model, "optimizer": self.optimizer}

    def save(self, folder, **options):
        self.booster.save_checkpoint(folder, self.state, metadata={"step": self.step}, **options)

    def load(self, folder):
        self.step = self.booster.load_checkpoint(folder, self.state)["step"]
        return self


OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.01),
    # An epsilon well above rounding: a key's bias has no true gradient, and Adam would magnify the noise.
    "adamw": partial(torch.optim.AdamW, lr=1e-2, eps=1e-4, foreach=True),
    "adagrad": partial(torch.optim.Adagrad, initial_accumulator_value=0.1),
}


def job(plugin, name, kind="sgd", *, seed=0, options=None, device="cpu", meta=False, rows=12, **config):
    torch.manual_seed(seed + 100 * rank())
    with torch.device("meta" if meta else "cpu"):
        model = MODELS[name](**config)
    optimizer = OPTIMIZERS[kind](model.parameters())
    if plugin is None:
        return Job(name, None, model, optimizer, rows)
    booster = Booster(device, plugin=get_plugin(plugin, **options or {}))
    return Job(name, booster, *booster.boost(model, optimizer)[:2], rows)


def stored_values(folder, name, kind="sgd", **config):
    loaded = job("single", name, kind, seed=9, **config).load(folder)
    return values_of(loaded.model, loaded.optimizer)


def train_and_save(plugin, name, kind, folder, batches, **arguments):
    trained = job(plugin, name, kind, **arguments)
    losses = trained.train(3, batches=batches)
    trained.save(folder)
    return losses


def assert_matches_plain(folder, ranks, plugin, name, kind="sgd", *, batches=1, options=None, atol=1e-5, **config):
    """Three steps give the losses, weights and optimizer state of one plain process."""
    results = run(ranks, train_and_save, plugin, name, kind, folder, batches, options=options, **config)
    reference = job(None, name, kind, **config)
    expected = reference.train(3, batches=batches, clip=(options or {}).get("max_norm"))
    assert_same(torch.tensor(results).mean(0), torch.tensor(expected), atol)
    assert_same(stored_values(folder, name, kind, **config), values_of(reference.model, reference.optimizer), atol)


def train_each(cases, folder, options):
    return [
        train_and_save(plugin, name, kind, folder / str(number), 2, options=options)
        for number, (plugin, name, kind) in enumerate(cases)
    ]


def assert_each_matches_plain(folder, ranks, cases):
    """The same for several (plugin, model, optimizer) in one job, with accumulation and clipping."""
    results = torch.tensor(run(ranks, train_each, cases, folder, {"max_norm": 0.1})).mean(0)
    for number, (plugin, name, kind) in enumerate(cases):
        reference, where = job(None, name, kind), f"{name} under {plugin}"
        assert_same(results[number], torch.tensor(reference.train(3, batches=2, clip=0.1)), 1e-5, where)
        stored = stored_values(folder / str(number), name, kind)
        assert_same(stored, values_of(reference.model, reference.optimizer), 2e-5, where)
