import pytest
from traces import BACKWARD_S, FORWARD_S, LAYER_BYTES, LAYERS, MIB, STEP_S, WAIT_S, make_trace

from bytesched.tune import search
from bytesched.tune.profile import extract
from bytesched.tune.simulation import Choice, calibrate, predict

WORK_S = LAYERS * (FORWARD_S + BACKWARD_S)
FINE = Choice(MIB // 8, MIB // 8)


def step_s(layer_s, choice=FINE, **options):
    return predict(extract(make_trace(layer_s, **options)), choice).step_s


def with_costs(trace, **changes):
    costs = extract(trace).cluster.costs
    trace.costs = {op: cost._replace(**changes) for op, cost in costs.items()}
    return trace


def near(seconds):
    return pytest.approx(seconds, rel=0.01)


def test_a_trace_gives_back_its_own_step_and_link():
    profile = extract(make_trace())
    assert profile.measured_s == near(STEP_S)
    assert profile.cluster.costs["push_pull"].bytes_per_s == near(LAYER_BYTES / WAIT_S)
    assert predict(profile, Choice(credit=8 * MIB)).step_s == near(STEP_S)


def test_what_a_replay_misses_of_the_recording_is_added_to_predictions():
    trace = with_costs(make_trace(), bytes_per_s=2 * LAYER_BYTES / WAIT_S)
    recorded = Choice(**trace.settings)
    assert predict(extract(trace), recorded).step_s < 0.99 * STEP_S
    assert predict(calibrate(trace), recorded).step_s == near(STEP_S)


def test_a_fast_link_leaves_only_the_work():
    assert step_s(1e-6) == near(WORK_S)


def test_on_a_slow_link_priority_hides_the_forward_pass_and_fifo_does_not():
    busy_s = BACKWARD_S + LAYERS * 1.0  # from the first gradient on
    assert step_s(1.0) == near(busy_s + FORWARD_S)
    assert step_s(1.0, FINE._replace(order="fifo")) == near(busy_s + LAYERS * FORWARD_S)
    # What has been granted cannot be overtaken.
    assert step_s(1.0, Choice(MIB, 64 * MIB)) == near(busy_s + LAYERS * FORWARD_S)


def test_clipping_keeps_the_overlap_only_under_push_pull():
    busy_s = BACKWARD_S + LAYERS * 1.0
    assert step_s(1.0, clips=True) == near(busy_s + FORWARD_S)
    collective = FINE._replace(op="allreduce")
    assert step_s(1.0, collective, clips=True) == near(busy_s + LAYERS * FORWARD_S)


def test_encodings_do_not_apply_to_allreduce_but_factors_do():
    collective = FINE._replace(op="allreduce")
    assert step_s(2.0, kept=0.5) == near(step_s(1.0))
    assert step_s(2.0, collective, kept=0.5) == near(step_s(2.0))
    assert step_s(2.0, collective, kept=0.5, form="factors") == near(step_s(1.0))


def test_uses_that_left_no_event_are_inferred():
    flows = extract(make_trace(1.0, uses=[0])).steps[0][0].flows
    needs_s = [LAYERS * BACKWARD_S + layer * FORWARD_S for layer in range(LAYERS)]
    assert [flow.needed_s for flow in flows] == pytest.approx(needs_s, abs=0.01)


def test_the_slowest_rank_sets_the_pace():
    assert step_s(1e-6, late_s=0.04) == near(WORK_S + 0.04)


@pytest.mark.parametrize("ranks", [1, 4, 64, 1024])
def test_a_forecast_follows_the_bytes_that_each_host_must_send(ranks):
    profile, ring_s = extract(make_trace(1e-3)), LAYERS * 2 * (ranks - 1) / ranks
    expected_s = BACKWARD_S + ring_s + FORWARD_S if ranks > 1 else WORK_S
    collective = FINE._replace(op="allreduce")
    assert search.forecast(profile, collective, ranks, LAYER_BYTES) == near(expected_s)
    assert search.forecast(profile, Choice(), ranks, LAYER_BYTES) > 0.99 * expected_s


def test_the_search_finds_a_credit_that_covers_a_long_round_trip():
    profile = extract(with_costs(make_trace(0.2), latency_s=0.2))
    grid, usual = search.sweep(profile), predict(profile, Choice())
    chosen = search.shortlist(grid, usual, 3)
    assert len(set(chosen)) == 3
    assert chosen[0].credit >= LAYER_BYTES
    assert grid[chosen[0]].step_s < 0.9 * usual.step_s
