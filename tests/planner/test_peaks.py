"""Planned peaks against those of real steps. `python -m benchmarks.plan` compares many more."""

import pytest
import transformers

from tests.devices.jobs import needs_counters, needs_two
from tests.planner.peaks import Case, decoder, measured_peaks

pytestmark = [pytest.mark.gpu, needs_counters, needs_two]  # On a GPU, workspace would outweigh models this small.

WIDE, NARROW = decoder("llama", 128, 2, 256), decoder("llama", 32, 4, 512)
GPT2 = transformers.GPT2Config(vocab_size=512, n_embd=32, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0)
# Each token goes to all experts, so that their load is even.
MIXTRAL = decoder("mixtral", 64, 2, 128, num_local_experts=2)
CASES = {
    "common": [Case(WIDE, "zero1", 1, 8), Case(NARROW, "zero3:activation_checkpointing", 2, 64)],
    "whole": [
        Case(GPT2, "ddp", 2, 64, accumulate=True),
        Case(WIDE, "zero2", 1, 8, optimizer="sgd"),
        Case(WIDE, "gemini:offload_optim_frac=1,offload_param_frac=1", 1, 8),
    ],
    "split": [
        Case(NARROW, "hybrid:tp_size=2,enable_sequence_parallelism,loss_parallel", 1, 63),
        Case(GPT2, "hybrid:pp_size=2,microbatch_size=1", 3, 32, "fp32"),
        Case(NARROW, "hybrid:cp_size=2,zero_stage=1", 1, 128),
        Case(MIXTRAL, "moe:ep_size=2,zero_stage=3", 1, 32, "fp32", "sgd"),
    ],
}


@pytest.mark.slow_except("common")
@pytest.mark.parametrize("group", CASES)
def test_the_planned_peak_is_within_a_tenth_of_the_real_one(group):
    planned = [case.planned(2).peak for case in CASES[group]]
    assert planned == pytest.approx(measured_peaks(2, CASES[group]), 0.1)
