"""`darkroast darknet` and `darkroast caffe`: the original programs' verbs, flags and output."""

import importlib


def run_stand_in(program: str, arguments: list[str]) -> None:
    importlib.import_module(f"darkroast.cli.stand_ins.{program}").main(
        [a for a in arguments if a != "--traceback"]
    )
