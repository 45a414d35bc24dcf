"""Dividing files into stripes, on random layouts and on a large job."""

from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from booster.checkpoint_io.core.geometry import Box, chunk_box
from booster.checkpoint_io.planning import stripes
from booster.checkpoint_io.planning.fragments import fragments_of
from booster.checkpoint_io.planning.global_plan import planned_files
from booster.checkpoint_io.planning.rank_plan import make_rank_plan
from booster.checkpoint_io.planning.stripe_plan import make_stripe_plan
from booster.checkpoint_io.planning.stripes import Grid, divide_files
from booster.checkpoint_io.planning.tilings import WriteItem
from tests.checkpoint_io.test_plan import Asked, global_plan, jobs

CHUNK = 64


def elements_by_position(plan):
    """For each element that a file or a stripe gets: its byte in the file, its rank, its piece and its index there."""
    for number, sources in fragments_of(plan).items():
        for rank, fragments in sources.items():
            for fragment in fragments:
                (position, slab, part), box = fragment.chunk_slice, fragment.piece[2]
                indices = torch.arange(box.numel).view((box.numel,) if fragment.flat else box.shape)
                indices = indices[part.slices(Box((0,), (box.numel,)) if fragment.flat else box)]
                places = torch.arange(slab.numel).view(slab.shape)[part.slices(slab)] * fragment.dtype.itemsize
                start = plan.origin + number * CHUNK + position
                for place, index in zip(places.flatten().tolist(), indices.flatten().tolist(), strict=True):
                    yield plan.key, start + place, rank, fragment.piece, index


def messages(plans, sender):
    return sorted(
        (plan.owner, plan.first_turn + number, sources[sender])
        for plan in plans
        for number, sources in fragments_of(plan).items()
        if sender in sources and sender != plan.owner
    )


@settings(max_examples=200)
@given(jobs, st.sampled_from([8, 32]), st.sampled_from([0, 8, 24]), st.lists(st.integers(0, 1), min_size=5))
def test_stripes_hold_what_the_whole_files_would_and_all_ranks_agree_on_them(job, unit, head, places):
    plan, ranks = global_plan(*job, chunk_bytes=CHUNK), range(job[1])
    exchanged = [file for file in planned_files(plan) if file.spec.first_turn is not None]
    grids = {file.key: Grid(min(head, file.spec.size), unit) for file in exchanged[:3]}
    with mock.patch.object(stripes, "MIN_STRIPE_BYTES", 16):
        divided = divide_files(plan, grids, places[: job[1]])
    for file in exchanged[:3]:
        bounds, writers = divided[file.key]
        assert all(places[writer] == places[file.spec.owner] for writer in writers)
        assert all((bound - head) % unit == 0 for bound in bounds[1:] if bound != file.spec.size)
    wholes = [make_rank_plan(plan, rank) for rank in ranks]
    rounds = list(zip(*(make_stripe_plan(plan, each, divided) for each in wholes), strict=True))
    for rank_plans in rounds:
        parts = [part for each in rank_plans for part in each.files_to_write]
        turns = Counter((part.owner, part.first_turn + number) for part in parts for number in range(part.chunks))
        assert set(turns.values()) <= {1}
        assert all(messages(rank_plans[rank].files_to_send, rank) == messages(parts, rank) for rank in ranks)
    in_stripes, in_files = (
        Counter(element for each in plans for part in each.files_to_write for element in elements_by_position(part))
        for plans in ([each for rank_plans in rounds for each in rank_plans], wholes)
    )
    assert in_stripes == in_files


def sharded(shapes, ranks):
    return [
        [WriteItem(f"t{n}", "F32", shape, chunk_box(shape, (0,), (ranks,), (rank,))) for n, shape in enumerate(shapes)]
        for rank in range(ranks)
    ]


@pytest.mark.parametrize(
    ("hosts", "grid"), [(1, Grid(7 << 20, 8 << 20)), (1, Grid(0, 1 << 16)), (16, Grid(0, 1 << 16))]
)
def test_one_large_weight_does_not_hold_up_the_others(hosts, grid):
    offers = sharded([(128_000, 4096), *[(4096, 4096)] * 60, *[(14336, 4096)] * 30], 128)
    plan = global_plan([Asked(offers, True, 1 << 30)], 128)
    places = [rank * hosts // 128 for rank in range(128)]
    loads = np.zeros(128)
    for bounds, writers in divide_files(plan, {file.key: grid for file in planned_files(plan)}, places).values():
        np.add.at(loads, writers, np.diff(bounds))
    assert loads.sum() == sum(file.size for file in plan.sets[0].files)
    # Where only its own host may write a file, the embedding is divided among that host's ranks.
    assert loads.max() < (1.1 * loads.mean() if hosts == 1 else 128_000 * 4096 * 4 / 6)
