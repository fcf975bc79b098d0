"""Compiled code gives the reference's results, compiles once, and keeps both overlaps."""

import copy
import threading
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import WIDTH, compare, each
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch._functorch.aot_autograd import make_boxed_func
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from bytesched.torch import DistributedDataParallel, compiled
from bytesched.torch.session import session
from bytesched.torch.shipment import Shipment

TIMEOUT_S = 180
ENV = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(compiled, "MIN_PIECE_BYTES", 8 * WIDTH * WIDTH)
    monkeypatch.setattr(session().gates, "waits_on_entry", False)

    def must_not_fail(*args):
        try:
            return cut(*args)
        except torch._dynamo.exc.RestartAnalysis:
            raise
        except Exception as error:
            pytest.fail(f"the graph could not be cut: {error!r}")

    cut = compiled._private._compile_pieces
    monkeypatch.setattr(compiled._private, "_compile_pieces", must_not_fail)


class Block(nn.Module):
    def __init__(self, between=torch.tanh):
        super().__init__()
        self.linear, self.between = nn.Linear(WIDTH, WIDTH), between

    def forward(self, x):
        return x + self.between(self.linear(x))


class Net(nn.Module):
    def __init__(self, count=3, between=torch.tanh):
        super().__init__()
        self.blocks = nn.ModuleList(Block(between) for _ in range(count))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def whole(model, backend):
    return torch.compile(model, backend=backend, fullgraph=True)


def per_block(model, backend):
    for block in model.blocks:
        block.compile(backend=backend)
    return model


def check(script, backend="aot_eager", *, may_wait=False, **options):
    """Compare `script(run, compile)` with the same script uncompiled, on the reference."""

    def either(run):
        def compile(code, how=torch.compile, **given):
            return how(code, backend=backend, **given) if run.scheduled else code

        torch.compiler.reset()
        counters.clear()
        script(run, compile)
        if run.scheduled:
            assert graphs() > 0
            assert may_wait or not session().gates.waits_on_entry

    compare(either, ["push_pull"], **options)


def graphs():
    return counters["stats"]["unique_graphs"]


def fit(run, optimizer, loss, count=4, settled_after=0):
    """Train, and assert that nothing compiles after step `settled_after`."""
    counts = [graphs() for _ in run.train(optimizer, loss, count)]
    assert len(set(counts[settled_after:])) == 1, counts


# Results


def by_aot_compile(function, args, folder):
    return torch.compile(function, fullgraph=True).aot_compile((args, {}))


def by_precompile(function, args, folder):
    paths = {"artifact_path": str(folder / "code.py"), "cache_path": str(folder / "cache")}
    with torch.compiler.precompile.capture(function, **paths) as capture:
        capture(*args)
    return torch.compiler.precompile.load(*paths.values())


@each("make", [by_aot_compile, by_precompile])
def test_code_compiled_ahead_of_time(make, tmp_path):
    def evaluate(model, x):
        return x * model.blocks[0].linear.bias  # one kernel, which no guard sees

    def script(run):
        model, optimizer = run.start(Net())
        x, function = run.batch(), evaluate
        for step in run.train(optimizer, model):
            with torch.no_grad():
                if run.scheduled and step == 0:
                    function = make(evaluate, (model, x), tmp_path)
                run.note(function(model, x))

    compare(script, ["push_pull"])


@each("how", [whole, per_block])
@pytest.mark.parametrize("when", ["before", "after"])
def test_accumulation_and_clipping(how, when):
    def script(run, compile):
        model = run.model(Net())
        if when == "before":
            model = compile(model, how)
            run.loss(model)
        optimizer = run.wrap(torch.optim.AdamW(model.parameters(), lr=0.1), model)
        if when == "after":
            model = compile(model, how)
        counts = []
        for _ in run.steps(4):
            optimizer.zero_grad()
            with optimizer.no_sync():
                run.loss(model).backward()
            run.loss(model).backward()
            run.note(optimizer.clip_grad_norm_(0.1))
            optimizer.step()
            counts.append(graphs())
        assert len(set(counts)) == 1

    check(script)


def test_inductor():
    def script(run, compile):
        model, optimizer = run.start(Net(2))
        fit(run, optimizer, compile(model, whole))

    check(script, "inductor")


