"""pycaffe's process-wide settings. They apply to the nets and solvers made afterwards."""

from dataclasses import dataclass


@dataclass
class Mode:
    uses_gpu: bool = False
    gpu: int = 0
    seed: int | None = None

    @property
    def device(self) -> str:
        return f"cuda:{self.gpu}" if self.uses_gpu else "cpu"


MODE = Mode()


def set_mode_cpu() -> None:
    MODE.uses_gpu = False


def set_mode_gpu() -> None:
    MODE.uses_gpu = True


def set_device(device_id: int) -> None:
    MODE.gpu = device_id


def set_random_seed(seed: int) -> None:
    MODE.seed = seed
