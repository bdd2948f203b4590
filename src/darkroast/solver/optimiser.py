"""From gradients to new weights: clipping, decay, the rule, and what is frozen."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from darkroast.graph.core import Param
from darkroast.solver.rules import RULES, Update
from darkroast.solver.settings import Settings
from darkroast.solver.tensor_list import TensorList


class Optimiser:
    def __init__(
        self, rule: str, params: Mapping[str, Param], tensors: Mapping[str, Tensor]
    ) -> None:
        self.rule, self.params, self.tensors = RULES[rule], params, tensors
        self.learned = [key for key, param in params.items() if not param.is_statistic]
        # Statistics have histories too, always zero, because Caffe's snapshots count them.
        self.histories = [
            {key: torch.zeros_like(t) for key, t in tensors.items()}
            for _ in range(self.rule.histories)
        ]
        self.steps: dict[str, Tensor] = {}

    def begin(self, number: int) -> list[Tensor]:
        """Clear the gradients, and return the tensors that get one in this update."""
        for key in self.learned:
            param, tensor = self.params[key], self.tensors[key]
            tensor.grad = None
            tensor.requires_grad_(number >= max(param.frozen_until, param.paused_until))
        return [self.tensors[key] for key in self.learned if self.tensors[key].requires_grad]

    def gradients(self, keys: Sequence[str]) -> list[Tensor]:
        """Zeros stand in where the loss does not depend on a tensor."""
        found = []
        for tensor in (self.tensors[key] for key in keys):
            if tensor.grad is None:
                tensor.grad = torch.zeros_like(tensor)
            found.append(tensor.grad)
        return found

    def gradient_norm(self) -> Tensor:
        gradients = [g for key in self.learned if (g := self.tensors[key].grad) is not None]
        return (
            torch.stack(torch._foreach_norm(gradients)).double().square().sum().sqrt()
            if gradients
            else torch.zeros(())
        )

    @torch.no_grad()
    def apply(self, settings: Settings, rate: float, number: int, scale: float) -> None:
        """Make update `number`, from the gradients times `scale`."""
        groups = defaultdict(list)
        for key in self.learned:
            if number >= (param := self.params[key]).paused_until:
                groups[param.lr_mult, param.decay_mult, param.bound].append(key)
        for (multiplier, decay, bound), keys in groups.items():
            weights, gradients = [self.tensors[key] for key in keys], self.gradients(keys)
            if scale != 1:
                torch._foreach_mul_(gradients, scale)
            if strength := settings.weight_decay * decay:
                pull = (
                    weights
                    if settings.regularization_type == "L2"
                    else torch._foreach_sign(weights)
                )
                torch._foreach_add_(gradients, pull, alpha=strength)
            old = (TensorList([history[key] for key in keys]) for history in self.histories)
            step, *new = self.rule.apply(
                Update(rate * multiplier, number, settings), TensorList(gradients), *old
            )
            torch._foreach_sub_(weights, list(step.tensors))
            if bound:
                torch._foreach_clamp_min_(weights, -bound)
                torch._foreach_clamp_max_(weights, bound)
            self.steps.update(zip(keys, step.tensors))
            for history, values in zip(self.histories, new, strict=True):
                history.update(zip(keys, values.tensors))