@pytest.mark.parametrize("where", ["outside", "inside"])
def test_autocast(where):
    def script(run, compile):
        def loss(x):
            with torch.autocast(run.device.type) if inside else nullcontext():
                return model(x).square().mean()

        inside = where == "inside"
        model, optimizer = run.start(Net())
        code = compile(loss, whole)

        def forward():
            with torch.autocast(run.device.type, enabled=not inside):
                return code(run.batch())

        fit(run, optimizer, forward)

    check(script, dtype=torch.float32, tolerance=1e-6)


@torch.compiler.disable
def uncompiled(function, *args):
    return function(*args)


class Breaks(Net):
    """Between its graphs it reads weights that are needed last, in ways that only guards see."""

    def forward(self, x):
        x = self.blocks[0](x)
        x = x + uncompiled(lambda: self.blocks[2].linear.bias * 2)
        x = self.blocks[1](x)
        if x.abs().sum() > 0:
            x = x + self.blocks[3].linear.bias.tolist()[0]
        return self.blocks[3](self.blocks[2](x))


def test_graph_breaks():
    def script(run, compile):
        model, optimizer = run.start(Breaks(4))
        with torch._dynamo.config.patch(recompile_limit=2):
            for _ in run.train(optimizer, compile(model), 5):
                pass

    check(script)


def test_hook_that_runs_before_the_graph():
    def script(run, compile):
        model, optimizer = run.start(Net())
        last = model.blocks[2].linear.weight
        hook = torch.compiler.disable(lambda *_: run.note(torch.tensor([last[0, 0]]), last))
        model.register_forward_pre_hook(hook)
        fit(run, optimizer, compile(model))

    check(script)


def test_new_shapes_and_evaluation_between_steps():
    def script(run, compile):
        model, optimizer = run.start(Net(between=lambda x: x.flatten().tanh().view(x.shape)))
        model = compile(model, whole)
        rows = iter([4, 4, 5, 7, 3])
        for step in run.train(optimizer, lambda: run.loss(model, next(rows), WIDTH), 5):
            if step != 1 and run.rank == 0:
                with torch.inference_mode():
                    run.note(model(torch.ones(2, WIDTH, device=run.device)))
        assert graphs() <= 4

    check(script)


def test_whole_training_step():
    def script(run, compile):
        def step(x):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            norm = optimizer.clip_grad_norm_(0.1)
            optimizer.step()
            return loss.detach(), norm, model.blocks[0].linear.bias * 2

        model, optimizer = run.start(Net())
        code, counts = compile(step), []
        for _ in run.steps(4):
            run.note(code(run.batch()))
            counts.append(graphs())
        assert len(set(counts)) == 1

    check(script)


def test_compiled_clip_step_and_moving_average():
    def script(run, compile):
        @compile
        def update():
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            with torch.no_grad():
                torch._foreach_lerp_(list(average.parameters()), list(model.parameters()), 0.5)

        model, optimizer = run.start(Net(2))
        average, counts = copy.deepcopy(model), []
        for _ in run.steps(4):
            optimizer.zero_grad()
            run.loss(model).backward()
            update()
            counts.append(graphs())
        run.note(average.state_dict())
        assert len(set(counts)) == 1

    check(script, "eager")


class Convolutions(nn.Sequential):
    """Buffers, and writes in place to values that a cut might separate from their maker."""

    def __init__(self):
        layers = [(nn.Conv1d(WIDTH, WIDTH, 1), nn.BatchNorm1d(WIDTH), nn.ReLU(True)) for _ in "ab"]
        super().__init__(*layers[0], *layers[1], nn.Linear(WIDTH, WIDTH))

    def forward(self, x):
        first = self[2](self[1](self[0](x))).mul(2).flatten(1)[:, :WIDTH]
        first += self[5](self[4](self[3](x))).mean(2)
        return self[6](first)


