"""Saving to and loading from S3: Booster against DCP's fsspec writer and reader, on a SeaweedFS that it starts."""

import os
import secrets
import shutil
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from statistics import median
from typing import Any

import s3fs
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

from benchmarks import harness
from benchmarks.checkpoint import checked_load
from benchmarks.contenders import DCP, Ours
from benchmarks.harness import Sample, Subject, measure
from benchmarks.s3_server import BUCKET, KEYS, delayed, seaweed


class OursOnS3(Ours):
    def __init__(self, subject: Subject, options: dict[str, Any]) -> None:
        super().__init__(subject)
        self.options = options

    def save(self, folder: Any) -> None:
        self.subject.booster.save_checkpoint(folder, self.state(), storage_options=self.options)

    def load(self, folder: Any) -> None:
        self.subject.booster.load_checkpoint(folder, self.state(), storage_options=self.options)


class DCPOnS3(DCP):
    def __init__(self, subject: Subject, options: dict[str, Any], threads: int = 1, **reading: Any) -> None:
        super().__init__(subject)
        self.options, self.threads, self.reading = options, threads, reading
        self.name = "dcp, tuned" if reading else "dcp"

    def save(self, folder: Any) -> None:
        dcp.save(self.state(), storage_writer=FsspecWriter(folder, thread_count=self.threads, **self.options))

    def reader(self, folder: Any) -> Any:
        return FsspecReader(folder, **self.options, **self.reading)


def compare(subject: Subject, options: dict[str, Any], rounds: int) -> dict[str, dict[str, list[Sample]]]:
    tuned = DCPOnS3(subject, options, 8, default_block_size=16 << 20, default_cache_type="blockcache")
    contenders = [each for each in (OursOnS3(subject, options), DCPOnS3(subject, options), tuned) if each.applies()]
    samples: dict[str, dict[str, list[Sample]]] = {each.name: defaultdict(list) for each in contenders}
    for turn in range(rounds + 1):
        for each in harness.rotated(contenders, turn):
            url = harness.from_first_rank(f"s3://{BUCKET}/{secrets.token_hex(4)}")
            samples[each.name]["save"].append(measure(partial(each.save, url), trim=not turn))
            os.sync()  # the server answers before its writes have reached the disk
            samples[each.name]["load"].append(checked_load(each, url, trim=not turn))
            if dist.get_rank() == 0:
                s3fs.S3FileSystem(skip_instance_cache=True, **options).rm(url, recursive=True)
    return samples


def report(title: str, samples: dict[str, dict[str, list[Sample]]]) -> None:
    def cells(name: str, phase: str) -> list[str]:
        ours, theirs = ([sample.seconds for sample in samples[each][phase][1:]] for each in ("booster", name))
        ratio = harness.ratio(theirs, ours)
        return [f"{median(theirs):.2f} s ({ratio:.2f}x)", f"{max(each.extra_mib for each in samples[name][phase]):.0f}"]

    rows = ([name, *cells(name, "save"), *cells(name, "load")] for name in samples)
    harness.print_table(title, ["", "save", "MiB", "load", "MiB"], rows)


def main() -> None:
    parser = harness.make_parser(__doc__, rounds=3)
    harness.add_state_options(parser)
    parser.add_argument("--weed", default=shutil.which("weed"), help="SeaweedFS's program; conda-forge has it")
    parser.add_argument("--latencies", nargs="+", type=float, default=[0, 30], help="added to each request, in ms")
    args = parser.parse_args()
    if args.weed is None:
        parser.error("weed is not on the PATH. Install SeaweedFS, or pass --weed.")
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    harness.become_ranks("benchmarks.bucket", args.ranks)
    results, first = {}, dist.get_rank() == 0
    for plugin in args.plugins:
        subject = harness.trained_state(plugin, args.gigabytes)
        for latency in args.latencies:
            with harness.scratch(args.folder) as folder, ExitStack() as stack:
                port = stack.enter_context(seaweed(args.weed, folder.absolute())) if first else 0
                port = harness.from_first_rank(stack.enter_context(delayed(port, latency, folder)) if first else 0)
                samples = compare(subject, {"endpoint_url": f"http://127.0.0.1:{port}", **KEYS}, args.rounds)
            results[f"{plugin}, {latency:g} ms"] = samples
            report(f"{plugin}, {subject.nbytes / 1e9:.2f} GB, {latency:g} ms more for each request. Medians.", samples)
    harness.write_json(args.json, results)


if __name__ == "__main__":
    main()
