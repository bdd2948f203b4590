"""The `darkroast` program."""

import gc

from darkroast.cli import main


def start() -> None:
    try:
        main()
    finally:
        gc.freeze()  # searching every module for cycles at exit is a tenth of a short command


if __name__ == "__main__":
    start()
