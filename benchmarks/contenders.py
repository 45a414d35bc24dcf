"""The ways to save and load a training state that are compared. Every save is durable when it returns."""

import ctypes
import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor
from xxhash import xxh3_64_digest

from benchmarks.harness import Subject, Transformer, local, tensors_of
from booster.plugins import DeepSpeedPlugin


def fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def sync_all(folder: Path, pattern: str) -> None:
    """For a library whose first rank writes, and does not fsync."""
    for path in [*folder.glob(pattern), folder] if dist.get_rank() == 0 else ():
        fsync(path)


class Contender:
    name: str

    def __init__(self, subject: Subject) -> None:
        self.subject = subject

    def applies(self) -> bool:
        return True

    def tensors(self) -> list[torch.Tensor]:
        """What a load must restore."""
        return tensors_of(self.subject)

    def save(self, folder: Path) -> None:
        raise NotImplementedError

    def load(self, folder: Path) -> None:
        raise NotImplementedError


class Ours(Contender):
    name = "booster"

    def state(self) -> dict[str, object]:
        return {"model": self.subject.model, "optimizer": self.subject.optimizer}

    def save(self, folder: Path) -> None:
        self.subject.booster.save_checkpoint(folder, self.state())

    def load(self, folder: Path) -> None:
        self.subject.booster.load_checkpoint(folder, self.state())


class Disk(Contender):
    """The same number of bytes and no other work: direct I/O from 4 threads a rank, into a preallocated file."""

    name = "disk"
    CHUNK, THREADS = 4 << 20, 4

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self._size = subject.nbytes // dist.get_world_size() // self.CHUNK * self.CHUNK + self.CHUNK
        self._buffers = [mmap.mmap(-1, self.CHUNK, flags=mmap.MAP_PRIVATE) for _ in range(self.THREADS)]
        for buffer in self._buffers:
            buffer.madvise(mmap.MADV_HUGEPAGE)
            buffer[:] = os.urandom(self.CHUNK)

    def tensors(self) -> list[torch.Tensor]:
        return []

    def _write(self, descriptor: int, buffer: mmap.mmap, offset: int) -> None:
        os.pwritev(descriptor, [buffer], offset)

    def _read(self, descriptor: int, buffer: mmap.mmap, offset: int) -> None:
        os.preadv(descriptor, [buffer], offset)

    def _transfer(self, folder: Path, *, writing: bool) -> None:
        path, flags = folder / f"rank{dist.get_rank()}", os.O_RDWR | os.O_CREAT
        try:
            descriptor = os.open(path, flags | os.O_DIRECT)
        except OSError:
            descriptor = os.open(path, flags)
        if writing:
            os.posix_fallocate(descriptor, 0, self._size)
        offsets = iter(range(0, self._size, self.CHUNK))

        def work(buffer: mmap.mmap) -> None:
            for offset in offsets:
                (self._write if writing else self._read)(descriptor, buffer, offset)

        with ThreadPoolExecutor(self.THREADS) as pool:
            list(pool.map(work, self._buffers))
        if writing:
            os.fsync(descriptor)
            fsync(folder)
        os.close(descriptor)

    def save(self, folder: Path) -> None:
        self._transfer(folder, writing=True)

    def load(self, folder: Path) -> None:
        self._transfer(folder, writing=False)


