"""The training loop: truncated backpropagation through time, validation and checkpoints."""

import importlib
import math
import time
import warnings
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import graphc as gx
from graphc import interruption
from graphc.charlm import run, start
from graphc.charlm.corpus import Corpus
from graphc.charlm.display import Display
from graphc.charlm.evaluation import Scorer
from graphc.charlm.model import Model
from graphc.charlm.ranks import RankStep
from graphc.charlm.recorder import Recorder
from graphc.charlm.settings import DEFAULT_ENGINE, Engine, require_at_least
from graphc.charlm.step import TrainingStep
from graphc.errors import DivergedError, GraphcError
from graphc.parallel.options import Exchange

DEFAULT_EPOCHS = 5
CHECKPOINT_EVERY = 500


def train(
    files: Sequence[str | Path],
    out: str | Path,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    encoding: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    init_from: str | Path | None = None,
    checkpoint_every: int = CHECKPOINT_EVERY,
    engine: Engine = DEFAULT_ENGINE,
    parallel: Exchange | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Model:
    """Train on the files into the directory `out`, and return the model as of the last step.

    `settings` are fields of `Settings`. Training stops at `epochs` or `steps`, whichever comes first, counted
    from the start of the run. Ctrl-C, SIGTERM, SIGHUP and a closed pipe save, and then raise KeyboardInterrupt.
    With `parallel`, every rank of an MPI job makes this call, and rank 0 alone prints and writes.
    """
    if parallel is not None:
        _require_mpi_extra(parallel)
    leads = parallel is None or gx.parallel.rank() == 0
    if parallel is not None and engine.threads is None:
        engine = replace(engine, threads=gx.parallel.threads())
    require_at_least(1, epochs=epochs, steps=steps, checkpoint_every=checkpoint_every)
    directory, paths, limits = Path(out), [Path(file) for file in files], {"epochs": epochs, "steps": steps}
    _require_free(directory, resume, overwrite)
    if resume:
        last = run.Checkpoint.find(directory, "last")
        begun = start.resuming(last, paths, encoding, settings)
        limits = limits if epochs or steps else last.facts["limits"]
    elif init_from is not None:
        begun = start.inheriting(run.Checkpoint.find(Path(init_from)), paths, encoding, settings)
    else:
        begun = start.afresh(paths, encoding, settings)
    corpus, display = begun.corpus, Display(quiet or not leads)
    total = _total_steps(corpus, **limits)
    with gx.random.private_seed(begun.settings.seed):
        model = begun.new_model(1 if parallel is None else gx.parallel.size())
        _introduce(display, model, corpus)
        if parallel is None:
            step = TrainingStep(model, corpus, engine)
        else:
            step = RankStep(model, corpus, engine, parallel, {"steps": total, "checkpoint_every": checkpoint_every})
        scorer = Scorer(model, corpus.validation, engine) if leads and len(corpus.validation) else None
    if resume:
        step.set_rate(last.facts["step"])  # the settings decide it, whatever a load makes of the saved rate
    if not leads:
        _Loop(corpus, step, None, None, display, checkpoint_every).run(0, total)
        return model
    with closing(Recorder(directory, model, step.state, {"source": begun.source, "limits": limits})) as recorder:
        _require_free(directory, resume, overwrite)  # again, now under the lock: compiling takes a while
        loop = _Loop(corpus, step, scorer, recorder, display, checkpoint_every)
        try:
            loop.run(recorder.resume() if resume else recorder.begin(), total)
        except DivergedError as error:
            kept = "its earlier run" if recorder.saved_step is None else f"the checkpoint of step {recorder.saved_step}"
            raise DivergedError(f"{error}. {directory} keeps {kept}") from None
    if recorder.best_loss < math.inf:
        display.say(f"best validation loss {recorder.best_loss:.4f}, kept in {directory / run.BEST}")
    return model


def _require_mpi_extra(exchange: Exchange) -> None:
    for package in ("mpi4py", "threadpoolctl", *(["ml_dtypes"] if exchange.compress == "bfloat16" else [])):
        try:
            importlib.import_module(package)
        except ImportError as error:
            raise GraphcError(
                f"--parallel needs {package}, from graphc's `mpi` extra: pip install 'graphc-compiler[mpi]' ({error})"
            ) from None


def _require_free(directory: Path, resume: bool, overwrite: bool) -> None:
    if resume and overwrite:
        raise GraphcError("--resume and --overwrite contradict each other: give one of them")
    if directory.exists() and not directory.is_dir():
        raise GraphcError(f"--out must be a directory, but {directory} is a file")
    if run.exists(directory) and not (resume or overwrite):
        raise GraphcError(f"{directory} already holds a run: pass --resume, --overwrite or another --out")


def _total_steps(corpus: Corpus, epochs: int | None, steps: int | None) -> int:
    if epochs is None and steps is not None:
        return steps
    total = (epochs or DEFAULT_EPOCHS) * corpus.steps_per_epoch
    return min(total, steps or total)


def _introduce(display: Display, model: Model, corpus: Corpus) -> None:
    settings = model.settings
    params = sum(each.host.size for each in model.variables.values() if each.trainable)
    display.say(
        f"{len(corpus.training):,} characters to train on and {len(corpus.validation):,} to validate on, "
        f"{len(model.alphabet):,} distinct; {settings.layers} x {settings.hidden} {settings.cell}, {params:,} params"
    )
    if corpus.batch < settings.batch:
        display.say(f"the text is too short for --batch {settings.batch}, so the batch is {corpus.batch}")


@dataclass(frozen=True)
class _Loop:
    corpus: Corpus
    step: TrainingStep
    scorer: Scorer | None
    recorder: Recorder | None
    display: Display
    checkpoint_every: int

    def run(self, done: int, total: int) -> None:
        done = self.step.begin(done)
        if done >= total:
            self.display.say(f"the run is already at step {done}: a larger --epochs or --steps continues it")
        with (
            interruption.deferred() as signals,
            self.display.progress(done, total, self.corpus.steps_per_epoch),
            closing(self.step.turns(done, total)) as turns,
        ):
            for number in (before + 1 for before in turns):
                row = self._timed_step(number)
                milestone = number == total or number % self.corpus.steps_per_epoch == 0
                stopping = self.step.should_stop(number, bool(signals) or self.display.pipe_closed)
                if checkpoint := stopping or milestone or number % self.checkpoint_every == 0:
                    row |= self.step.settle()
                if milestone and self.scorer is not None:
                    row["val_loss"] = self.scorer()
                self._record(row, checkpoint, final=stopping or number == total)
                self.display.add(row)
                if stopping:
                    self.display.say(f"interrupted and saved at step {number}: --resume continues the run")
                    raise KeyboardInterrupt

    def _record(self, row: Mapping[str, Any], checkpoint: bool, final: bool) -> None:
        """A step that is not finite is never saved. The run may yet recover, unless this step is its last."""
        if self.recorder is None:
            return
        self.recorder.add(row)
        if checkpoint and not self.recorder.save(row):
            problem = f"step {row['step']} is not saved, since its loss or its weights are NaN or inf"
            if final:
                raise DivergedError(f"training has diverged, so try a lower --lr: {problem}")
            warnings.warn(problem, RuntimeWarning, stacklevel=2)

    def _timed_step(self, number: int) -> dict[str, Any]:
        began = time.perf_counter()
        loss, norm = self.step(number - 1)
        speed = self.corpus.batch * self.corpus.length / (time.perf_counter() - began)
        return {"step": number, "train_loss": loss, "grad_norm": norm, "chars_per_second": speed}
