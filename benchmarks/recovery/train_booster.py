"""The training script that both `booster run` and torchrun start."""

from functools import partial

from benchmarks.recovery import workload
from benchmarks.recovery.events import WorkerLog
from booster import Booster, CheckpointManager, launch_from_torch


def main() -> None:
    args = workload.parse_args()
    log = WorkerLog(args.folder)
    launch_from_torch()
    log.add("group")
    model, optimizer = workload.build(workload.make_config(args.megabytes))
    log.add("build")
    booster = Booster(plugin="zero3")
    model, optimizer, *_ = booster.boost(model, optimizer)
    log.add("boost")

    state = {"model": model, "optimizer": optimizer}
    saving = {"every_steps": args.disk_every, "memory_every": args.memory_every, "keep_last": 2}
    with CheckpointManager(booster, args.folder / "checkpoints", state, **saving) as manager:
        resumed = manager.resume()
        log.add("resume", resumed)
        backward = partial(booster.backward, optimizer=optimizer)
        for step in workload.train(args, log, model, optimizer, backward, resumed):
            if args.disk_every or args.memory_every:
                manager.maybe_save(step)


if __name__ == "__main__":
    main()
