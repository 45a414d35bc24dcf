"""Compare many drawn cases with plain PyTorch, or repeat and shrink one."""

import argparse
import ast
import os
from collections import Counter

import torch

from tests.differential.cases import Case, draw, without
from tests.differential.jobs import check, shrink


def seeds(text):
    first, _, end = text.partition(":")
    return range(int(first), int(end or int(first) + 1))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.differential", description=__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--seeds", type=seeds, help="one seed, or A:B for those from A up to B")
    source.add_argument("--case", type=ast.literal_eval, action="append", help="a description, as a finding prints it")
    parser.add_argument("--plugin", default="", help="only the cases whose plugin starts with this")
    parser.add_argument("--without", nargs="+", default=[], help="features to switch off, such as clip or Tied")
    parser.add_argument("--shrink", action="store_true", help="switch off each feature that a finding does not need")
    parser.add_argument("--verbose", action="store_true", help="print every case, with tracebacks")
    parser.add_argument("--patience", type=int, default=30, help="the seconds after which a case counts as hung")
    options = parser.parse_args()
    torch.set_num_threads(1)
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # The reason is in conftest.py.
    cases = [Case(**each) for each in options.case] if options.case else map(draw, options.seeds)
    cases = [without(case, options.without) for case in cases if case.plugin.startswith(options.plugin)]
    verdicts = []
    for verdict in check(cases, patience=options.patience):
        verdicts.append(verdict)
        if options.shrink and not verdict.right:
            verdict = shrink(verdict, patience=options.patience)
        if options.verbose or not verdict.right:
            print(verdict, *[verdict.details] * options.verbose, sep="\n", flush=True)
    for summary, count in Counter(verdict.summary for verdict in verdicts if verdict.kind == "refused").most_common():
        print(f"{count} refused: {summary}")
    for plugin in sorted({case.plugin for case in cases}):
        kinds = Counter(verdict.kind for verdict in verdicts if verdict.case.plugin == plugin)
        print(f"{plugin}: {', '.join(f'{count} {kind}' for kind, count in kinds.most_common())}")
    return not all(verdict.right for verdict in verdicts)


if __name__ == "__main__":
    raise SystemExit(main())
