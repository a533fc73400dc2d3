"""The file of a run: everything that it needs to go on, and enough to tell it from another run's."""

import math
import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

import numpy as np

from graphc import ops
from graphc.compiler.precision import in_float64
from graphc.errors import GraphcError
from graphc.graph import walk
from graphc.graph.dtypes import Array
from graphc.graph.tensor import Tensor
from graphc.graph.variable import Variable, assign_together
from graphc.optim.fitting.data import Data, Position
from graphc.optim.fitting.history import History
from graphc.optim.fitting.passes import Epoch, Pass
from graphc.optim.optimizer import Optimizer
from graphc.primitives import leaves
from graphc.primitives.elementwise import HASH
from graphc.runtime import storage
from graphc.runtime.function import compile

_BEST, _CARRY = "best.", "fit.carry."
_ACCUMULATED = re.compile(r"optimizer\..*\b(accumulated|count|value|gradient)(_\d+)?")
_PROBED_SAMPLES = 8


@dataclass(frozen=True)
class Snapshot:
    """The variables as they were after so many epochs and steps."""

    values: dict[Variable, Array]
    epochs: int
    steps: int


@dataclass
class Progress:
    history: History
    epoch: Epoch = field(default_factory=Epoch)  # the one under way
    best: Snapshot | None = None  # after `history.best_epoch`


class Checkpoint:
    def __init__(self, path: storage.PathLike, trainer: Pass, validation: Data | None, optimizer: Optimizer) -> None:
        self.path, self._variables = path, trainer.function.variables
        self._identity: dict[str, Any] = {
            "data": trainer.data.digests(),
            "validation": validation and validation.digests(),
            "window": trainer.data.window,
            "optimizer": type(optimizer).__name__,
            "objective": _fingerprint(trainer),
        }
        plain = {each.name: getattr(optimizer, each.name) for each in fields(optimizer) if each.init}
        self._settings = {name: repr(value) for name, value in plain.items() if name not in ("lr", "groups")}
        self._settings["lr"] = optimizer._rate.note()["declared"]
        self.changed_settings: list[str] = []  # since the file was written

    def save(self, progress: Progress) -> None:
        epoch, best = progress.epoch, progress.best
        extra = {f"{_CARRY}{i}": array for i, array in enumerate(epoch.carry)}
        if best is not None:
            extra |= {_BEST + name: best.values[each] for name, each in self._variables.items()}
        under_way = {"position": epoch.position, "calls": epoch.calls, "skipped": epoch.skipped, "tally": epoch.tally}
        run = {"identity": self._identity, "settings": self._settings, "epoch": under_way}
        metadata = {"fit": asdict(progress.history), "fit.run": run | {"best_steps": best and best.steps}}
        storage.write(self.path, self._variables, metadata, extra)

    def resume(self) -> Progress | None:
        """Set the variables from the file, if there is one."""
        if not os.path.exists(self.path):
            return None
        contents = storage.read(self.path)
        if "fit" not in contents.metadata:
            raise GraphcError(f"{self.path} was not written by gx.fit, which would overwrite it: choose another file")
        run = contents.metadata.get("fit.run", {})  # graphc 0.1.0 wrote none
        self._require_same_run(run.get("identity", self._identity))
        self.changed_settings = [k for k, v in run.get("settings", {}).items() if self._settings.get(k, v) != v]
        carry, contents = contents.split(_CARRY)
        best, contents = contents.split(_BEST)
        values = self._values(contents)
        history = History(**contents.metadata["fit"])
        history.skipped = history.skipped or [0] * history.epochs
        epoch = Epoch(**run.get("epoch", {}), carry=[carry.arrays[str(i)] for i in range(len(carry.arrays))])
        epoch.position = Position(*epoch.position)
        progress = Progress(history, epoch)
        if not self._identity["validation"]:
            history.best_epoch = None
        elif history.best_epoch is not None:
            if not best.arrays:  # graphc 0.1.0 kept them only with `patience`
                best, history.best_epoch = contents, history.epochs - 1
            epochs = history.best_epoch + 1
            steps = run.get("best_steps") or history.steps * epochs // history.epochs
            progress.best = Snapshot(self._values(best), epochs, steps)
        assign_together(values)
        return progress

    def _values(self, contents: storage.Contents) -> dict[Variable, Array]:
        """`accumulate` may have been added or dropped, since it holds nothing between epochs."""
        variables, arrays = self._variables, contents.arrays
        if any(map(_ACCUMULATED.fullmatch, variables)) != any(map(_ACCUMULATED.fullmatch, arrays)):
            variables = {name: each for name, each in variables.items() if not _ACCUMULATED.fullmatch(name)}
            arrays = {name: array for name, array in arrays.items() if not _ACCUMULATED.fullmatch(name)}
        try:
            values = replace(contents, arrays=arrays).values_for(variables, strict=True)
        except GraphcError as error:
            raise self._refusal(str(error).partition(" (strict=False")[0]) from None
        return {each: values.get(each, np.zeros_like(each.host)) for each in self._variables.values()}

    def _require_same_run(self, saved: Mapping[str, Any]) -> None:
        own, found = self._identity, []
        for key in ("data", "validation") if own["validation"] and saved["validation"] else ("data",):
            names = [name for name in own[key] | saved[key] if own[key].get(name) != saved[key].get(name)]
            found += [f"{name} has changed (it had {saved[key].get(name)}; now {own[key].get(name)})" for name in names]
        found += [
            f"its {key} was {saved[key]}, not {own[key]}" for key in ("window", "optimizer") if own[key] != saved[key]
        ]
        prints = own["objective"], saved["objective"]
        if not found and None not in prints and not math.isclose(*prints, rel_tol=1e-6):
            found.append("the objective computes another loss from the same data and weights")
        if found:
            raise self._refusal("; ".join(found))

    def _refusal(self, difference: str) -> GraphcError:
        return GraphcError(
            f"{self.path} is the checkpoint of another run: {difference}. Choose a new `checkpoint` for this run. "
            f"To load those weights and start from them, also pass init_from={os.fspath(self.path)!r}"
        )


