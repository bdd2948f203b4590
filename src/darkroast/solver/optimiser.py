"""From gradients to new weights: clipping, decay, the rule, and what is frozen."""

import torch
from torch import Tensor

from darkroast.solver.parameters import Parameters
from darkroast.solver.rules import RULES, Update
from darkroast.solver.settings import Settings


class Optimiser:
    def __init__(self, rule: str, parameters: Parameters) -> None:
        self.rule, self.parameters = RULES[rule], parameters
        self.learned = [key for key, param in parameters.params.items() if not param.is_statistic]
        # Statistics have histories too, always zero, because Caffe's snapshots count them.
        self.histories = [torch.zeros_like(parameters.values) for _ in range(self.rule.histories)]
        self._step = torch.zeros_like(parameters.values)
        self.steps = parameters.split(self._step)  # what the last update subtracted

    def gradients(self, keys: list[str]) -> list[Tensor]:
        return [self.parameters.gradients[key] for key in keys]

    def apply(self, settings: Settings, rate: float, number: int, scale: float) -> None:
        """Make update `number`, from the gradients times `scale`."""
        for group, span in self.parameters.groups.items():
            if number < group.paused_until:
                continue
            weights, gradient = self.parameters.values[span], self.parameters.gradient[span] * scale
            if strength := settings.weight_decay * group.decay_mult:
                is_l2 = settings.regularization_type == "L2"
                gradient.add_(weights if is_l2 else weights.sign(), alpha=strength)
            old = [history[span] for history in self.histories]
            update = Update(rate * group.lr_mult, number, settings)
            step, *new = self.rule.apply(update, gradient, *old)
            weights.sub_(self._step[span].copy_(step))
            if group.bound:
                weights.clamp_(-group.bound, group.bound)
            for history, values in zip(old, new, strict=True):
                history.copy_(values)
