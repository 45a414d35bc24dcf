"""SIMULATED: the real planner and index code on the layouts of large Llamas, in one process, beside DCP's planner.

No tensor exists. Booster's messages pass through a simulated network, and DCP's are only sized. Bytes are those of the
messages that reach and leave the coordinator.
"""

import argparse
import gc
import json
import multiprocessing
import pickle
import time
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed.checkpoint import DefaultSavePlanner, SavePlan
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from benchmarks import harness
from benchmarks.simulated_network import SimulatedJob
from booster.checkpoint_io.core.buffers import CHUNK_BYTES
from booster.checkpoint_io.core.geometry import Box, Shape, chunk_box
from booster.checkpoint_io.distributed.topology import PathIdentity, StorageTopology
from booster.checkpoint_io.formats.contents import RankInfo
from booster.checkpoint_io.formats.filenames import FileNames
from booster.checkpoint_io.formats.index import FileInfo
from booster.checkpoint_io.formats.json_codec import encode
from booster.checkpoint_io.formats.open import open_index
from booster.checkpoint_io.formats.safetensors_header import block_size, build_header
from booster.checkpoint_io.planning import tilings
from booster.checkpoint_io.planning.global_plan import GlobalPlan, PlanRequest, make_global_plan, planned_files
from booster.checkpoint_io.planning.rank_plan import FileKey, make_rank_plan
from booster.checkpoint_io.planning.stripe_plan import make_stripe_plan
from booster.checkpoint_io.planning.stripes import MIN_STRIPE_BYTES, Stripes, divide_files
from booster.checkpoint_io.planning.tilings import LocalPlan, make_local_plan
from booster.checkpoint_io.save import plan_exchange
from booster.checkpoint_io.save.cowriting import Offer, Written, merge_reports, pack_reports, sort_reports_by_owner
from booster.checkpoint_io.save.index_builder import build_index
from booster.checkpoint_io.storage.base import Ticket
from booster.checkpoint_io.storage.direct_io import ALIGNMENT
from booster.checkpoint_io.storage.s3.multipart import PART as S3_PART

MOMENTS = ("/exp_avg", "/exp_avg_sq")


