"""Context parallelism for transformers decoders: within the layers, each rank has a part of every sequence."""

from booster.plugins.hybrid.context.layers import ContextParallel

__all__ = ["ContextParallel"]
