"""The handlers, by kind. To support another kind of object, write a `Handler` and list it here."""

from booster.checkpoint_io.handlers.base import Handler
from booster.checkpoint_io.handlers.model import ModelHandler
from booster.checkpoint_io.handlers.objects import ObjectHandler, PerRankHandler
from booster.checkpoint_io.handlers.optimizer import OptimizerHandler
from booster.checkpoint_io.handlers.scheduler import SchedulerHandler

HANDLERS: dict[str, Handler] = {
    handler.kind: handler
    for handler in (ModelHandler(), OptimizerHandler(), SchedulerHandler(), PerRankHandler(), ObjectHandler())
}
"""An object goes to the first that accepts it."""


def handler_for(value: object) -> Handler:
    return next(handler for handler in HANDLERS.values() if handler.accepts(value))
