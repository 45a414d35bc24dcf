"""Checkpoints of a model whose base is frozen: the manager, which shares unchanged files, against DCP."""

from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import median

import torch

from benchmarks import harness
from benchmarks.contenders import DCP
from benchmarks.harness import measure
from booster import CheckpointManager


def new_bytes(folder: Path) -> int:
    """Of the files that no other checkpoint shares."""
    return sum(each.st_size for path in folder.rglob("*") if path.is_file() and (each := path.stat()).st_nlink == 1)


def compare(plugin: str, gigabytes: float, parent: Path, rounds: int) -> dict[str, list[float]]:
    model = harness.outline(gigabytes * 1e9 / 4).requires_grad_(False)
    model.layers[-1].self_attn.out_proj.requires_grad_(True)  # about as much as LoRA trains
    subject, samples = harness.trained_state(plugin, 0, model), defaultdict(list)
    state, peer = {"model": subject.model, "optimizer": subject.optimizer}, DCP(subject)
    with harness.scratch(parent) as root, CheckpointManager(subject.booster, root, state, use_async=False) as run:
        for step in range(rounds + 1):
            harness.train_step(subject, torch.arange(8).view(2, 4))
            samples["booster"].append(measure(partial(run.save, step)).seconds)
            samples["bytes"].append(new_bytes(run.path(step)))
            with harness.scratch(parent) as folder:
                samples["dcp"].append(measure(partial(peer.save, folder)).seconds)
    return samples


def main() -> None:
    parser = harness.make_parser(__doc__, rounds=5)
    harness.add_state_options(parser)
    args = parser.parse_args()
    harness.become_ranks("benchmarks.frozen", args.ranks)
    results = {plugin: compare(plugin, args.gigabytes, args.folder, args.rounds) for plugin in args.plugins}
    rows = [
        [
            plugin,
            f"{each['booster'][0]:.2f} s, {each['bytes'][0] / 1e9:.2f} GB",
            f"{median(each['booster'][1:]):.2f} s, {max(each['bytes'][1:]) / each['bytes'][0]:.1%} of the first",
            f"{median(each['dcp'][1:]):.2f} s ({harness.ratio(each['dcp'][1:], each['booster'][1:]):.2f}x)",
        ]
        for plugin, each in results.items()
    ]
    harness.print_table("A frozen base. Medians.", ["", "first save", "later saves", "dcp"], rows)
    harness.write_json(args.json, results)


if __name__ == "__main__":
    main()
