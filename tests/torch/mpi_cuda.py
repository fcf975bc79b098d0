"""Loops that exist only on a GPU: CUDA graphs, side streams, and models on two devices."""

import pytest
import torch
from harness import WIDTH, each, mlp, same_as_reference, sgd
from torch import nn

import bytesched
from bytesched.torch import ScheduledOptimizer, compiled

if not torch.cuda.is_available():
    pytest.skip("needs a GPU", allow_module_level=True)

TIMEOUT_S = 180
ENV = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}


def capture(function):
    """A graph of `function`, and its result."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        function()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = function()
    return graph, result


@same_as_reference
def test_a_replayed_graph_reads_current_weights(run):
    model, optimizer = run.start()
    x = run.batch()
    graph, output = capture(torch.no_grad()(lambda: model(x)))
    for _ in run.train(optimizer, model):
        graph.replay()
        run.note(output)


@same_as_reference
def test_a_graph_is_captured_while_updates_are_pending(run):
    model, optimizer = run.start()
    x = run.batch()
    for _ in run.train(optimizer, model):
        with torch.no_grad(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            output = x * model[0].bias
        graph.replay()
        run.note(output)


@same_as_reference
def test_graphed_callables(run):
    model = run.model(nn.Sequential(mlp(), nn.BatchNorm1d(WIDTH), mlp()))
    torch.cuda.make_graphed_callables(model, (run.batch(),))
    optimizer = run.wrap(sgd(model), model)
    run.fit(optimizer, model, 4)


@same_as_reference
def test_a_backward_pass_that_was_captured_before_wrapping(run):
    model, x = run.model(), run.batch()

    def backward():
        model.zero_grad()
        model(x).square().mean().backward()

    graph, _ = capture(backward)
    optimizer = run.wrap(sgd(model), model)
    for _ in run.steps(4):
        x.copy_(run.batch())
        graph.replay()
        optimizer.step()


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_capturing_backward_or_step_is_refused():
    model = mlp().to(bytesched.device())
    optimizer = ScheduledOptimizer(sgd(model), model)
    loss = model(torch.ones(WIDTH, device=bytesched.device())).sum()
    for call in (loss.backward, optimizer.step):
        refused = pytest.raises(bytesched.UsageError, match=rf"{call.__name__}\(\) cannot be")
        with refused, torch.cuda.graph(torch.cuda.CUDAGraph()):
            call()


@each("piece_bytes", {"whole": 1 << 20, "pieces": 8 * WIDTH * WIDTH})
@same_as_reference
def test_compiled_into_cuda_graphs(run, piece_bytes, monkeypatch):
    monkeypatch.setattr(compiled, "MIN_PIECE_BYTES", piece_bytes)
    torch.compiler.reset()
    model, optimizer = run.start()
    fast = torch.compile(model, mode="reduce-overhead") if run.scheduled else model
    run.fit(optimizer, fast, 6)
    assert not run.scheduled or run.rank or optimizer.stats()["overlapped_steps"] >= 3


@same_as_reference(partition=1 << 20, late=None)
def test_gradients_of_one_bucket_are_written_on_several_streams(run):
    branches = run.model(nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2)))
    sides, home = [torch.cuda.Stream() for _ in branches], torch.cuda.current_stream()

    def loss():
        x, outputs = run.batch(), []
        for branch, side in zip(branches, sides, strict=True):
            side.wait_stream(home)
            with torch.cuda.stream(side):
                outputs.append(branch(x).square())
            x.record_stream(side)
            home.wait_stream(side)
        outputs[1].register_hook(lambda _: torch.cuda._sleep(30_000_000))
        return sum(outputs).mean()

    first = loss()  # while it lives, each gradient is accumulated on its branch's stream
    run.fit(run.wrap(sgd(branches), branches), loss)
    del first


@same_as_reference
def test_a_model_on_both_the_cpu_and_the_gpu(run):
    near, far, other = mlp(), run.model(), mlp()
    model = nn.ModuleList([near, far, other])
    optimizer = run.wrap(sgd(model), model)
    for _ in run.steps():
        optimizer.zero_grad()
        x = near(torch.randn(4, WIDTH))
        (far(x.to(run.device)).cpu() * other(x)).square().mean().backward()
        run.note(optimizer.clip_grad_norm_(0.01))
        optimizer.step()


@same_as_reference
def test_a_model_that_moves_to_the_gpu_after_wrapping(run):
    model = mlp()
    optimizer = run.wrap(sgd(model), model)
    run.fit(optimizer, model.to(run.device))


@same_as_reference(dtype=torch.float32, tolerance=2e-3)
def test_float16_with_a_scaler_and_a_fused_optimizer(run):
    model, optimizer = run.start(make=lambda m: torch.optim.AdamW(m.parameters(), fused=True))
    scaler = torch.amp.GradScaler(init_scale=2.0**21)  # so that the first steps overflow
    for _ in run.steps(8):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16):
            loss = run.loss(model)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        run.note(scaler.get_scale())
