"""The `chatkeep` command."""

import sys


def main() -> None:
    try:
        from chatkeep._cli.app import run
    except ModuleNotFoundError as error:
        sys.exit(f"error: the command needs the `cli` extra: install chatkeep[cli] ({error})")
    sys.exit(run(sys.argv[1:]))


if __name__ == "__main__":
    main()
