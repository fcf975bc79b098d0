"""Traces made by hand, of jobs whose step times can be worked out on paper."""

from bytesched.comm.trace import Costs, Event, Rank, Trace

MIB = 1 << 20
LAYERS, LAYER_BYTES = 4, 8 * MIB
FORWARD_S, BACKWARD_S, WAIT_S = 0.1, 0.2, 0.05  # for each layer; the wait is for the first
STEP_S = LAYERS * (FORWARD_S + BACKWARD_S) + WAIT_S
SETTINGS = {"partition": None, "credit": None, "op": "push_pull", "order": "priority"}


def rank_events(
    rank, *, steps=6, kept=1.0, form="dense", uses=range(LAYERS), late_s=0.0, clips=False
):
    """`late_s` of each wait is work instead."""
    events = []
    for step in range(steps):
        now_s = step * STEP_S
        events.append(Event("backward", "backward", now_s, now_s + LAYERS * BACKWARD_S))
        for layer in reversed(range(LAYERS)):
            now_s += BACKWARD_S
            events.append(Event("ready", f"w{layer}", now_s, now_s, LAYER_BYTES, layer + 1, form))
            sent = int(kept * LAYER_BYTES)
            events.append(Event("send", f"w{layer}", now_s, now_s + WAIT_S, sent, peer=1 - rank))
        now_s += 1e-6
        events.append(Event("step", "step", now_s, now_s))
        name = "the gradient norm" if clips else "w0"
        events.append(Event("wait", name, now_s + late_s, now_s + WAIT_S))
        for layer in uses:
            at_s = now_s + (WAIT_S + layer * FORWARD_S if layer or clips else late_s)
            events.append(Event("use", f"w{layer}", at_s, at_s))
    return sorted(events, key=lambda event: event.start_s)


def make_trace(layer_s=None, late_s=0.0, **options):
    """Two hosts. With `layer_s`, the link is known: free, but for that time for each layer."""
    kept = options.get("kept", 1)
    ranks = [
        Rank(rank_events(rank, late_s=rank * late_s, **options), rank, MIB, int(kept * MIB))
        for rank in range(2)
    ]
    costs = Costs(LAYER_BYTES / (layer_s or 1), 0, 0, 0)
    known = {"push_pull": costs, "allreduce": costs} if layer_s else {}
    return Trace(ranks, dict(SETTINGS), 0.0, known)
