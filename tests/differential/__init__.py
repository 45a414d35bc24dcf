"""Draw a model, an optimizer, a loop and a plugin from a seed, and compare the training with plain PyTorch's.

A case is right if it ends with the weights of one plain process, or if Booster refuses it on every rank.
`python -m tests.differential --help` tells how to run many seeds, repeat one and shrink it.
"""
