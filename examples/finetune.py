"""Fine-tune a language model. Stop it at any time, and run it again with any plugin and any number of ranks.

torchrun --standalone --nproc-per-node 2 --max-restarts 3 examples/finetune.py --plugin zero3 --steps 20
python examples/finetune.py --plugin ddp --steps 30
"""

import argparse
import logging
import sys
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from booster import Booster, CheckpointManager, DistCoordinator, launch_from_torch
from text_data import read_text, split_into_sequences

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--plugin", default="zero3", help="a name, which may carry options: zero3:max_norm=1.0")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name, a folder, or 'tiny' to stay offline")
parser.add_argument(
    "--data", type=Path, help="a UTF-8 text file; by default, the language reference that ships with Python"
)
parser.add_argument("--out", type=Path, default=Path("runs/finetune"))
parser.add_argument("--steps", type=int, default=20, help="in total, those of earlier runs included")
parser.add_argument("--batch-size", type=int, default=6, help="of all ranks together")
parser.add_argument("--validate-every", type=int, default=10)
parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"])
parser.add_argument("--prompt", default="The for statement is used to")
args = parser.parse_args()

log = logging.getLogger("booster")  # It reports each save, load and prune, from rank 0.
log.setLevel(logging.INFO)
log.addHandler(logging.StreamHandler(sys.stdout))
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
launch_from_torch()
coordinator = DistCoordinator()
say = coordinator.print_on_master
booster = Booster(plugin=args.plugin, mixed_precision=args.precision)

if args.model == "tiny":
    weights, tokenizer, rate = None, transformers.ByT5Tokenizer(), 3e-3
    sizes = {"vocab_size": len(tokenizer), "n_positions": 256, "n_embd": 64, "n_layer": 2, "n_head": 4}
    model = AutoModelForCausalLM.from_config(transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=1))
else:
    with coordinator.priority_execution():
        files = ["*.json", "*.safetensors", "*.txt", "*.model"]
        weights = args.model if Path(args.model).is_dir() else snapshot_download(args.model, allow_patterns=files)
    tokenizer, rate = AutoTokenizer.from_pretrained(weights), 1e-4
    with torch.device("meta"):  # no memory yet: each rank reads only its share of the weights, below
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(weights), dtype=torch.float32)

train_set, validation_set = split_into_sequences(read_text(args.data), tokenizer)
batch_size = max(1, args.batch_size // booster.plugin.dp_size)
loader = booster.plugin.prepare_dataloader(train_set, batch_size, shuffle=True)
validation_loader = booster.plugin.prepare_dataloader(validation_set, batch_size)
optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=5)
model, optimizer, _, loader, scheduler = booster.boost(model, optimizer, dataloader=loader, lr_scheduler=scheduler)


def loss_of(outputs, batch):
    return outputs.loss


def evaluate(batch):
    """The batch's loss, and how many labels it is the mean of. The first token of a sequence is not predicted."""
    loss = booster.execute_pipeline(iter([batch]), model, loss_of)["loss"]
    return loss, (batch["labels"][:, 1:] != -100).sum()


def validate():
    """The mean loss over all validation labels, whatever the number of ranks."""
    model.eval()
    results = [booster.gather_for_metrics(evaluate(batch)) for batch in validation_loader]
    model.train()
    losses, counts = map(torch.cat, zip(*results, strict=True))
    return ((losses * counts).sum() / counts.sum()).item()


state = {"model": model, "optimizer": optimizer, "lr_scheduler": scheduler, "dataloader": loader}
with CheckpointManager(booster, args.out, state, every_seconds=600, keep_last=1, best_metric="loss") as run:
    step = run.resume()
    if step == 0 and weights:
        booster.load_model(model, weights)
    say(f"{args.plugin} from step {step}: validation loss {validate():.4f}")

    while step < args.steps and not run.should_stop():
        for batch in loader:
            loss = booster.execute_pipeline(iter([batch]), model, loss_of, optimizer)["loss"]
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            step += 1
            say(f"step {step}/{args.steps}: loss {booster.reduce(loss, weight=len(batch['labels'])):.4f}")
            metadata = {"epoch": loader.epoch, "step": step, "args": args}
            if step % args.validate_every == 0 or step == args.steps:
                metrics = {"loss": validate()}
                say(f"  validation loss {metrics['loss']:.4f}")
                run.save(step, metadata, metrics)
            run.maybe_save(step, metadata)  # by the clock, or after SIGTERM
            if step == args.steps or run.should_stop():
                break

if run.should_stop():
    say(f"Stopped on request. Step {step} is saved.")
elif coordinator.is_master() and run.best_step() is not None:
    best = run.path(run.best_step()) / "modeling"
    prompt = tokenizer(args.prompt, add_special_tokens=False, return_tensors="pt")
    tokens = AutoModelForCausalLM.from_pretrained(best).generate(**prompt, max_new_tokens=40, no_repeat_ngram_size=3)
    say(f"from_pretrained('{best}') writes:\n{tokenizer.decode(tokens[0], skip_special_tokens=True)}")
