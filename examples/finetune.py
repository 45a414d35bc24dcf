"""Fine-tune a language model. Stop it at any time, and run it again with any plugin and any number of ranks.

booster run --nproc-per-node 2 examples/finetune.py --plugin zero3 --steps 20
python examples/finetune.py --plugin ddp --steps 30
"""

import argparse
import itertools
import logging
import sys
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from booster import Booster, CheckpointManager, DistCoordinator, launch_from_torch
from text_data import count_labels, pad, read_text, split_into_sequences

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--plugin", default="zero3", help="a name, which may carry options: zero3:max_norm=1.0")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name, a folder, or 'tiny' to stay offline")
parser.add_argument(
    "--data", type=Path, help="a UTF-8 text file; by default, the language reference that ships with Python"
)
parser.add_argument("--out", type=Path, default=Path("runs/finetune"))
parser.add_argument("--steps", type=int, default=20, help="in total, those of earlier runs included")
parser.add_argument("--batch-size", type=int, default=6, help="of all ranks together, in one pass")
parser.add_argument("--accumulate", type=int, default=1, help="the passes in one step")
parser.add_argument("--validate-every", type=int, default=10)
parser.add_argument("--memory-every", type=int, default=1, help="steps between checkpoints in /dev/shm; 0 for none")
parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"], help="by default, that of the model's weights")
parser.add_argument("--prompt", default="The for statement is used to")
args = parser.parse_args()
if args.accumulate < 1:
    parser.error("--accumulate must be 1 or more")

log = logging.getLogger("booster")  # It reports each save, load and prune, from rank 0.
log.setLevel(logging.INFO)
log.addHandler(logging.StreamHandler(sys.stdout))
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
launch_from_torch()
coordinator = DistCoordinator()
say = coordinator.print_on_master

if args.model == "tiny":
    weights, tokenizer, rate = None, transformers.ByT5Tokenizer(), 3e-3
    sizes = {"vocab_size": len(tokenizer), "n_positions": 256, "n_embd": 64, "n_layer": 2, "n_head": 4}
    sizes |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}  # so that every plugin gives the same weights
    model = AutoModelForCausalLM.from_config(transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=1))
else:
    with coordinator.priority_execution():
        files = ["*.json", "*.safetensors", "*.txt", "*.model"]
        weights = args.model if Path(args.model).is_dir() else snapshot_download(args.model, allow_patterns=files)
    tokenizer, rate = AutoTokenizer.from_pretrained(weights), 1e-4
    with torch.device("meta"):  # no memory yet: each rank reads only its share of the weights, below
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(weights))
if args.precision == "fp32":
    model.float()
# A model that comes in bf16 computes in bf16, and is trained through fp32 master weights.
booster = Booster(plugin=args.plugin, mixed_precision=args.precision or model.dtype)

train_set, validation_set = split_into_sequences(read_text(args.data), tokenizer)
batch_size = max(1, args.batch_size // booster.plugin.dp_size)
loader = booster.plugin.prepare_dataloader(train_set, batch_size, shuffle=True, collate_fn=pad)
validation_loader = booster.plugin.prepare_dataloader(validation_set, batch_size, collate_fn=pad)
optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=5)
model, optimizer, _, loader, scheduler = booster.boost(model, optimizer, dataloader=loader, lr_scheduler=scheduler)


def loss_of(outputs, batch):
    return outputs.loss


def run_batch(batch, optimizer=None):
    """The batch's loss and number of labels. With an optimizer, it also adds the gradients."""
    count = count_labels(batch)
    return booster.execute_pipeline(iter([batch]), model, loss_of, optimizer, weight=count)["loss"], count


def train_step(batches):
    """One step on the mean loss over all labels of all ranks' batches. Returns that loss."""
    losses, counts = map(torch.stack, zip(*(run_batch(batch, optimizer) for batch in batches), strict=True))
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
    return booster.reduce((losses * counts).sum() / counts.sum(), weight=counts.sum())


def validate():
    """The mean loss over all validation labels, whatever the number of ranks."""
    model.eval()
    results = [booster.gather_for_metrics(run_batch(batch)) for batch in validation_loader]
    model.train()
    losses, counts = map(torch.cat, zip(*results, strict=True))
    return ((losses * counts).sum() / counts.sum()).item()


state = {"model": model, "optimizer": optimizer, "lr_scheduler": scheduler, "dataloader": loader}
saving = {"memory_every": args.memory_every or None, "every_seconds": 600, "keep_last": 1, "best_metric": "loss"}
with CheckpointManager(booster, args.out, state, **saving) as run:
    step = run.resume()
    if step == 0 and weights:
        booster.load_model(model, weights)
    say(f"{args.plugin} from step {step}: validation loss {validate():.4f}")

    while step < args.steps and not run.should_stop():
        epoch = iter(loader)
        while batches := list(itertools.islice(epoch, args.accumulate)):
            loss = train_step(batches)
            step += 1
            say(f"step {step}/{args.steps}: loss {loss:.4f}")
            metadata = {"epoch": loader.epoch, "step": step, "args": args}
            if step % args.validate_every == 0 or step == args.steps:
                metrics = {"loss": validate()}
                say(f"  validation loss {metrics['loss']:.4f}")
                run.save(step, metadata, metrics)
            run.maybe_save(step, metadata)  # to memory; to the disk by the clock, or after SIGTERM
            if step == args.steps or run.should_stop():
                break

if run.should_stop():
    say(f"Stopped on request. Step {step} is saved.")
elif coordinator.is_master() and run.best_step() is not None:
    best = run.path(run.best_step()) / "modeling"
    prompt = tokenizer(args.prompt, add_special_tokens=False, return_tensors="pt")
    tokens = AutoModelForCausalLM.from_pretrained(best).generate(**prompt, max_new_tokens=40, no_repeat_ngram_size=3)
    say(f"from_pretrained('{best}') writes:\n{tokenizer.decode(tokens[0], skip_special_tokens=True)}")
