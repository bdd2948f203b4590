"""Signals, turned into requests that the loop looks at between updates."""

import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

DEFAULT_EFFECTS = {"SIGINT": "stop", "SIGTERM": "stop", "SIGHUP": "snapshot"}


@dataclass
class Requests:
    stop: bool = False
    snapshot: bool = False


@contextmanager
def listening(requests: Requests, effects: Mapping[str, str]) -> Iterator[None]:
    def handle(number: int, frame: FrameType | None) -> None:
        effect = effects[signal.Signals(number).name]
        if effect == "stop" and requests.stop and number == signal.SIGINT:
            raise KeyboardInterrupt  # the second Ctrl-C does not wait
        requests.stop |= effect == "stop"
        requests.snapshot |= effect == "snapshot"

    is_allowed = threading.current_thread() is threading.main_thread()
    numbers = [getattr(signal, name) for name in effects if is_allowed and hasattr(signal, name)]
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
