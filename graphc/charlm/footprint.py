"""Refusing a model that cannot fit in memory, before any of it is allocated."""

import numpy as np

import graphc as gx
from graphc.charlm import cell_types
from graphc.charlm.settings import Settings
from graphc.errors import GraphcError
from graphc.runtime import memory

_FLOAT_BYTES = 4


def require_room_to_train(settings: Settings, classes: int, batch: int) -> None:
    """Compare a lower bound on what training takes with the machine's memory."""
    layers, hidden, embed = settings.layers, settings.hidden, settings.embed
    gates = getattr(cell_types.BUILT_IN.get(settings.cell), "gates", 0)  # a user's cell may have no matrices
    params = classes * (embed + hidden) + gates * hidden * (embed + (2 * layers - 1) * hidden)
    copies = 2 * (1 + _optimizer_slots(settings)) + 1  # weights and slots, again in a checkpoint, and the gradient
    activations = batch * settings.length * (embed + layers * hidden + classes)
    try:
        memory.require_memory(_FLOAT_BYTES * (copies * params + activations))
    except GraphcError as error:
        sizes = f"--layers {layers} --hidden {hidden} --embed {embed} --batch {batch} --length {settings.length}"
        raise GraphcError(f"cannot train with {sizes}: {error}") from None


def _optimizer_slots(settings: Settings) -> int:
    """How many arrays of a param's shape the optimizer keeps for it."""
    param, optimizer = gx.param(np.zeros(2)), settings.new_optimizer()
    optimizer.apply({param: param})
    return sum(each.shape == param.shape for each in optimizer.variables.values())
