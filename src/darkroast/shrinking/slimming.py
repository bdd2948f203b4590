"""Training towards sparsity: channels are chosen a few at a time, and faded out."""

import numpy as np
import torch

from darkroast.engines.pytorch.runner import to_array
from darkroast.shrinking.thinning import Thinning
from darkroast.solver import events
from darkroast.training.job import Job

_WATCHING, _FADING = 0.1, 0.1  # shares of the phase: before the first choice, and for a fade
_MEMORY = 0.98  # of the importance, from one iteration to the next


class Slimming:
    """A listener. Its owner sets `progress`, from 0 to 1, before each iteration.

    A strand's importance is the square of what the loss would change by, to first order, if its
    scales and shifts were zero.
    """

    def __init__(self, job: Job, thinning: Thinning, share: float) -> None:
        self._job, self._thinning, self._share = job, thinning, share
        strands = thinning.strands
        self._gates = {
            key: strands.of[x.name] for x in strands.normalised() for key in strands.gates(x)
        }
        self._strands = np.concatenate(list(self._gates.values()))
        self.importance, self.progress = np.zeros(strands.count), 0.0
        self._openness, self._last_progress = np.ones(strands.count), 0.0

    @torch.no_grad()
    def __call__(self, event: events.Event) -> None:
        tensors, gradients = self._job.tensors, self._job.parameters.gradients
        if isinstance(event, events.GradientsReady):
            changes = to_array(torch.cat([tensors[key] * gradients[key] for key in self._gates]))
            each = np.bincount(self._strands, changes, len(self.importance)) ** 2
            if 0 < (total := each.sum()) < np.inf:  # so that one odd batch decides nothing
                self.importance = _MEMORY * self.importance + each / total
        elif isinstance(event, events.Updated):
            # Most go early, while there is time for the others to take their work over.
            chosen = np.clip((self.progress - _WATCHING) / (1 - _WATCHING - _FADING), 0, 1)
            self._thinning.thin_to(1 - (1 - self._share) * (1 - (1 - chosen) ** 2), self.importance)
            step, before = (self.progress - self._last_progress) / _FADING, self._openness
            self._openness = np.where(self._thinning.kept, 1, (before - step).clip(0))
            self._last_progress, factors = self.progress, self._openness / before.clip(1e-9)
            for key, strands in self._gates.items():
                tensors[key].data.mul_(tensors[key].new_tensor(factors[strands]))
