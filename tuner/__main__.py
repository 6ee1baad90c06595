"""Starts the `cltune` command."""

import sys

from tuner.system.processes import one_interrupt

PROGRAM = "cltune"


def main() -> None:
    with one_interrupt(for_good=True):
        try:
            if sys.argv[1:2] == ["run"]:
                # The other commands need NumPy, and the program should not wait for that.
                from tuner.cli.running import run

                run(sys.argv[2:], prog_name=f"{PROGRAM} run")
            # Imported here, because Ctrl-C can come while the libraries load.
            from tuner.cli import main as commands
        except KeyboardInterrupt:
            print("Interrupted.", file=sys.stderr)
            sys.exit(130)
        commands.main(prog_name=PROGRAM)


if __name__ == "__main__":
    main()
