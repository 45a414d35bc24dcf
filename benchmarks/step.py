"""The time of a training step under Booster and under the bare engine, alternating step by step."""

from collections.abc import Callable
from statistics import median, quantiles

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

from benchmarks import harness
from benchmarks.contenders import bare_deepspeed
from booster import Booster


def build() -> harness.Transformer:
    torch.manual_seed(0)
    return harness.Transformer(layers=6, vocabulary=4000, width=384)


def bare(plugin: str, device: torch.device) -> tuple[nn.Module, torch.optim.Optimizer]:
    """The engine with its default settings."""
    model: nn.Module = build().to(device)
    if plugin.startswith("deepspeed"):
        engine = bare_deepspeed(model, int(plugin[-1]))
        return engine, engine
    if plugin in ("zero2", "zero3", "gemini"):
        mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
        for layer in model.layers:
            fully_shard(layer, mesh=mesh, reshard_after_forward=plugin != "zero2")
        fully_shard(model, mesh=mesh)
    elif plugin in ("ddp", "zero1"):
        model = nn.parallel.DistributedDataParallel(model)
    elif plugin != "single":
        raise SystemExit(f"This benchmark has no bare engine for {plugin}.")
    if plugin == "zero1":
        return model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
    return model, torch.optim.AdamW(model.parameters())


def stepper(
    model: nn.Module, optimizer: torch.optim.Optimizer, booster: Booster | None, tokens: torch.Tensor
) -> Callable[[], None]:
    def step() -> None:
        loss = model(tokens).square().mean()
        loss.backward() if booster is None else booster.backward(loss, optimizer)
        optimizer.step()
        optimizer.zero_grad()

    return step


def main() -> None:
    parser = harness.make_parser(__doc__, rounds=60)
    parser.set_defaults(plugins=["ddp", "zero1", "zero2", "zero3", *(f"deepspeed:stage={n}" for n in (1, 2, 3))])
    args = parser.parse_args()
    harness.become_ranks("benchmarks.step", args.ranks)
    results, rows = {}, []
    for plugin in args.plugins:
        booster, model = Booster(plugin=plugin), build()
        tokens = torch.randint(4000, (4, 64), device=booster.device)
        model, optimizer, *_ = booster.boost(model, torch.optim.AdamW(model.parameters()))
        steps = {
            "booster": stepper(model, optimizer, booster, tokens),
            "bare": stepper(*bare(booster.plugin.label(), booster.device), None, tokens),
        }
        results[plugin] = seconds = {name: [] for name in steps}
        for turn in range(-3, args.rounds):
            for name in sorted(steps, reverse=bool(turn % 2)):
                sample = harness.measure(steps[name], collect=False)
                seconds[name] += [sample.seconds] * (turn >= 0)
        low, middle, high = quantiles(ours / theirs for ours, theirs in zip(*seconds.values(), strict=True))
        times = [f"{median(values) * 1000:.0f} ms" for values in seconds.values()]
        rows.append([plugin, *times, f"{middle:.3f}", f"{low:.2f} to {high:.2f}"])
    header = ["", "booster", "bare engine", "ratio", "middle half of the ratios"]
    harness.print_table(f"Medians of {args.rounds} pairs of steps.", header, rows)
    harness.write_json(args.json, results)


if __name__ == "__main__":
    main()
