"""Optimizers, which turn a loss into updates, and learning-rate schedules."""

from graphc.optim.clipping import global_norm
from graphc.optim.optimizer import Context, Optimizer
from graphc.optim.rules import SGD, Adadelta, AdaGrad, Adam, AdaMax, AdamW, AMSGrad, Momentum, Nadam, RMSProp
from graphc.optim.schedules import cosine_decay, exponential_decay, step_decay, warm_up
from graphc.optim.updates import Updates

__all__ = [
    "BY_NAME",
    "SGD",
    "AMSGrad",
    "AdaGrad",
    "AdaMax",
    "Adadelta",
    "Adam",
    "AdamW",
    "Context",
    "Momentum",
    "Nadam",
    "Optimizer",
    "RMSProp",
    "Updates",
    "cosine_decay",
    "exponential_decay",
    "global_norm",
    "step_decay",
    "warm_up",
]

BY_NAME: dict[str, type[Optimizer]] = {
    each.__name__.lower(): each
    for each in (SGD, Momentum, AdaGrad, Adadelta, RMSProp, Adam, AdamW, AdaMax, Nadam, AMSGrad)
}
