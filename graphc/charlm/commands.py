"""`graphc charlm`: the options of each command, and what it prints."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import graphc as gx
from graphc import charlm
from graphc.charlm import metrics, page, sampling, training
from graphc.charlm.settings import Engine, Settings
from graphc.parallel.options import Exchange

app = typer.Typer(help="Train a character language model, sample from it and look inside it.")


Run = Annotated[Path, Argument(metavar="DIR", help="The run's directory.")]
Encoding = Annotated[str | None, Option(help="The text's encoding, if it is not UTF-8.")]
Backend = Annotated[str, Option(help="numba, cupy, numpy, or any other installed backend.")]
Threads = Annotated[int | None, Option(help="CPU threads.  [default: all]")]
Precision = Annotated[str, Option(help="The precision of the products; the backend says which it offers.")]
Checkpoint = Annotated[str | None, Option(help="best or last.  [default: best, once there is one]")]
OwnCell = Annotated[str | None, Option(help="file.py:Name, if the run's own cell has changed or moved.")]


@app.callback(invoke_without_command=True)
def _list_commands(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        print(context.get_help())


@app.command()
def train(
    context: typer.Context,
    out: Annotated[Path, Option(metavar="DIR", help="Where checkpoints and metrics go.")],
    files: Annotated[
        list[Path] | None, Argument(metavar="FILE", help="Text.  [default: some of Python's library]")
    ] = None,
    cell: Annotated[str, Option(help="lstm, gru, rnn, lnlstm, or file.py:Name.")] = Settings.cell,
    layers: Annotated[int, Option(help="Recurrent layers.")] = Settings.layers,
    hidden: Annotated[int, Option(help="Units in each layer.")] = Settings.hidden,
    embed: Annotated[int, Option(help="Width of a character's embedding.")] = Settings.embed,
    batch: Annotated[int, Option(help="Sequences in a step.")] = Settings.batch,
    length: Annotated[int, Option(help="Characters of each sequence in a step.")] = Settings.length,
    epochs: Annotated[
        int | None, Option(help=f"Stop after this epoch.  [default: {training.DEFAULT_EPOCHS} without --steps]")
    ] = None,
    steps: Annotated[int | None, Option(help="Stop after this step.")] = None,
    optimizer: Annotated[str, Option(help=", ".join(gx.optim.BY_NAME) + ".")] = Settings.optimizer,
    lr: Annotated[float, Option(help="The learning rate.")] = Settings.lr,
    lr_decay: Annotated[float, Option(help="Multiplies the rate after each epoch.")] = Settings.lr_decay,
    lr_decay_after: Annotated[int, Option(help="Epochs at the full rate.")] = Settings.lr_decay_after,
    momentum: Annotated[float | None, Option(help="For sgd, momentum and rmsprop.")] = Settings.momentum,
    nesterov: Annotated[bool, Option("--nesterov", help="For sgd with --momentum.")] = Settings.nesterov,
    weight_decay: Annotated[float | None, Option(help="[default: the optimizer's]")] = Settings.weight_decay,
    clip: Annotated[float, Option(help="Limit on the gradient's norm; 0 for none.")] = Settings.clip,
    dropout: Annotated[float, Option(help="Share of each layer's outputs to drop.")] = Settings.dropout,
    val_fraction: Annotated[float, Option(help="Share of the text, at its end, to hold out.")] = Settings.val_fraction,
    seed: Annotated[int, Option(help="For initial weights and dropout.")] = Settings.seed,
    resume: Annotated[bool, Option("--resume", help="Continue the run in DIR.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run in DIR.")] = False,
    init_from: Annotated[Path | None, Option(metavar="DIR", help="Start from this run's best weights.")] = None,
    checkpoint_every: Annotated[int, Option(help="Steps between checkpoints.")] = training.CHECKPOINT_EVERY,
    encoding: Encoding = None,
    backend: Backend = Engine.backend,
    threads: Threads = None,
    precision: Precision = Engine.precision,
    parallel: Annotated[str | None, Option(help="sync or async, to train on all the ranks of an MPI job.")] = None,
    compress: Annotated[str | None, Option(help="With --parallel: send gradients as bfloat16 or top-k.")] = None,
    density: Annotated[float, Option(help="With top-k: the share of the entries to send.")] = Exchange.density,
    exchange_every: Annotated[int, Option(min=1, help="With --parallel: steps between exchanges.")] = Exchange.every,
    staleness: Annotated[int | None, Option(help="With async: the most updates that a gradient may lag.")] = None,
) -> None:
    """Train a model on text files."""
    engine = Engine(backend, threads, precision)
    exchange = Exchange(parallel or "sync", compress, density, exchange_every, staleness)
    if parallel is None and exchange != Exchange():
        raise gx.GraphcError("--compress, --density and --exchange-every need --parallel")
    model = charlm.train(
        files or [],
        out,
        epochs=epochs,
        steps=steps,
        encoding=encoding,
        resume=resume,
        overwrite=overwrite,
        init_from=init_from,
        checkpoint_every=checkpoint_every,
        engine=engine,
        parallel=None if parallel is None else exchange,
        **_typed_settings(context),
    )
    if parallel is None or gx.parallel.rank() == 0:
        print(f"\n{charlm.sample(model, seed=model.settings.seed, engine=engine)}")


def _typed_settings(context: typer.Context) -> dict[str, Any]:
    """The settings that the user typed and no others, since a saved run supplies its own defaults."""
    sources = {field.name: context.get_parameter_source(field.name) for field in dataclasses.fields(Settings)}
    return {name: context.params[name] for name, source in sources.items() if source and source.name != "DEFAULT"}


@app.command()
def sample(
    directory: Run,
    prompt: Annotated[str, Option(help="Text to continue.")] = "",
    length: Annotated[int, Option(help="Characters to write.")] = sampling.LENGTH,
    temperature: Annotated[float, Option(help="Lower is safer; 0 takes the likeliest.")] = sampling.TEMPERATURE,
    top_k: Annotated[int | None, Option(help="Draw only from this many of the likeliest characters.")] = None,
    seed: Annotated[int, Option(help="Another seed gives another text.")] = 0,
    checkpoint: Checkpoint = None,
    cell: OwnCell = None,
    backend: Backend = Engine.backend,
    threads: Threads = None,
    precision: Precision = Engine.precision,
) -> None:
    """Print a prompt and its continuation."""
    model, engine = charlm.load(directory, checkpoint, cell), Engine(backend, threads, precision)
    print(prompt + charlm.sample(model, prompt, length, temperature, top_k, seed, engine))


@app.command("eval")
def evaluate(
    directory: Run,
    files: Annotated[list[Path], Argument(metavar="FILE", help="Text to score.")],
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    encoding: Encoding = None,
    checkpoint: Checkpoint = None,
    cell: OwnCell = None,
    backend: Backend = Engine.backend,
    threads: Threads = None,
    precision: Precision = Engine.precision,
) -> None:
    """Print the loss, the bits a character and the perplexity on a text."""
    model = charlm.load(directory, checkpoint, cell)
    score = charlm.evaluate(model, files, encoding, Engine(backend, threads, precision))
    plain = (
        "loss {loss:.4f} nats a character, {bits_per_character:.4f} bits a character, "
        "perplexity {perplexity:.3f}, over {characters:,} characters"
    )
    print(metrics.to_json(score) if as_json else plain.format(**score))


@app.command()
def plot(
    directory: Run,
    output: Annotated[Path | None, Option("--output", "-o", help="A picture.  [default: DIR/plot.png]")] = None,
) -> None:
    """Draw the training and validation loss, and the gradient's norm."""
    print(f"wrote {charlm.plot(directory, output)}")


@app.command()
def cells(
    directory: Run,
    file: Annotated[Path, Argument(metavar="FILE", help="Text to colour.")],
    output: Annotated[Path, Option("--output", "-o", help="The page.")] = Path("cells.html"),
    start: Annotated[int, Option(help="Characters to skip.")] = 0,
    length: Annotated[int, Option(help="Characters to show.")] = page.DEFAULT_LENGTH,
    encoding: Encoding = None,
    checkpoint: Checkpoint = None,
    cell: OwnCell = None,
    backend: Backend = Engine.backend,
    threads: Threads = None,
    precision: Precision = Engine.precision,
) -> None:
    """Write a page that colours a text by any unit's activation or gate."""
    model = charlm.load(directory, checkpoint, cell)
    charlm.write_page(model, file, output, start, length, encoding, Engine(backend, threads, precision))
    print(f"wrote {output}")
