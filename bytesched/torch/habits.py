"""Where the training thread waited, and one line of advice for a habit that costs every step."""

import sys
import time
from collections import Counter, defaultdict

ADVICE = {
    "gradients": "reading .grad before step(), as clip_grad_norm_ and GradScaler do, waits for "
    "the whole exchange; optimizer.clip_grad_norm_(max_norm) and bf16 autocast keep the overlap",
    "weights": "reading weights between steps, as a moving average does, waits for the whole "
    "exchange; do it after the next forward pass, or every few steps",
    "alias": "a kept alias of a weight, gradient or optimizer state (a state_dict(), .data, "
    "TorchScript) cannot be guarded, so it is waited for; keep a clone() instead",
    "optimizer": "this optimizer, or a step hook on it, needs all gradients at once; an "
    "optimizer from torch.optim without hooks keeps the overlap",
    "graph": "replaying a CUDA graph waits for the whole exchange; "
    "torch.compile(mode='reduce-overhead') keeps the overlap",
    "compiled": "compiled code waits on entry if it is compiled ahead of time, inspects a weight's "
    "type or enters a function mode, such as `with torch.device(...)`; use torch.compile, and "
    "move those out of it",
}
MIN_STEPS = 10
MIN_SHARE = 0.1


class Habits:
    """Causes are the keys of ADVICE, and the blameless "forward", "clip" and "other"."""

    def __init__(self, speaks: bool) -> None:
        self.wait_s: defaultdict[str, float] = defaultdict(float)
        self._speaks = speaks
        self._told: set[str] = set()
        self._restart()

    def charge(self, cause: str, seconds: float) -> None:
        self.wait_s[cause] += seconds
        self._recent_s[cause] += seconds
        self._this_step.add(cause)

    def step(self) -> None:
        self._steps += 1
        self._hits.update(self._this_step)
        self._this_step.clear()
        if self._steps < MIN_STEPS:
            return
        elapsed_s = time.perf_counter() - self._since_s
        for cause in self._recent_s.keys() & ADVICE.keys() - self._told:
            seconds = self._recent_s[cause]
            costly = seconds > max(MIN_SHARE * elapsed_s, 1e-3 * self._steps)
            if costly and self._hits[cause] >= 0.8 * self._steps and self._speaks:
                self._told.add(cause)
                line = f"bytesched: {seconds / elapsed_s:.0%} of each step is a wait: "
                print(f"{line}{ADVICE[cause]}.", file=sys.stderr, flush=True)
        self._restart()

    def _restart(self) -> None:
        self._since_s, self._steps = time.perf_counter(), 0
        self._recent_s: defaultdict[str, float] = defaultdict(float)
        self._hits: Counter[str] = Counter()
        self._this_step: set[str] = set()
