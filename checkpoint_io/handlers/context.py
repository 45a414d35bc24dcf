"""One save or load as a handler sees it: its ranks, its path, and the layouts of its models and optimizers."""

from collections.abc import Mapping, MutableSet
from contextlib import ExitStack
from typing import Any

from torch import nn
from torch.optim import Optimizer

from booster.checkpoint_io.distributed.communicator import Communicator
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.formats.contents import RankInfo
from booster.checkpoint_io.handlers.load_options import LoadOptions
from booster.checkpoint_io.handlers.survey import survey
from booster.checkpoint_io.layouts import deepspeed_internals
from booster.checkpoint_io.layouts.layout import Layouts, ModelLayout, OptimizerLayout, PlainLayouts
from booster.checkpoint_io.layouts.ownership import Inventory, Ownership
from booster.checkpoint_io.layouts.unboosted import UnboostedObjects
from booster.checkpoint_io.layouts.wrappers import parts_of
from booster.checkpoint_io.storage.remote import Location


def is_model(value: object) -> bool:
    return bool(parts_of(value))


def is_optimizer(value: object) -> bool:
    return isinstance(value, Optimizer) or deepspeed_internals.is_optimizer(value)


class Context(ExitStack):
    """The layouts that it opens stay valid until it is closed."""

    def __init__(
        self,
        layouts: Layouts,
        comm: Communicator,
        path: Location,
        earlier_models: MutableSet[nn.Module],
        *,
        is_save: bool,
        given_path: Location | None = None,
    ) -> None:
        """`earlier_models` are the unboosted ones that earlier calls have seen. This call's are added."""
        super().__init__()
        self.layouts, self.comm, self.path = layouts, comm, path
        self.given_path = given_path or path
        """The path that the user gave. It differs from `path` while a load reads the disks of all hosts as one."""
        self.rank_info = RankInfo(comm.rank, comm.size, comm.on_progress)
        self.load_options = LoadOptions()
        self._earlier_models, self._is_save = earlier_models, is_save
        self._opened: dict[int, Any] = {}
        self.callback(self._opened.clear)

    def open(self, objects: Mapping[str, Any]) -> None:
        """Find the layouts of the models and optimizers among these labelled objects. All ranks call it."""
        owns = getattr(self.layouts, "owns", lambda value: is_model(value) or is_optimizer(value))
        others = {label: value for label, value in objects.items() if not owns(value)}
        unboosted = UnboostedObjects(list(others.values()), self.comm.size, self._earlier_models)
        layouts: dict[str, ModelLayout | OptimizerLayout] = {}
        inventories: dict[str, Inventory] = {}
        for label, value in objects.items():
            if label not in others and is_model(value):
                layouts[label] = self.enter_context(self.layouts.model_layout(value))
            elif label not in others:
                layouts[label] = self.enter_context(self.layouts.optimizer_layout(value))
            elif is_model(value):
                layouts[label], inventories[label] = unboosted.model_layout(value), unboosted.model_inventory(value)
                self._earlier_models |= set(parts_of(value))
            elif is_optimizer(value):
                layouts[label] = layout = unboosted.optimizer_layout(value)
                inventories[label] = unboosted.optimizer_inventory(layout)
        ownerships: dict[str, Ownership] = {}
        if inventories and self.comm.size > 1:
            # Beside a plugin, such a model is a helper, and not a stage of the user's own pipeline.
            tolerant = not isinstance(self.layouts, PlainLayouts)
            ownerships = survey(self.comm, inventories, compare_values=self._is_save, tolerant=tolerant)
        for label, each in layouts.items():
            each.ownership = ownerships.get(label) or Ownership(self.comm.rank)
            self._opened[id(objects[label])] = each

    def open_model(self, model: Any) -> ModelLayout:
        """`open` for a call that has only this model."""
        if not is_model(model):
            raise CheckpointError(f"The model must be a Module, not a {type(model).__name__}.")
        self.open({"the model": model})
        return self.model_layout(model)

    def open_optimizer(self, optimizer: Any) -> OptimizerLayout:
        """`open` for a call that has only this optimizer."""
        if not is_optimizer(optimizer):
            raise CheckpointError(f"The optimizer must be an Optimizer, not a {type(optimizer).__name__}.")
        self.open({"the optimizer": optimizer})
        return self.optimizer_layout(optimizer)

    def model_layout(self, model: Any) -> ModelLayout:
        layout: ModelLayout = self._opened[id(model)]
        return layout

    def optimizer_layout(self, optimizer: Any) -> OptimizerLayout:
        layout: OptimizerLayout = self._opened[id(optimizer)]
        return layout
