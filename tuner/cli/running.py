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
    """Run a program with the faster kernels that a search found.

    If nothing is tuned, or cltune's OpenCL layer cannot be built, it says so and starts the program
    as it is. SIGPIPE has its default action there.

    The exit status is the program's. As in a shell, it is 127 if the program is missing, and 126 if
    it cannot start.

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
