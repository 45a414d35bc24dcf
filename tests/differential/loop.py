"""A case's training loop, on a rank under its plugin or in one plain process on the global batch."""

from contextlib import nullcontext

import torch
from torch import nn

from booster import Booster
from tests.differential.model import VOCABULARY, Model, logits_of, loss_of
from tests.differential.optimizers import make_optimizer, make_scheduler
from tests.differential.parts import Cue
from tests.training import rank

STEPS, RESUME_AT = 5, 2
MAX_NORM, MAX_VALUE = 0.4, 0.05
ON_FSDP = ("zero2", "zero3", "gemini", "hybrid:zero_stage=2", "hybrid:zero_stage=3")


def batches(case, step):
    """For each pass, each rank's rows. A row is a token, its target, and a number that may mark it."""
    generator = torch.Generator().manual_seed(case.seed * STEPS + step)
    low, high = (1, 6) if case.backward == "weighted" else (3, 4)
    shares = torch.randint(low, high, (case.passes, case.ranks), generator=generator).tolist()
    return [[torch.randint(VOCABULARY, (rows, 3), generator=generator) for rows in share] for share in shares]


def with_options(case, plugin):
    name, _, given = plugin.partition(":")
    options = [given] if given else []
    if case.block_classes and plugin.startswith(ON_FSDP):
        options.append(f"block_classes=[{','.join(dict.fromkeys(case.parts))}]")
    if case.clip == "max_norm":
        options.append(f"max_norm={MAX_NORM}")
    if "BatchNorm" in case.parts:
        options.append("sync_batchnorm")
    return f"{name}:{','.join(options)}"


class Loop:
    """What a script does in the same way with and without Booster."""

    def __init__(self, case, seed):
        torch.manual_seed(seed)
        self.case, self.model = case, Model(case)
        self.optimizer = make_optimizer(case, self.model)
        self.scheduler = make_scheduler(case, self.optimizer)

    def train(self, steps):
        case = self.case
        for step in steps:
            self.accumulate(step)
            if case.evaluate and case.evaluate_before_step:
                self.evaluate(case.evaluate)
            if case.clip:
                self.clip()
            self.optimizer.step()
            if self.scheduler:
                self.scheduler.step()
            (self.model if case.model_zero_grad else self.optimizer).zero_grad(set_to_none=not case.keep_grads)
            if case.evaluate and not case.evaluate_before_step:
                self.evaluate(case.evaluate)

    def loss(self, rows, step, micro):
        return loss_of(self.case, self.model, rows[:, 0], rows[:, 1], Cue(step, micro, rows[:, 2] == 0))

    def evaluate(self, mode="no_grad"):
        tokens = torch.arange(VOCABULARY)
        self.model.eval()
        with getattr(torch, mode)():
            logits = logits_of(self.case, self.model, tokens, Cue(1, 0, tokens < 3)).detach()
        self.model.train()
        return logits

    def trained_parameters(self):
        if self.case.groups == "without_neck":
            return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        return self.model.parameters()


class PlainLoop(Loop):
    def accumulate(self, step):
        passes = [torch.cat(shares) for shares in batches(self.case, step)]
        for micro, rows in enumerate(passes):
            (self.loss(rows, step, micro) * len(rows) / sum(map(len, passes))).backward()

    def clip(self):
        if self.case.clip == "by_value":
            nn.utils.clip_grad_value_(self.trained_parameters(), MAX_VALUE)
        else:
            nn.utils.clip_grad_norm_(self.trained_parameters(), MAX_NORM)

    def values(self):
        return {name: value.clone() for name, value in self.model.state_dict().items()} | {"logits": self.evaluate()}


class BoostedLoop(Loop):
    def __init__(self, case, seed, plugin):
        super().__init__(case, seed)
        self.booster = Booster(device="cpu", plugin=with_options(case, plugin))
        self.model, self.optimizer, *_ = self.booster.boost(self.model, self.optimizer, lr_scheduler=self.scheduler)

    def accumulate(self, step):
        case = self.case
        for micro, shares in enumerate(batches(case, step)):
            with self.booster.no_sync(self.model) if case.no_sync and micro < case.passes - 1 else nullcontext():
                loss = self.loss(shares[rank()], step, micro)
                if case.backward == "weighted":
                    self.booster.backward(loss, self.optimizer, weight=len(shares[rank()]))
                elif case.backward == "bare":
                    (loss / case.passes).backward()
                else:
                    self.booster.backward(loss / case.passes, self.optimizer)

    def clip(self):
        if self.case.clip == "by_norm":
            self.optimizer.clip_grad_by_norm(MAX_NORM)
        elif self.case.clip == "by_value":
            self.optimizer.clip_grad_by_value(MAX_VALUE)
        elif self.case.clip == "torch_clip":
            nn.utils.clip_grad_norm_(self.trained_parameters(), MAX_NORM)

    def save(self, folder):
        self.booster.save_model(self.model, folder / "model", shard=True)
        self.booster.save_optimizer(self.optimizer, folder / "optimizer", shard=True)
        if self.scheduler:
            self.booster.save_lr_scheduler(self.scheduler, folder / "scheduler")

    def load(self, folder):
        self.booster.load_model(self.model, folder / "model")
        self.booster.load_optimizer(self.optimizer, folder / "optimizer")
        if self.scheduler:
            self.booster.load_lr_scheduler(self.scheduler, folder / "scheduler")


def train_plainly(case):
    """The weights and the logits, before and after training."""
    loop = PlainLoop(case, case.seed)
    before = loop.values()
    loop.train(range(RESUME_AT))
    if case.resume_under:
        loop.model.zero_grad()  # A resumed run starts without the zeros that `keep_grads` leaves.
    loop.train(range(RESUME_AT, STEPS))
    return before, loop.values()


def train_boosted(case, folder):
    """Save the final weights in the folder, and return this rank's logits. Only rank 0 starts as the reference does."""
    loop = BoostedLoop(case, case.seed + 1000 * rank(), case.plugin)
    loop.train(range(RESUME_AT))
    if case.resume_under:
        loop.save(folder / "halfway")
        loop = BoostedLoop(case, case.seed + 1 + rank(), case.resume_under)
        loop.load(folder / "halfway")
    loop.train(range(RESUME_AT, STEPS))
    loop.booster.save_model(loop.model, folder / "final", shard=True)
    return loop.evaluate()
