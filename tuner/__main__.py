"""Starts the `cltune` command."""

import sys

from tuner.system.processes import one_interrupt


def main() -> None:
    with one_interrupt(for_good=True):
        try:
            # Imported here, because Ctrl-C can come while the libraries load.
            from tuner.cli import main as commands
        except KeyboardInterrupt:
            print("Interrupted.", file=sys.stderr)
            sys.exit(130)
        commands.main(prog_name="cltune")


if __name__ == "__main__":
    main()
