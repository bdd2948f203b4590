"""Arithmetic on all of a network's tensors at once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class TensorList:
    """A list of tensors that computes like one. Each operation is a single `torch._foreach`
    call.
    """

    tensors: Sequence[Tensor]

    def __add__(self, other: TensorList | float) -> TensorList:
        return TensorList(
            torch._foreach_add(
                self._list(), other._list() if isinstance(other, TensorList) else other
            )
        )

    def __sub__(self, other: TensorList | float) -> TensorList:
        return TensorList(
            torch._foreach_sub(
                self._list(), other._list() if isinstance(other, TensorList) else other
            )
        )

    def __mul__(self, other: TensorList | float) -> TensorList:
        return TensorList(
            torch._foreach_mul(
                self._list(), other._list() if isinstance(other, TensorList) else other
            )
        )

    def __truediv__(self, other: TensorList | float) -> TensorList:
        return TensorList(
            torch._foreach_div(
                self._list(), other._list() if isinstance(other, TensorList) else other
            )
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def sqrt(self) -> TensorList:
        return TensorList(torch._foreach_sqrt(self._list()))

    def sign(self) -> TensorList:
        return TensorList(torch._foreach_sign(self._list()))

    def _list(self) -> list[Tensor]:
        return list(self.tensors)
