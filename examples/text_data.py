"""The text that finetune.py trains on."""

import itertools
import sys

import torch
from torch.nn.utils.rnn import pad_sequence

LENGTHS = (64, 24, 48, 12, 56, 32, 40)


def read_text(path):
    if path is None:
        from pydoc_data.topics import topics

        return " ".join(" ".join(topics.values()).split())
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        sys.exit(f"Cannot read --data {path}: {error.strerror}. Pass a text file.")
    except UnicodeDecodeError as error:
        line = 1 + error.object.count(b"\n", 0, error.start)
        sys.exit(f"--data {path} is not UTF-8 text (see line {line}). Unpack it if need be, and save it as UTF-8.")
    if "\0" in text:
        sys.exit(f"--data {path} is not plain text. Unpack it, or save it as UTF-8.")
    return text


def split_into_sequences(text, tokenizer):
    """A training and a validation set. Their sequences differ in length, as the samples of most fine-tunes do."""
    tokens = tokenizer(text, add_special_tokens=False)["input_ids"]
    if len(tokens) < 2 * max(LENGTHS):
        sys.exit(f"The text has {len(tokens)} tokens, and at least {2 * max(LENGTHS)} are needed. Pass a longer one.")
    samples, start = [], 0
    for length in itertools.cycle(LENGTHS):
        if start + length > len(tokens):
            break
        samples.append(torch.tensor(tokens[start : start + length]))
        start += length
    stride = min(len(samples), max(10, -(-len(samples) // 24)))  # a tenth, and at most 24, from all over the text
    return [sample for number, sample in enumerate(samples) if number % stride], samples[::stride]


def pad(samples):
    """A batch as long as its longest sequence. The padding has no labels."""
    labels = pad_sequence(samples, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels != -100).long(), "labels": labels}


def count_labels(batch):
    """How many labels the batch's loss is the mean of. The first token of a sequence is not predicted."""
    return (batch["labels"][:, 1:] != -100).sum()
