"""The text that finetune.py trains on."""

import codecs
import sys

import torch

LENGTH = 64


def read_text(path):
    if path is None:
        from pydoc_data.topics import topics

        return " ".join(" ".join(topics.values()).split())
    try:
        data = path.read_bytes()
    except OSError as error:
        sys.exit(f"Cannot read --data {path}: {error.strerror}. Pass a text file.")
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        print(f"{path} is not UTF-8, so it is read as Windows-1252.", file=sys.stderr)
        text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        sys.exit(f"--data {path} is not plain text. Unpack it, or save it as UTF-8.")
    return "\n".join(text.splitlines())


def split_into_sequences(text, tokenizer):
    """A training and a validation set of equally long sequences."""
    tokens = tokenizer(text, add_special_tokens=False)["input_ids"]
    if len(tokens) < 2 * LENGTH:
        sys.exit(f"The text has {len(tokens)} tokens, and at least {2 * LENGTH} are needed. Pass a longer one.")
    rows = torch.tensor(tokens[: len(tokens) // LENGTH * LENGTH]).view(-1, LENGTH)
    samples = [{"input_ids": row, "labels": row} for row in rows]
    stride = min(len(samples), max(10, -(-len(samples) // 24)))  # a tenth, and at most 24, from all over the text
    return [sample for number, sample in enumerate(samples) if number % stride], samples[::stride]
