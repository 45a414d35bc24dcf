from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

from booster.checkpoint_io.distributed.rendezvous import RestartScopedStore


def test_attempts_on_one_store_never_share_keys():
    store, names = dist.HashStore(), set()
    for _ in range(3):
        assert RestartScopedStore(store, 2, 3).rendezvous(0.01) == [0]  # an attempt that died while starting
        assert RestartScopedStore(store, 0, 3).rendezvous(0.01) == [1, 2]
        ranks = [RestartScopedStore(store, rank, 3) for rank in range(3)]
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(lambda attempt: attempt.rendezvous(60), ranks)) == [[], [], []]
        assert [attempt.store.add("count", 1) for attempt in ranks] == [1, 2, 3]
        names.add(ranks[1].name)
    assert len(names) == 3
