"""The same training without Booster: torch's DDP, and DLRover's flash checkpoints."""

import copy

import torch
import torch.distributed as dist
from dlrover.python.common.storage import KeepLatestStepStrategy
from dlrover.trainer.torch.flash_checkpoint.ddp import DdpCheckpointer, StorageType
from torch.nn.parallel import DistributedDataParallel

from benchmarks.recovery import workload
from benchmarks.recovery.events import WorkerLog


def resume(checkpointer: DdpCheckpointer, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> int:
    state = checkpointer.load_checkpoint()
    if not state:
        return 0
    model.load_state_dict(state["model"])
    # Without a copy, the optimizers of all ranks would update the same moments, in the checkpoint's shared memory.
    optimizer.load_state_dict(copy.deepcopy(state["optimizer"]))
    return state["step"]


def main() -> None:
    args = workload.parse_args()
    log = WorkerLog(args.folder)
    dist.init_process_group("gloo")
    log.add("group")
    model, optimizer = workload.build(workload.make_config(args.megabytes))
    log.add("build")
    model = DistributedDataParallel(model)
    log.add("boost")

    folder = str(args.folder / "checkpoints")
    checkpointer = DdpCheckpointer(folder, deletion_strategy=KeepLatestStepStrategy(2, folder))
    resumed = resume(checkpointer, model, optimizer)
    log.add("resume", resumed)
    for step in workload.train(args, log, model, optimizer, torch.Tensor.backward, resumed):
        to_disk = args.disk_every and step % args.disk_every == 0
        to_memory = args.memory_every and step % args.memory_every == 0
        if to_disk or to_memory:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            checkpointer.save_checkpoint(step, state, storage_type=StorageType.DISK if to_disk else StorageType.MEMORY)
    # If DDP outlived the group, it would join gloo's threads while it holds the GIL, for which they may be waiting.
    del model
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
