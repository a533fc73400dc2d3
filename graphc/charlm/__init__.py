"""A character language model: train it, sample from it, score text with it and look inside it."""

from graphc.charlm.evaluation import evaluate
from graphc.charlm.model import Model
from graphc.charlm.page import write_page
from graphc.charlm.plotting import plot
from graphc.charlm.run import load
from graphc.charlm.sampling import sample
from graphc.charlm.settings import Engine, Settings
from graphc.charlm.training import train

__all__ = ["Engine", "Model", "Settings", "evaluate", "load", "plot", "sample", "train", "write_page"]