def start_from(path: storage.PathLike, trainer: Pass) -> None:
    """Take the model's variables from a file of `fit` or of a function, but nothing of its optimizer."""
    variables = trainer.function.variables.items()
    model = {name: each for name, each in variables if not each.serves and name != "random.calls"}
    best, last = storage.read(path).split(_BEST)
    values = (best if best.arrays else last).values_for(model, strict=False)
    if missing := [str(name) for name, each in model.items() if each not in values]:
        raise GraphcError(f"{path} has no value for {missing!r:.200}: to start only some params from it, use gx.load")
    assign_together(values)


def _fingerprint(trainer: Pass) -> float | None:
    """The loss of a few samples under fixed weights and draws. Unlike a hash of the graph, it survives upgrades."""
    graph, data = trainer.graph, trainer.data
    rows = np.arange(min(data.count, _PROBED_SAMPLES))
    *inputs, loss = in_float64(walk.transform([*graph.inputs, graph.scores["loss"]], _with_fixed_values))
    arrays = [np.asarray(array, x.dtype) for array, x in zip(data.part(rows, 0), graph.inputs[1:])]
    try:
        with warnings.catch_warnings(action="ignore"):
            value = float(compile(inputs, loss, backend="numpy")(True, *arrays, *graph.no_carry(len(rows))))
    except Exception:  # the objective may need more samples, or sensible weights
        return None
    return value if math.isfinite(value) else None


def _with_fixed_values(node: Tensor, inputs: list[Tensor]) -> Tensor:
    if node.op is HASH and inputs[1].op is leaves.CALL_COUNT:  # the key of a random node
        return leaves.literal(0, node.dtype)
    if not isinstance(node, Variable):
        return walk.with_inputs(node, inputs)
    draws = np.random.RandomState(0).random_sample(node.host.shape)  # this generator's numbers never change
    if node.trainable or node.frozen:
        return ops.constant((2 * draws - 1) / math.sqrt(max(math.prod(node.host.shape[:-1]), 1)), dtype=node.dtype)
    return ops.constant((draws + 0.5) * (node.dtype.kind == "f"), dtype=node.dtype)
