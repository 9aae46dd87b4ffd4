"""gpuwitness cards"""

from pathlib import Path
from typing import Annotated

import typer

from gpuwitness.views import output

app = typer.Typer(help="Manage the cards that you have seen.", no_args_is_help=True, rich_markup_mode=None)

Simulated = Annotated[
    bool, typer.Option("--simulated", help="Use the simulated cards, which are stored separately.")
]


@app.command("list")
def list_(simulated: Simulated = False, as_json: output.Json = False) -> None:
    """List the enrolled cards."""
    from gpuwitness.features.identity import cards

    output.run(lambda _: cards.list_cards(simulated), as_json)


@app.command()
def enroll(
    record: Annotated[Path, typer.Argument(help="A record of identify or check.")],
    card: Annotated[int | None, typer.Option(help="Only this card of the record.", metavar="INDEX")] = None,
    name: Annotated[
        str | None,
        typer.Option(
            help="A name for the card. If an enrolled card has it, the reading is added to that card."
        ),
    ] = None,
    as_json: output.Json = False,
) -> None:
    """Enrol a record's cards, even those that got 'cannot tell'."""
    from gpuwitness.features.identity import cards

    output.run(lambda _: cards.enroll(record, card, name), as_json)


@app.command()
def name(
    card: Annotated[str, typer.Argument(help="Its id or its present name.")],
    name: str,
    simulated: Simulated = False,
    as_json: output.Json = False,
) -> None:
    """Name a card."""
    from gpuwitness.features.identity import cards

    output.run(lambda _: cards.name(card, name, simulated), as_json)


@app.command()
def forget(
    card: Annotated[list[str], typer.Argument(help="Ids or names.")],
    simulated: Simulated = False,
    as_json: output.Json = False,
) -> None:
    """Delete cards and their readings."""
    from gpuwitness.features.identity import cards

    output.run(lambda _: cards.forget(card, simulated), as_json)


@app.command()
def export(file: Path, simulated: Simulated = False, as_json: output.Json = False) -> None:
    """Write your cards and their readings to a new file."""
    from gpuwitness.features.identity import cards

    output.run(lambda _: cards.export(file, simulated), as_json)


@app.command("import")
def import_(file: Path, as_json: output.Json = False) -> None:
    """Add the cards of an exported file."""
    from gpuwitness.features.identity import cards

    output.run(lambda _: cards.import_file(file), as_json)


@app.command()
def evaluate(
    files: Annotated[
        list[Path] | None,
        typer.Argument(
            help="Readings, as `cards export` writes them. By default, those that come with gpuwitness."
        ),
    ] = None,
    picture: Annotated[
        Path | None, typer.Option(help="Draw the similarity matrix in this image file.", metavar="FILE")
    ] = None,
    simulated: Annotated[
        bool, typer.Option("--simulated", help="With no file, use simulated cards.")
    ] = False,
    as_json: output.Json = False,
) -> None:
    """Measure how well cards are told apart, with no GPU."""
    from gpuwitness.features.identity.evaluate import evaluate_files

    output.run(lambda _: evaluate_files(files or (), simulated, picture), as_json)