class Double(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return 2 * x

    @staticmethod
    def backward(_, grad):
        return 2 * grad


class Regions(Net):
    def forward(self, x):
        with torch.no_grad():
            shift = self.blocks[1](self.blocks[0](x))
        x = torch.vmap(lambda row: self.blocks[2](self.blocks[1](row)))(x + shift)
        x = checkpoint(self.blocks[3], Double.apply(x), use_reentrant=False)
        return F.linear(self.blocks[0](x), self.blocks[2].linear.weight) / 10


@each(
    "case",
    {
        "buffers and writes": (Convolutions, (4, WIDTH, 3)),
        "regions and tied weights": (lambda: Regions(4), ()),
        "attention": (lambda: nn.TransformerEncoderLayer(WIDTH, 2, 8, 0.0, batch_first=True), ()),
    },
)
def test_models(case):
    def script(run, compile):
        model, optimizer = run.start(case[0]())
        model = compile(model, whole)
        fit(run, optimizer, lambda: run.loss(model, *case[1]))

    check(script)


def test_shell_with_no_sync():
    def script(run, compile):
        model, optimizer = run.start(Net())
        model = compile(DistributedDataParallel(model)) if run.scheduled else model
        counts = []
        for _ in run.steps(4):
            optimizer.zero_grad()
            with (model if run.scheduled else optimizer).no_sync():
                run.loss(model).backward()
            run.note(next(model.parameters()).grad)
            run.loss(model).backward()
            optimizer.step()
            counts.append(graphs())
        assert len(set(counts)) == 1

    check(script, "eager")


def test_another_thread():
    def script(run, compile):
        model, optimizer = run.start(Net())
        model, x = compile(model, whole), run.batch()
        model(x)
        for _ in run.train(optimizer, model):
            thread = threading.Thread(target=lambda: run.note(model(x)))
            thread.start()
            thread.join()

    check(script)


def test_graph_that_cannot_be_cut_runs_whole(monkeypatch):
    def script(run, compile):
        model, optimizer = run.start(Net())
        fit(run, optimizer, compile(model, whole))

    def needs_all_weights(module, inputs):
        if len(inputs) < 7:
            raise NotImplementedError
        return module

    monkeypatch.undo()
    monkeypatch.setattr(compiled, "MIN_PIECE_BYTES", 1)
    check(script, needs_all_weights)


class LooksAtTypes(Net):
    def forward(self, x):
        return super().forward(x) * (1 + (type(self.blocks[2].linear.weight) is nn.Parameter))


class BreaksInsideAMode(Net):
    def forward(self, x):
        with torch.device(x.device):
            return super().forward(uncompiled(torch.add, x, torch.ones(WIDTH)))


class Passive(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("kind", "around"),
    [(LooksAtTypes, nullcontext), (BreaksInsideAMode, nullcontext), (Net, Passive)],
)
def test_code_that_could_notice_the_guards_stops_recompiling(kind, around):
    def script(run, compile):
        def loss():
            with around():
                return run.loss(model)

        model, optimizer = run.start(kind())
        model = compile(model)
        fit(run, optimizer, loss, 6, settled_after=3)
        print(kind, session().gates.waits_on_entry, graphs())

    check(script, "eager", may_wait=True)


# Overlap


class Log:
    """A backend that notes the start of each graph's forward and backward passes."""

    def __init__(self):
        self.events, self.on_event = [], lambda: None
        self.backend = aot_autograd(
            fw_compiler=partial(self._compile, "forward"),
            bw_compiler=partial(self._compile, "backward"),
        )

    def _compile(self, event, module, _):
        def run(*args):
            self.events.append(event)
            self.on_event()
            return module(*args)

        return make_boxed_func(run)


def between_breaks(model, backend):
    def forward(x):
        return uncompiled(torch.clone, model(uncompiled(torch.clone, x)))

    return torch.compile(forward, backend=backend)


@each("how", [whole, per_block, between_breaks])
def test_both_overlaps(how, monkeypatch):
    """The last block's mean is held back until two pieces of the next forward pass have begun."""
    log, send, held = Log(), Shipment.send, []
    last = "blocks.2.linear.weight"

    def logged_send(shipment, *args):
        if shipment.bucket.name == last:
            log.events.append("send")
            shipment.arrival.hold()
            rescue = threading.Timer(5, release)  # without overlap, fail instead of hanging
            held.append((shipment.arrival, rescue))
            rescue.start()
        send(shipment, *args)

    def release():
        if held:
            arrival, rescue = held.pop()
            rescue.cancel()
            log.events.append("arrive")
            arrival.release()

    def script(run, compile):
        model, optimizer = run.start(Net())
        model = compile(model, how)
        log.on_event = lambda: log.events[-2:] == ["forward"] * 2 and release()
        fit(run, optimizer, lambda: run.loss(model), 3)
        release()

    monkeypatch.setattr(Shipment, "send", logged_send)
    check(script, log.backend)
    step = "forward forward arrive forward backward send backward backward"
    assert log.events[7:] == f"{step} {step} arrive".split()
