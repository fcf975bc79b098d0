import random
import threading
import time

import pytest

from bytesched import UsageError
from bytesched.engine import Engine, Var


def hold(engine, var):
    """Keep `var` unwritten until the returned function is called."""
    ends = []
    engine.push_async(ends.append, writes=[var])
    return ends[0]


def fail():
    raise ZeroDivisionError("on purpose")


def random_program(rng):
    count = rng.randint(1, 6)
    return count, [
        (
            rng.choices(["plain", "alone", "async", "fail", "wait"], [12, 2, 4, 0.5, 1])[0],
            rng.choices(range(count), k=rng.randint(0, 3)),
            rng.sample(range(count), rng.randint(0, min(2, count))),
        )
        for _ in range(rng.randint(1, 80))
    ]


def compute(values, index, reads, writes):
    seen = tuple(values[at] for at in reads)
    for at in writes:
        values[at] = hash((index, at, seen))


def serial(count, program):
    """The values, None where failed, at each wait and at the end."""
    values, seen = list(range(count)), []
    for index, (kind, reads, writes) in enumerate(program):
        if kind == "wait":
            seen += [values[at] for at in reads]
        elif kind == "fail" or any(values[at] is None for at in reads):
            for at in writes:
                values[at] = None
        else:
            compute(values, index, reads, writes)
    return seen + values


def on_engine(engine, rng, count, program):
    values, variables, seen = list(range(count)), [Var() for _ in range(count)], []

    def read(at):
        try:
            engine.wait_to_read(variables[at])
        except ZeroDivisionError:
            return None
        return values[at]

    for index, (kind, reads, writes) in enumerate(program):

        def action(arguments=(values, index, reads, writes)):
            compute(*arguments)

        def start(done, action=action):
            threading.Timer(rng.random() * 1e-3, lambda: (action(), done())).start()

        touched = [variables[at] for at in reads], [variables[at] for at in writes]
        if kind == "wait":
            seen += map(read, reads)
        elif kind == "async":
            engine.push_async(start, *touched)
        else:
            action = fail if kind == "fail" else action
            engine.push(action, *touched, bulk=kind != "alone", priority=rng.randint(-1, 1))
    return seen + list(map(read, range(count)))


def test_random_programs_equal_their_serial_execution():
    engines = [Engine(bulk_size) for bulk_size in (1, 3, 16)]
    for seed in range(300):
        rng = random.Random(seed)
        program = random_program(rng)
        assert on_engine(engines[seed % 3], rng, *program) == serial(*program), f"seed {seed}"


def test_threads_may_share_an_engine():
    engine, results = Engine(), {}

    def work(seed):
        rng = random.Random(seed)
        programs = [random_program(rng) for _ in range(20)]
        results[seed] = all(on_engine(engine, rng, *each) == serial(*each) for each in programs)

    threads = [threading.Thread(target=work, args=(seed,), daemon=True) for seed in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(30)
    assert results == {0: True, 1: True, 2: True}


def test_independent_work_passes_a_blocked_operation():
    engine, blocked, free, order = Engine(), Var(), Var(), []
    release = hold(engine, blocked)
    engine.push(lambda: order.append("blocked"), [blocked])
    engine.push(lambda: order.append("free"), writes=[free])
    engine.wait_to_read(free)
    release()
    engine.wait_all()
    assert order == ["free", "blocked"]


def test_work_goes_on_while_nobody_waits():
    engine, var, ran = Engine(), Var(), threading.Event()
    release = hold(engine, var)
    engine.push(ran.set, [var])
    release()
    assert ran.wait(10)


def test_error_surfaces_at_each_wait_that_depends_on_it():
    engine, failed, dependent, unrelated, ran = Engine(), Var(), Var(), Var(), []
    engine.push(fail, writes=[failed], name="culprit")
    engine.push(lambda: ran.append("dependent"), [failed], [dependent])
    engine.push(lambda: ran.append("unrelated"), writes=[unrelated])
    engine.wait_to_read(unrelated)
    for var in (dependent, failed):
        with pytest.raises(ZeroDivisionError, match="culprit"):
            engine.wait_to_read(var)
    engine.wait_all()
    assert ran == ["unrelated"]


def test_wait_all_raises_an_unseen_error_once():
    engine = Engine()
    hold(engine, Var())(OSError("lost"))
    with pytest.raises(OSError, match="lost"):
        engine.wait_all()
    engine.wait_all()


def test_interrupt_reaches_the_caller_and_leaves_the_engine_usable():
    def interrupt():
        raise KeyboardInterrupt

    engine, var, ran = Engine(), Var(), []
    with pytest.raises(KeyboardInterrupt):
        engine.push(interrupt, writes=[var])
    engine.push(lambda: ran.append(1), writes=[var])
    engine.wait_to_read(var)
    assert ran == [1]


def test_waiting_inside_an_operation_is_an_error_not_a_deadlock():
    engine = Engine()
    engine.push(engine.wait_all)
    with pytest.raises(UsageError, match="cannot push another, or wait"):
        engine.wait_all()


def test_a_chain_is_queued_in_bulk():
    engine, var = Engine(bulk_size=10), Var()
    release = hold(engine, var)
    for _ in range(30):
        engine.push(list, [var], [var])
    assert engine.queued_runs == 1 + 3
    release()
    engine.wait_all()


def test_bulk_holds_back_neither_a_gradient_nor_its_transfer():
    engine, weight, gradient, order = Engine(), Var(), Var(), []
    release = hold(engine, weight)
    engine.push(lambda: order.append("gradient"), [weight], [gradient], bulk=False)
    engine.push_async(lambda done: (order.append("sent"), done()), [gradient])
    for _ in range(3):
        engine.push(lambda: order.append("more"), [gradient])
    release()
    engine.wait_all()
    assert order == ["gradient", "sent", "more", "more", "more"]


def test_monitor_sees_name_output_and_time():
    engine, seen = Engine(), []
    with engine.monitor(lambda *event: seen.append(event)):
        engine.push(lambda: time.sleep(0.01) or 7, name="slow")
    engine.push(list)
    [(name, output, seconds)] = seen
    assert (name, output) == ("slow", 7)
    assert seconds >= 0.01
