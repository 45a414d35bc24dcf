"""The text that finetune.py trains on."""

import sys

import torch

LENGTH = 64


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
    """A training and a validation set of equally long sequences."""
    tokens = tokenizer(text, add_special_tokens=False)["input_ids"]
    if len(tokens) < 2 * LENGTH:
        sys.exit(f"The text has {len(tokens)} tokens, and at least {2 * LENGTH} are needed. Pass a longer one.")
    rows = torch.tensor(tokens[: len(tokens) // LENGTH * LENGTH]).view(-1, LENGTH)
    samples = [{"input_ids": row, "labels": row} for row in rows]
    stride = min(len(samples), max(10, -(-len(samples) // 24)))  # a tenth, and at most 24, from all over the text
    return [sample for number, sample in enumerate(samples) if number % stride], samples[::stride]
