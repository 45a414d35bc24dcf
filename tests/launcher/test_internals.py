"""What `launcher/torch_internals.py` assumes of torch."""

import inspect
import re
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch.distributed as dist
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.rendezvous import dynamic_rendezvous
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.numa import binding

from booster.launcher import torch_internals


def test_the_agent_calls_what_is_replaced():
    assert "self._invoke_run(" in inspect.getsource(LocalElasticAgent.run)
    assert "self._assign_worker_ranks(" in inspect.getsource(LocalElasticAgent._rendezvous)
    source = inspect.getsource(LocalElasticAgent._start_workers)
    passed = set(re.findall(r"(\w+)=", source.partition("self._pcontext = start_processes(")[2]))
    assert {"name", "args", "envs", "logs_specs", "log_line_prefixes", "duplicate_stdout_filters"} <= passed
    assert "spec.max_restarts - self._remaining_restarts" in source
    assert "self._pcontext.close(" in inspect.getsource(LocalElasticAgent._shutdown)
    parameters = inspect.signature(binding._get_validated_logical_cpus_to_bind_to).parameters
    assert set(parameters) == {"gpu_index", "numa_options"}


def test_a_round_is_ended_without_a_lost_host_and_a_suspension_loses_none(monkeypatch):
    for name in ("_delay", "get_method_name"):  # This fails if they are gone, and restores them afterwards.
        monkeypatch.setattr(dynamic_rendezvous, name, getattr(dynamic_rendezvous, name))
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    store = dist.HashStore()

    def host(keep_alive):
        timeout = dynamic_rendezvous.RendezvousTimeout(join=timedelta(seconds=30), last_call=timedelta(hours=1))
        handler = dynamic_rendezvous.DynamicRendezvousHandler.from_backend(
            "job", store, C10dRendezvousBackend(store, "job"), 1, 2, "localhost", timeout, keep_alive, 2
        )
        torch_internals.hasten(handler)
        return handler

    survivor, lost = host(3600), host(3600)
    with ThreadPoolExecutor(2) as pool:
        assert [each.world_size for each in pool.map(lambda each: each.next_rendezvous(), [survivor, lost])] == [2, 2]
    lost._stop_heartbeats()

    impatient = host(0.2)
    time.sleep(0.5)
    impatient.num_nodes_waiting()
    assert len(impatient._state_holder.state.participants) == 2

    torch_internals.end_round(survivor, torch_internals.current_round(survivor), last_call=0.01)
    assert survivor.next_rendezvous().world_size == 1 and torch_internals.current_round(survivor) == 1
    survivor.shutdown()
