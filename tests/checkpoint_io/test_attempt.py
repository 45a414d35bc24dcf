from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

from booster.checkpoint_io.distributed.rendezvous import Rendezvous


def test_attempts_on_one_store_never_share_keys():
    store = dist.HashStore()
    for _ in range(3):
        assert Rendezvous(store, 2, 3).wait(0.01) == [0]  # an attempt that died while starting
        assert Rendezvous(store, 0, 3).wait(0.01) == [1, 2]
        ranks = [Rendezvous(store, rank, 3) for rank in range(3)]
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(lambda attempt: attempt.wait(60), ranks)) == [None] * 3
        assert [attempt.store.add("count", 1) for attempt in ranks] == [1, 2, 3]


def test_ranks_that_have_waited_in_vain_meet_at_their_next_try():
    store = dist.HashStore()
    ranks = [Rendezvous(store, rank, 3) for rank in range(3)]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda attempt: attempt.wait(1), ranks[:2])) == [[2], [2]]
        assert list(pool.map(lambda attempt: attempt.wait(60), ranks)) == [None] * 3
