"""What a plugin implements to tell the engine where its tensors are."""
