"""The command `run`. It imports little, because the program is waiting."""

import click

from tuner.errors import CltuneError


@click.command(
    context_settings={"allow_interspersed_args": False, "help_option_names": ["-h", "--help"]}
)
@click.argument("command", nargs=-1, required=True, metavar="-- PROGRAM ARGS...")
@click.option(
    "--verbose", is_flag=True, help="Say on standard error which winners run, and why not."
)
@click.option("--db", metavar="PATH", help="The database that the search was given.")
def run(command: tuple[str, ...], db: str | None, verbose: bool) -> None:
    """Run a program with the winners that a search has found for it.

    \b
    cltune run -- ./app input.dat
    """
    from tuner.programs import layer

    try:
        layer.run(command, db, verbose)
    except CltuneError as error:
        click.echo(f"Error: {error}", err=True)
        status = error.status if isinstance(error, layer.CannotStartError) else 2
        raise click.exceptions.Exit(status) from None
