"""A state tree that Booster has saved for another library. Its models and optimizers are found by their structure."""

from booster.checkpoint_io.foreign.nested_dict import from_tree
from booster.checkpoint_io.formats.checksummed_json import parsing
from booster.checkpoint_io.formats.contents import CheckpointContents
from booster.checkpoint_io.formats.state_tree import describe, open_tree_tensors
from booster.checkpoint_io.formats.whole_run import RunReader


def read(reader: RunReader) -> CheckpointContents:
    with parsing(reader.root):
        contents = from_tree(describe(open_tree_tensors(reader)), reader.root, reader.manifest.save_id)
    contents.format, contents.provenance = "Booster", reader.provenance
    return contents
