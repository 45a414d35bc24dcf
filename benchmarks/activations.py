"""The activations that a rank keeps for the backward pass, as a share of those of one process on the same batch."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks import harness
from booster import Booster

PLUGINS = [
    "hybrid:cp_size={ranks}",
    "hybrid:tp_size={ranks}",
    "hybrid:tp_size={ranks},loss_parallel",
    "ddp:activation_checkpointing",
]


def saved_bytes(model: nn.Module, **inputs: Any) -> int:
    """The memory of what autograd saves in a forward pass, apart from the weights."""
    sizes, weights = {}, {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    kept = []  # So that no address is used twice.

    def pack(tensor: torch.Tensor) -> None:
        kept.append(tensor.detach())
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda _: torch.empty(0)):
        model(**inputs)
    return sum(size for address, size in sizes.items() if address not in weights)


def llama(length: int) -> nn.Module:
    """A sixteenth of the width and the vocabulary of Llama 3 8B, and a quarter of its layers."""
    sizes = {"hidden_size": 256, "intermediate_size": 896, "vocab_size": 8016, "max_position_embeddings": length}
    config = LlamaConfig(**sizes, num_hidden_layers=8, num_attention_heads=8, num_key_value_heads=2, use_cache=False)
    return AutoModelForCausalLM.from_config(config)


def batches(length: int, device: torch.device) -> dict[str, dict[str, torch.Tensor]]:
    positions = torch.arange(length, device=device).unsqueeze(0)
    plain = {"input_ids": positions % 100, "labels": positions % 100}
    return {
        "plain": plain,
        "padded": plain | {"attention_mask": (positions < length - 5).long()},
        "packed": plain | {"position_ids": positions % (length // 3)},
    }


def main() -> None:
    parser = harness.make_parser(__doc__, rounds=1)
    parser.set_defaults(plugins=PLUGINS)
    parser.add_argument("--length", type=int, default=2048, help="of the one sequence in a batch")
    args = parser.parse_args()
    harness.become_ranks("benchmarks.activations", args.ranks)
    device = Booster(plugin="ddp").device
    inputs, results = batches(args.length, device), {}
    whole = {name: saved_bytes(llama(args.length).to(device), **batch) for name, batch in inputs.items()}
    for plugin in (each.format(ranks=dist.get_world_size()) for each in args.plugins):
        model = Booster(plugin=plugin).boost(llama(args.length))[0]
        shares = [saved_bytes(model, **batch) / whole[name] for name, batch in inputs.items()]
        results[plugin] = dict(zip(inputs, harness.highest(*shares), strict=True))
    rows = [["one process", *(f"{size / 2**20:.0f} MiB" for size in whole.values())]]
    rows += [[plugin, *map("{:.2f}".format, shares.values())] for plugin, shares in results.items()]
    harness.print_table(f"Activations of the busiest of {dist.get_world_size()} ranks.", ["", *inputs], rows)
    harness.write_json(args.json, results)


if __name__ == "__main__":
    main()
