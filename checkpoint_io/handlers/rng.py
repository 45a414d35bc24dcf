"""Every rank's random generators, as part of a whole-run checkpoint."""

from functools import partial
from typing import Any

from booster.checkpoint_io.core import rng
from booster.checkpoint_io.formats.checksummed_json import compact_json, parsing
from booster.checkpoint_io.formats.filenames import RNG, item_target
from booster.checkpoint_io.formats.json_codec import decode, encode
from booster.checkpoint_io.formats.stored import read_box
from booster.checkpoint_io.formats.whole_run import RunReader
from booster.checkpoint_io.handlers.context import Context
from booster.checkpoint_io.handlers.objects import add_rank_state, read_rank_state
from booster.checkpoint_io.load.pipeline import LoadRequest
from booster.checkpoint_io.save.request import SaveRequest


def add_rng(context: Context, request: SaveRequest) -> None:
    state = rng.capture(context.layouts.runtime_info().device)
    add_rank_state(request, state, "the random state", context.path / RNG, context.comm.rank)


def prepare_rng_load(context: Context, reader: RunReader) -> LoadRequest:
    """On another number of ranks, each gets a new stream that depends on the saved state and on its rank."""
    comm, target = context.comm, item_target(reader.root / RNG, "state")
    if target.entry not in reader.manifest.documents:  # A converted checkpoint has no random state.
        return LoadRequest("no rng")
    stored = reader.open_tensors(target)

    def read(rank: int) -> Any:
        return decode(read_rank_state(stored, rank), lambda name: read_box(stored.tensors[name]))

    with parsing(stored.path):
        # Between them, the ranks read and so verify every saved state.
        saved = {rank: read(rank) for rank in range(comm.rank, reader.world_size, comm.size)}
        state = saved[comm.rank] if comm.size == reader.world_size else None
        basis = state or read(0)
        rng.check(basis)
        seed = rng.derive_seed(compact_json(encode(basis, "the random state")), comm.size) + comm.rank
    return LoadRequest("rng", apply=partial(rng.restore, state, context.layouts.runtime_info().device, seed))
