"""The `cltune` command: its subcommands, and errors as exit statuses."""

import io
import sys
import warnings
from typing import Any

import click

from tuner.cli import measuring, programs, running, stored
from tuner.errors import CltuneError, RequestError
from tuner.hardware.device import NoSuchDeviceError
from tuner.system import shell

_COMMANDS = [
    measuring.devices,
    measuring.spaces,
    measuring.init,
    measuring.search,
    running.run,
    programs.capture,
    stored.best,
    stored.export,
    measuring.check,
    measuring.probe,
    stored.compare,
    stored.report,
    stored.import_,
    stored.replay,
]


class _CommandGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        """Lists the commands in the order in which a user needs them, not alphabetically."""
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        arguments = list(ctx.args)
        if isinstance(sys.stdout, io.TextIOWrapper):
            # A name or a path can hold characters that the console or the pipe cannot encode.
            sys.stdout.reconfigure(errors="backslashreplace")
        # Python would add a path and a line of cltune's source, which tell the user nothing.
        warnings.formatwarning = lambda message, *place, **more: f"Warning: {message}\n"
        try:
            return super().invoke(ctx)
        except NoSuchDeviceError as error:
            words = [str(ctx.invoked_subcommand), *_with_device(arguments, error.alternative)]
            message, status = error.explain(f"cltune {shell.join(words)}"), 2
        except CltuneError as error:
            message, status = str(error), 2 if isinstance(error, RequestError) else 1
        except BrokenPipeError:
            raise
        except (OSError, MemoryError) as error:
            message, status = f"{str(error) or 'Out of memory'}. Stored trials are kept.", 1
        except KeyboardInterrupt:
            message, status = "Interrupted.", 130
        click.echo(message if status == 130 else f"Error: {message}", err=True)
        raise click.exceptions.Exit(status)


def _with_device(arguments: list[str], device: str) -> list[str]:
    changed = []
    for before, word in zip(["", *arguments], arguments, strict=False):
        if before in ("--device", "--set-kind"):
            word = device
        changed.append(f"--device={device}" if word.startswith("--device=") else word)
    return changed


@click.group(
    cls=_CommandGroup,
    commands=_COMMANDS,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="""
    \b
    Exit statuses:
      0    Success
      1    The work failed: no runtime, no config worked, no exact match is stored,
           check found a fault, or the disk is full
      2    The request is wrong
      130  Ctrl-C

    With --json, a command prints one JSON document. Progress goes to standard error.

    \b
    Completion:
      bash  eval "$(_CLTUNE_COMPLETE=bash_source cltune)"
      zsh   eval "$(_CLTUNE_COMPLETE=zsh_source cltune)"
      fish  _CLTUNE_COMPLETE=fish_source cltune | source
    """,
)
@click.version_option(package_name="cltune", prog_name="cltune")
def main() -> None:
    """Make OpenCL kernels faster on your device. Start from what you have.

    \b
    A program, which needs no change:
      cltune search -- ./app ARGS
      cltune run -- ./app ARGS

    \b
    A kernel in a file:
      cltune init kernel.cl
      cltune search --space kernel.toml

    \b
    Nothing yet, so try a built-in operation:
      cltune search --space convolution
      cltune compare --space convolution

    A space is a kernel with the parameters that can be tuned. A config is one choice of their
    values, and a trial is one config that was checked and timed. A search stores its trials in a
    database, and the fastest right config is its winner.
    """