class Llama(NamedTuple):
    layers: int
    width: int
    inner: int
    key_width: int
    vocabulary: int

    def parameters(self) -> Iterator[tuple[str, Shape, int | None]]:
        """Each with the dimension that tensor parallelism cuts."""
        width, inner, keys = self.width, self.inner, self.key_width
        block = {
            f"self_attn.{name}_proj": ((rows, width), 0) for name, rows in (("q", width), ("k", keys), ("v", keys))
        }
        block |= {"self_attn.o_proj": ((width, width), 1), "mlp.down_proj": ((width, inner), 1)}
        block |= {f"mlp.{name}_proj": ((inner, width), 0) for name in ("gate", "up")}
        block |= {f"{name}_layernorm": ((width,), None) for name in ("input", "post_attention")}
        yield "model.embed_tokens.weight", (self.vocabulary, width), 0
        for layer in range(self.layers):
            yield from ((f"model.layers.{layer}.{name}.weight", *rest) for name, rest in block.items())
        yield "model.norm.weight", (width,), None
        yield "lm_head.weight", (self.vocabulary, width), 0

    def write_items(self, rank: int, ranks: int, tp: int, suffixes: tuple[str, ...]) -> Iterator[tilings.WriteItem]:
        """Under FSDP, over tensor parallelism."""
        for name, shape, dim in self.parameters():
            if (box := chunk_box(shape, (dim, 0), (tp, ranks // tp), (rank % tp, rank // tp))).numel:
                yield from (tilings.WriteItem(name + suffix, "F32", shape, box) for suffix in suffixes)


MODELS = {"70B": Llama(80, 8192, 28672, 1024, 128256), "405B": Llama(126, 16384, 53248, 1024, 128256)}


def local_plans(model: Llama, ranks: int, tp: int, suffixes: tuple[str, ...]) -> list[LocalPlan]:
    """A rank's boxes are those of a model with one layer, which spares listing every piece on this one machine."""
    specs: dict[object, Any] = {}
    result = []
    for rank in range(ranks):
        short = make_local_plan(model._replace(layers=1).write_items(rank, ranks, tp, suffixes))
        if short.specs not in specs:
            specs[short.specs] = make_local_plan(model.write_items(rank, ranks, tp, suffixes)).specs
        result.append(LocalPlan(specs[short.specs], short.box_sets))
    return result


def timed(action: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return action(), time.perf_counter() - start


def size(*messages: object) -> int:
    return sum(len(pickle.dumps(each)) for each in messages)


def probe_of(rank: int, contents: dict[str, Any]) -> plan_exchange.PlanProbe:
    """Its strings are new objects, as they are on a real rank, so that pickle cannot share them."""
    host = f"host{rank // 8}"
    folder = PathIdentity(
        str(Path("/checkpoints", "run")), host, (host, str(rank // 8), rank // 8 * 8), (host, 1, 2, ())
    )
    entries = [FileNames(kind).entry(sharded=True, torch_format=False) for kind in contents]
    digests = [plan_exchange.digest(kind) for kind in contents]
    own = [content if rank == 0 else None for content in contents.values()]
    return plan_exchange.PlanProbe(entries, {}, folder, f"{0:016x}", digests, own, {bytes(8): bytes(8)})


def offers_of(plan: GlobalPlan, unit: int) -> dict[FileKey, Offer]:
    """Those of all files with pieces of several ranks, on storage where writers start at multiples of `unit`."""
    offers = {}
    for key, (owner, _, size, _, first_turn), tensors in planned_files(plan):
        if first_turn is not None and size > max(unit, MIN_STRIPE_BYTES):
            start, name = len(build_header("", size, {}, bytes(-(-size // block_size(size)) * 8))[0]), f"{key[1]:032d}"
            trainable = frozenset(tensor.name for tensor, _ in tensors)
            offers[key] = Offer(owner, name, start + size, start, block_size(size), Ticket(name * 4, unit), trainable)
    return offers


def stripes_of(plan: GlobalPlan, offers: dict[FileKey, Offer], places: list[int]) -> dict[FileKey, Stripes]:
    return divide_files(plan, {key: offer.grid for key, offer in offers.items()}, places)


def balance(plan: GlobalPlan, ranks: int, divided: dict[FileKey, Stripes]) -> float:
    """The bytes that the busiest rank writes, over the mean."""
    loads = np.zeros(ranks)
    for file in planned_files(plan):
        bounds, writers = divided.get(file.key) or ([0, file.spec.size], [file.spec.owner])
        np.add.at(loads, writers, np.diff(bounds))
    return loads.max() / loads.mean()


def messages(
    sets: dict[str, list[LocalPlan]], plan: GlobalPlan, contents: dict[str, Any], files: dict, *, is_first: bool
) -> dict[str, float]:
    """The agreements of a blocking save to S3, with messages like those of `save/pipeline.py`."""
    ranks = len(sets["model"])
    job, own_files = SimulatedJob(ranks), [{} for _ in range(ranks)]
    for kind, each in zip(sets, plan.sets, strict=True):
        for file, (name, info) in zip(each.files, files[kind], strict=True):
            own_files[file.owner][f"{kind}/{name}"] = info
    job.agree(lambda rank: None, [None] * ranks)
    topology = StorageTopology(shared=True, is_leader=False)
    job.agree(lambda rank: probe_of(rank, contents), [(True, None, topology, (True, [False] * 2)) for _ in own_files])
    if is_first:
        senders = [{id(own.specs): rank for rank, own in reversed(list(enumerate(each)))} for each in sets.values()]
        by_rank = list(zip(*sets.values(), strict=True))
        lowest = [[first[id(own.specs)] for own, first in zip(plans, senders, strict=True)] for plans in by_rank]
        job.agree(lambda rank: [plan_exchange.digest(kind) for kind in sets], lowest)
        job.agree(
            lambda rank: [
                own if sender == rank else own._replace(specs=())
                for own, sender in zip(by_rank[rank], lowest[rank], strict=True)
            ],
            [plan] * ranks,
        )
    job.agree(lambda rank: None, [(f"{0:016x}", False, list(own), []) for own in own_files])
    offers, own_offers, written = offers_of(plan, S3_PART), [{} for _ in own_files], [{} for _ in own_files]
    for key, (bounds, writers) in stripes_of(plan, offers, [0] * ranks).items():
        offer = own_offers[offers[key].owner][key] = offers[key]
        for start, stop, writer in zip(bounds[1:].tolist(), bounds[2:].tolist(), writers[1:].tolist(), strict=False):
            digests, receipts = written[writer].setdefault(key, Written({}, {}))
            digests.update({at: bytes(8 * CHUNK_BYTES // offer.block) for at in range(start, stop, CHUNK_BYTES)})
            receipts.update({at // S3_PART: {"ETag": f'"{at:032x}"'} for at in range(start, stop, S3_PART)})
    job.agree(lambda rank: own_offers[rank], [(offers, (0,) * ranks)] * ranks)
    gc.freeze()  # A real rank's garbage collector does not have to walk the objects of all the others.
    job.agree(
        lambda rank: pack_reports((offers[key].owner, key, each) for key, each in written[rank].items()),
        sort_reports_by_owner,
        merge_reports,
    )
    job.agree(lambda rank: (own_files[rank], []), [1 << 40] * ranks)
    job.agree(lambda rank: None, [None] * ranks)
    return job.totals()


def ours(model: Llama, ranks: int, tp: int) -> dict[str, float]:
    sets = {"model": local_plans(model, ranks, tp, ("",)), "optimizer": local_plans(model, ranks, tp, MOMENTS)}
    Path("/proc/self/clear_refs").write_text("5")
    before = harness.status("VmRSS")
    requests = [PlanRequest(each, kind == "model", 1 << 30) for kind, each in sets.items()]
    plan, planning_time = timed(lambda: make_global_plan(requests, ranks))
    offers, everyone = offers_of(plan, S3_PART), [0] * ranks
    _, rank_plan_time = timed(
        lambda: make_stripe_plan(plan, make_rank_plan(plan, 0), stripes_of(plan, offers, everyone))
    )
    state = {"step": {"value": encode(torch.tensor(1000.0), "")}}
    parameters = {
        name: {"shape": shape, "dtype": "float32", "state": state | {m[1:]: {"elementwise": name + m} for m in MOMENTS}}
        for name, shape, _ in model.parameters()
    }
    contents = {"model": {}, "optimizer": {"groups": [{"params": list(parameters)}], "parameters": parameters}}
    files = {
        kind: [
            (
                FileNames(kind).shard(number + 1, len(each.files), 1, torch_format=False),
                FileInfo(file.size, f"{number:016x}"),
            )
            for number, file in enumerate(each.files)
        ]
        for kind, each in zip(sets, plan.sets, strict=True)
    }
    indexes, index_time = timed(
        lambda: [
            build_index(k, contents[k], each, plan.tilings, files[k]) for k, each in zip(sets, plan.sets, strict=True)
        ]
    )
    memory = harness.status("VmHWM") - before

    def open_as_a_rank() -> None:
        stored = open_index(json.loads(indexes[1]), Path("index.json"), "optimizer", RankInfo(rank=1 << 30))
        for item in model.write_items(0, ranks, tp, MOMENTS):
            stored.tensors[item.name].overlapping(item.box)

    on_disk = offers_of(plan, ALIGNMENT)
    in_pieces = make_global_plan([request._replace(whole=False) for request in requests], ranks)
    first, later = (messages(sets, plan, contents, files, is_first=is_first) for is_first in (True, False))
    probes = [probe_of(0, contents)] * ranks
    return {
        "plan_seconds": planning_time + rank_plan_time,
        "index_seconds": index_time + timed(lambda: plan_exchange.compare_probes(probes))[1],
        "open_seconds": timed(open_as_a_rank)[1],
        "coordinator_mib": memory,
        "index_bytes": sum(map(len, indexes)),
        **{f"first_{name}": value for name, value in first.items()},
        **{f"later_{name}": value for name, value in later.items()},
        "planned_bytes": sum(file.size for each in plan.sets for file in each.files),
        "balance": balance(plan, ranks, stripes_of(plan, offers, everyone)),
        "balance, parallel": balance(plan, ranks, stripes_of(plan, on_disk, everyone)),
        "balance, NFS": balance(plan, ranks, stripes_of(plan, on_disk, [rank // 8 for rank in range(ranks)])),
        "balance, pieces": balance(in_pieces, ranks, {}),
    }


def theirs(model: Llama, ranks: int, tp: int) -> dict[str, float]:
    properties, torch_size = TensorProperties(torch.float32), cache(torch.Size)

    def item(name: str, shape: Shape, box: Box) -> WriteItem:
        chunk = ChunkStorageMetadata(torch_size(box.offset), torch_size(box.shape))
        data = TensorWriteData(chunk, properties, torch_size(shape))
        return WriteItem(MetadataIndex(name, chunk.offsets), WriteItemType.SHARD, tensor_data=data)

    Path("/proc/self/clear_refs").write_text("5")
    before = harness.status("VmRSS")
    plans = [
        SavePlan(
            [item(each.name, each.shape, each.box) for each in model.write_items(rank, ranks, tp, ("", *MOMENTS))],
            planner_data={},
        )
        for rank in range(ranks)
    ]
    (final, metadata), seconds = timed(lambda: DefaultSavePlanner().create_global_plan(plans))
    results = [
        [WriteResult(each.index, 1 << 20, _StorageInfo(f"__{rank}_0.distcp", 1 << 30, 1 << 20)) for each in plan.items]
        for rank, plan in enumerate(final)
    ]
    metadata.storage_data = {each.index: each.storage_data for own in results for each in own}
    index, index_time = timed(lambda: pickle.dumps(metadata))
    loads = [sum(4 * each.tensor_data.chunk.sizes.numel() for each in plan.items) for plan in final]
    return {
        "plan_seconds": seconds,
        "index_seconds": index_time,
        "open_seconds": timed(lambda: pickle.loads(index))[1],
        "coordinator_mib": harness.status("VmHWM") - before,
        "index_bytes": len(index),
        "first_bytes": ranks * size(plans[0], final[0], results[0]),
        "later_bytes": ranks * size(results[0]),  # with its plan cache on
        "planned_bytes": sum(loads),
        "balance": max(loads) / np.mean(loads),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--ranks", nargs="+", type=int, default=[8, 64, 512, 4096])
    parser.add_argument("--tp", type=int, default=1, help="tensor parallelism below FSDP")
    parser.add_argument("--dcp-up-to", type=int, default=64, help="ranks; it needs about 1 GB for each 0.5M pieces")
    parser.add_argument("--json", type=Path, help="also write every measurement to this file")
    args, results = parser.parse_args(), {}
    for name in args.models:
        for ranks in args.ranks:
            for planner, measure in {"booster": ours, **({"dcp": theirs} if ranks <= args.dcp_up_to else {})}.items():
                with multiprocessing.get_context("fork").Pool(1) as pool:  # each starts with no memory to reuse
                    results[f"{name}, {ranks} ranks, {planner}"] = pool.apply(measure, (MODELS[name], ranks, args.tp))
    rows = [
        [
            name,
            *(f"{each[key]:.2f} s" for key in ("plan_seconds", "index_seconds", "open_seconds")),
            f"{each['coordinator_mib']:.0f} MiB",
            *(f"{each[key] / 1e6:.1f} MB" for key in ("index_bytes", "first_bytes", "later_bytes")),
            ", ".join(f"{value:.2f}" for key, value in each.items() if key.startswith("balance")),
        ]
        for name, each in results.items()
    ]
    header = [
        "",
        "plan",
        "each save",
        "open",
        "memory",
        "index",
        "first save's messages",
        "later",
        "busiest / mean: S3, parallel, NFS, pieces",
    ]
    harness.print_table("Simulated.", header, rows)
    rows = [
        [
            name,
            *(f"{each[f'first_{key}']}, {each[f'later_{key}']}" for key in ("messages", "hops")),
            f"{each['first_seconds']:.3f}, {each['later_seconds']:.3f} s",
            str(each["first_connections"]),
        ]
        for name, each in results.items()
        if "first_hops" in each
    ]
    harness.print_table("Simulated: the first save, and later.", ["", "messages", "hops", "time", "connections"], rows)
    harness.write_json(args.json, results)


if __name__ == "__main__":
    main()