class BareLoop(Disk):
    """The bare disk with the work that checksums need: it copies and hashes each chunk of one block of memory."""

    name = "loop"

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self._memory = torch.rand(self._size // 4)

    def _write(self, descriptor: int, buffer: mmap.mmap, offset: int) -> None:
        ctypes.memmove(ctypes.byref(ctypes.c_char.from_buffer(buffer)), self._memory.data_ptr() + offset, self.CHUNK)
        xxh3_64_digest(buffer)
        super()._write(descriptor, buffer, offset)

    def _read(self, descriptor: int, buffer: mmap.mmap, offset: int) -> None:
        super()._read(descriptor, buffer, offset)
        xxh3_64_digest(buffer)
        ctypes.memmove(self._memory.data_ptr() + offset, ctypes.byref(ctypes.c_char.from_buffer(buffer)), self.CHUNK)


class DCP(Contender):
    """torch.distributed.checkpoint as its tutorial uses it."""

    name = "dcp"

    def applies(self) -> bool:
        return self.subject.booster.plugin.label() in ("single", "ddp", "zero2", "zero3")  # it cannot read the others

    def state(self) -> dict[str, Any]:
        model, optimizer = get_state_dict(self.subject.model.unwrap(), self.subject.optimizer.unwrap())
        return {"model": model, "optimizer": optimizer}

    def save(self, folder: Path) -> None:
        dcp.save(self.state(), storage_writer=dcp.FileSystemWriter(folder, sync_files=True))
        fsync(folder)

    def reader(self, folder: Path) -> Any:
        return dcp.FileSystemReader(folder)

    def load(self, folder: Path) -> None:
        state = self.state()
        dcp.load(state, storage_reader=self.reader(folder))
        self.install(state)

    def install(self, state: dict[str, Any]) -> None:
        model, optimizer = self.subject.model.unwrap(), self.subject.optimizer.unwrap()
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


class ConsolidatedDCP(DCP):
    """With the weights in whole safetensors files, which transformers opens, as Booster's are."""

    name = "dcp+hf"

    def save(self, folder: Path) -> None:
        state = self.state()
        writer = dcp.HuggingFaceStorageWriter(str(folder / "model"), save_distributed=True, enable_consolidation=True)
        dcp.save(state["model"], storage_writer=writer)
        dcp.save({"optimizer": state["optimizer"]}, storage_writer=dcp.FileSystemWriter(folder / "optimizer"))
        sync_all(folder / "model", "*.*")

    def load(self, folder: Path) -> None:
        state = self.state()
        dcp.load(state["model"], storage_reader=dcp.HuggingFaceStorageReader(str(folder / "model")))
        dcp.load({"optimizer": state["optimizer"]}, checkpoint_id=folder / "optimizer")
        self.install(state)


class TorchCheckpointing(DCP):
    """Meta's `torch-checkpointing`, with blocking saves. Every rank writes all that it holds.

    Its resharding is off, as that needs CUDA. So is its direct I/O, with which a save fails on ext4.
    """

    name = "torch-checkpointing"

    def applies(self) -> bool:
        return super().applies() and find_spec("torch_checkpointing") is not None

    @cached_property
    def manager(self) -> Any:
        from torch_checkpointing import CheckpointManager
        from torch_checkpointing.config import SyncCheckpointSaverConfig
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

        return CheckpointManager.Config(
            save=SyncCheckpointSaverConfig(),
            storage_config=LocalFileSystemStorageConfig(use_direct_io=False),
        ).build()

    def save(self, folder: Path) -> None:
        self.manager.save(str(folder / "step"), self.state())
        sync_all(folder, "**/*")

    def load(self, folder: Path) -> None:
        self.install(dict(self.manager.load(folder / "step", into=self.state())))


class DeepSpeed(Contender):
    """DeepSpeed's own checkpoints, of an engine of its own at the plugin's stage."""

    name = "deepspeed"

    def applies(self) -> bool:
        return isinstance(self.subject.booster.plugin, DeepSpeedPlugin)

    @cached_property
    def engine(self) -> Any:
        ours = self.subject.model
        model = Transformer(len(ours.layers), ours.embed.num_embeddings, ours.embed.embedding_dim)
        engine = bare_deepspeed(model, self.subject.booster.plugin.stage)
        engine.backward(engine(torch.arange(8, device=engine.device).view(2, 4)).square().mean())
        engine.step()
        return engine

    def tensors(self) -> list[torch.Tensor]:
        state = self.engine.basic_optimizer.state
        return [each.detach() for flat, values in state.items() for each in (flat, *values.values()) if each.ndim]

    def save(self, folder: Path) -> None:
        self.engine.save_checkpoint(folder, "tag")
        for path in [*sorted(folder.glob("tag/*"))[dist.get_rank() :: dist.get_world_size()], folder / "tag", folder]:
            fsync(path)

    def load(self, folder: Path) -> None:
        self.engine.load_checkpoint(folder, "tag")


def bare_deepspeed(model: torch.nn.Module, stage: int) -> Any:
    import deepspeed

    zero = {"stage": stage, "reduce_bucket_size": sum(parameter.numel() for parameter in model.parameters())}
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0, "zero_optimization": zero}
    return deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]


class OwnCopy(Contender):
    """A library that must wrap a model and an optimizer of its own."""

    theirs: Any
    """Its main object, the model and the optimizer."""

    def plain(self) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
        ours = self.subject.model
        model = Transformer(len(ours.layers), ours.embed.num_embeddings, ours.embed.embedding_dim)
        return model, torch.optim.AdamW(model.parameters())

    def tensors(self) -> list[torch.Tensor]:
        _, model, optimizer = self.theirs
        state = (optimizer.unwrap() if hasattr(optimizer, "unwrap") else optimizer).state
        return [t.detach() for p in model.parameters() for t in (p, state[p]["exp_avg"], state[p]["exp_avg_sq"])]


