"""Loading one Llama's state under each plugin from the checkpoint of each, against that of its own."""

from collections import defaultdict
from functools import partial
from statistics import median

from benchmarks import harness
from benchmarks.checkpoint import set_cache
from benchmarks.contenders import Ours


def main() -> None:
    parser = harness.make_parser(__doc__, rounds=3)
    harness.add_state_options(parser)
    parser.set_defaults(plugins=["ddp", "zero3", "deepspeed:stage=3", "hybrid:tp_size=2", "hybrid:pp_size=2"])
    args = parser.parse_args()
    harness.become_ranks("benchmarks.reshard", args.ranks)
    llama = partial(harness.outline, args.gigabytes * 1e9 / 12, "hybrid")
    jobs = {plugin: Ours(harness.trained_state(plugin, 0, llama())) for plugin in args.plugins}
    results = {cache: {reader: defaultdict(list) for reader in jobs} for cache in ("warm", "cold")}
    with harness.scratch(args.folder) as root:
        folders = {writer: root / str(number) for number, writer in enumerate(jobs)}
        for writer, job in jobs.items():
            job.save(folders[writer])
        for turn in range(args.rounds):
            for writer in harness.rotated(list(jobs), turn):
                for cache, samples in results.items():
                    for reader, job in jobs.items():
                        set_cache(folders[writer], warm=cache == "warm")
                        load = partial(job.load, folders[writer])
                        samples[reader][writer].append(harness.measure(load, collect=False).seconds)
    for cache, samples in results.items():
        rows = (
            [reader, *(f"{median(row[each]):.2f} s ({harness.ratio(row[each], row[reader]):.2f})" for each in jobs)]
            for reader, row in samples.items()
        )
        title = (
            f"A {cache} load; in brackets, over that of its own checkpoint. Columns: saved under. Rows: loaded under."
        )
        harness.print_table(title, ["", *jobs], rows)
    harness.write_json(args.json, results)


if __name__ == "__main__":
    main()