class Accelerate(OwnCopy):
    """`save_state` and `load_state` under its DDP."""

    name = "accelerate"

    def applies(self) -> bool:
        return self.subject.booster.plugin.label() == "ddp" and hasattr(self.subject.model, "layers")

    @cached_property
    def theirs(self) -> tuple[Any, Any, Any]:
        from accelerate import Accelerator

        accelerator = Accelerator(cpu=self.subject.booster.device.type == "cpu")
        model, optimizer = accelerator.prepare(*self.plain())
        accelerator.backward(model(torch.arange(8, device=accelerator.device).view(2, 4)).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        return accelerator, model, optimizer

    def save(self, folder: Path) -> None:
        self.theirs[0].save_state(folder)
        sync_all(folder, "*")

    def load(self, folder: Path) -> None:
        self.theirs[0].load_state(folder, map_location="cpu")


class ColossalAI(OwnCopy):
    """Its sharded save and load under its DDP plugin. Run the benchmark in its environment to include it."""

    name = "colossalai"

    def applies(self) -> bool:
        return self.subject.booster.plugin.label() == "ddp" and find_spec("colossalai") is not None

    @cached_property
    def theirs(self) -> tuple[Any, Any, Any]:
        from colossalai.accelerator import get_accelerator
        from colossalai.booster import Booster
        from colossalai.booster.plugin import TorchDDPPlugin

        if (device := self.subject.booster.device).type == "cpu":
            get_accelerator().synchronize = lambda device=None: None  # its own raises
        booster = Booster(device.type, plugin=TorchDDPPlugin())
        model, optimizer, *_ = booster.boost(*self.plain())
        booster.backward(model(torch.arange(8, device=device).view(2, 4)).square().mean(), optimizer)
        optimizer.step()
        optimizer.zero_grad()
        return booster, model, optimizer

    def save(self, folder: Path) -> None:
        booster, model, optimizer = self.theirs
        booster.save_model(model, str(folder / "modeling"), shard=True)
        booster.save_optimizer(optimizer, str(folder / "optimizer"), shard=True)
        sync_all(folder, "**/*")

    def load(self, folder: Path) -> None:
        booster, model, optimizer = self.theirs
        booster.load_model(model, str(folder / "modeling"))
        booster.load_optimizer(optimizer, str(folder / "optimizer"))


class FilePerRank(Contender):
    """Each rank saves its shards and an equal share of the replicas. That loads only in the same layout."""

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        if not self.applies():
            return
        rank, size = dist.get_rank(), dist.get_world_size()
        tensors = dict(subject.model.named_parameters())
        for name, parameter in list(tensors.items()):
            state = subject.optimizer.state.get(parameter, {})
            tensors |= {f"{name}/{key}": value for key, value in state.items() if key != "step"}
        everyones: list[set[str]] = [set()] * size
        dist.all_gather_object(everyones, set(tensors))
        loads = [0] * size
        self._writers = dict.fromkeys(tensors, rank)
        for name in sorted(set.intersection(*everyones), key=lambda name: (-tensors[name].numel(), name)):
            if not isinstance(tensors[name], DTensor):
                self._writers[name] = writer = loads.index(min(loads))
                loads[writer] += tensors[name].numel()

    def applies(self) -> bool:
        return self.subject.booster.plugin.label() in ("single", "ddp", "zero1", "zero2", "zero3")

    def _tensors(self) -> dict[str, torch.Tensor]:
        parameters, state = dict(self.subject.model.named_parameters()), self.subject.optimizer.state
        names = (name.partition("/") for name in self._writers)
        return {a + b + c: local(state[parameters[a]][c] if c else parameters[a]) for a, b, c in names}

    def save(self, folder: Path) -> None:
        rank = dist.get_rank()
        path = folder / f"rank{rank}"
        self.write({name: tensor for name, tensor in self._tensors().items() if self._writers[name] == rank}, path)
        fsync(path)
        fsync(folder)

    def load(self, folder: Path) -> None:
        tensors = self._tensors()
        for writer in sorted(set(self._writers.values()), key=lambda rank: rank != dist.get_rank()):
            for name, value in self.read(folder / f"rank{writer}").items():
                if self._writers.get(name) == writer:
                    tensors[name].copy_(value)

    def write(self, tensors: dict[str, torch.Tensor], path: Path) -> None:
        raise NotImplementedError

    def read(self, path: Path) -> dict[str, torch.Tensor]:
        raise NotImplementedError


class TorchSave(FilePerRank):
    name = "torch.save"

    def write(self, tensors: dict[str, torch.Tensor], path: Path) -> None:
        torch.save(tensors, path)

    def read(self, path: Path) -> dict[str, torch.Tensor]:
        return torch.load(path, map_location="cpu")


class Safetensors(FilePerRank):
    name = "safetensors"

    def write(self, tensors: dict[str, torch.Tensor], path: Path) -> None:
        safetensors.torch.save_file(tensors, path)

    def read(self, path: Path) -> dict[str, torch.Tensor]:
        return safetensors.torch.load_file(path)


CONTENDERS = {
    kind.name: kind
    for kind in (
        Ours,
        Disk,
        BareLoop,
        DCP,
        ConsolidatedDCP,
        TorchCheckpointing,
        DeepSpeed,
        ColossalAI,
        Accelerate,
        TorchSave,
        Safetensors,
    )
}
