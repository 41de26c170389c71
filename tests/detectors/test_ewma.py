import numpy as np
import pytest

from killcord.detectors.cusum import Cusum
from killcord.detectors.ewma import Ewma
from killcord.engine import Replay
from killcord.policy import PolicyError, parse_policy
from killcord.records.events import Outcome
from support.rates import DAY, HOUR, MINUTE, MONDAY, WEEK, Watch, arrivals, calls, clumps, findings, office, wave

PRESET = "rules: {spike: {kind: ewma, baseline: 2, spread: 0.5, then: %s}}"


def settled(rate=2, length=6 * HOUR, **settings):
    watch = Watch(Ewma(**settings))
    assert not watch.feed(arrivals(rate, length))
    return watch


def flood(start, count=200):
    return [start + 0.1 * n for n in range(count)]


@pytest.mark.parametrize("rate", [0.05, 0.5, 2, 40, clumps(), wave(2), wave(20, 0.8), wave(20, 0.8, 0.75)])
def test_healthy_traffic_is_left_alone(rate):
    assert not Watch(Ewma()).feed(arrivals(rate, 3 * DAY))


@pytest.mark.parametrize("rate", [1, 2, 40])
def test_a_tenfold_burst_is_one_finding_within_minutes(rate):
    (noticed,) = settled(rate).feed(arrivals(10 * rate, 30 * MINUTE, start=6 * HOUR))
    assert noticed < 6 * HOUR + 5 * MINUTE


def test_a_flood_is_noticed_before_its_bucket_closes():
    (noticed,) = settled().feed(flood(6 * HOUR))
    assert noticed < 6 * HOUR + 10


def test_two_bursts_an_hour_apart_are_two_findings():
    watch = settled()
    assert len(watch.feed([*flood(6 * HOUR), *arrivals(2, HOUR, start=6 * HOUR + MINUTE), *flood(7.1 * HOUR)])) == 2


def test_first_minutes_are_no_anomaly():
    watch = Watch(Ewma())
    assert not watch.feed([0, *arrivals(60, 2 * HOUR, start=10 * MINUTE)])


def test_a_long_pause_changes_nothing():
    watch = settled(20)
    assert not watch.feed(arrivals(20, HOUR, start=WEEK))
    assert watch.reading.baseline == pytest.approx(20, rel=0.1)
    assert watch.feed(arrivals(200, 5 * MINUTE, start=WEEK + HOUR))


def test_the_baseline_follows_a_slow_rise():
    watch = settled()
    assert not watch.feed(arrivals(lambda t: 2 * 1.05 ** (t / HOUR - 6), 2 * DAY, start=6 * HOUR))
    assert watch.reading.baseline > 14


def test_a_burst_teaches_the_baseline_little():
    watch = settled()
    watch.feed([*arrivals(2000, 5 * MINUTE, start=6 * HOUR), *arrivals(2, HOUR, start=6.1 * HOUR)])
    assert watch.reading.baseline < 3
    assert watch.feed(arrivals(20, 15 * MINUTE, start=7.1 * HOUR))


def test_one_replicas_backlog_is_no_burst():
    assert not settled().feed(arrivals(2, 3 * HOUR, start=2 * HOUR, seed=1))


def test_a_baseline_covers_the_first_call():
    assert [finding.call for finding in findings(PRESET % "alert", calls(flood(0)))] == [23]


def test_short_buckets_fire_within_a_second():
    policy = "rules: {spike: {kind: ewma, baseline: 6, spread: 0.5, bucket: 1s}}"
    assert not findings(policy, calls(range(100)))
    assert [finding.call for finding in findings(policy, calls(np.arange(0, 1, 0.01)))] == [14]


def test_a_weekly_baseline_starts_on_monday():
    rates = office(30, 1)(HOUR * (np.arange(168) + 0.5))
    rule = Ewma(baseline=tuple(rates), spread=0.5)
    assert not Watch(rule).feed(arrivals(30, HOUR, start=4 * DAY + 9 * HOUR))
    assert Watch(rule).feed(arrivals(30, HOUR, start=5 * DAY + 9 * HOUR))


def test_chosen_tools_show_a_shift_at_a_constant_total():
    times = arrivals(20, 7 * HOUR)
    events = list(calls(times))
    for number, event in enumerate(events):
        event.tool = "delete" if number % 20 == 0 or event.ts > MONDAY + 6 * HOUR else "read"
    policy = "rules: {all: {kind: ewma}, deletes: {kind: ewma, tools: [delete]}}"
    assert [finding.rule for finding in findings(policy, events)] == ["deletes"]


def responses(replay, times):
    return [(finding.rule, finding.response) for call in calls(times) for finding in replay.feed(call)]


def test_refused_calls_do_not_count_and_get_nobody_killed():
    replay = Replay(parse_policy(PRESET % "refuse"))
    assert responses(replay, [*flood(0), 3 * MINUTE]) == [("spike", "refuse"), ("escalation", "alert")]
    assert replay.agents["a"].refused == 200 - 22


def test_a_probe_closes_the_breaker_and_a_new_burst_opens_it_again():
    replay = Replay(parse_policy(PRESET % "open"))
    assert responses(replay, [*flood(0), 65]) == [("spike", "open"), ("escalation", "alert")]
    assert replay.agents["a"].breakers
    replay.feed(Outcome(agent="a", outcome="ok", ts=MONDAY + 66))
    assert not replay.agents["a"].breakers
    assert responses(replay, flood(80)) == [("spike", "open")]


def test_a_revive_forgets_the_burst_and_keeps_the_baseline():
    watch = settled()
    watch.feed(flood(6 * HOUR))
    watch.rule.on_revive(watch.state, caused=True)
    assert watch.reading.statistic == 0
    assert not watch.feed([6 * HOUR + 30])
    assert watch.feed(flood(6 * HOUR + 31))


@pytest.mark.parametrize("settings", [{}, {"baseline": (2,), "spread": 0.5}])
@pytest.mark.parametrize("per_minute", [30, None])
def test_a_rebase_makes_a_new_rate_normal(settings, per_minute):
    watch = settled(**settings)
    watch.rule.on_rebase(watch.state, per_minute)
    assert not watch.feed(arrivals(30, 2 * HOUR, start=6 * HOUR))
    assert watch.reading.baseline == pytest.approx(30, rel=0.1)
    assert watch.feed(arrivals(300, 5 * MINUTE, start=8 * HOUR))


@pytest.mark.parametrize(
    "rule", [Ewma(threshold=2), Cusum(threshold=1, warmup=HOUR), Cusum(baseline=(1,), threshold=3)]
)
def test_the_gate_hides_no_alarm(rule):
    watch, over = Watch(rule), 0
    for t in arrivals(clumps(), 3 * DAY):
        watch.feed([t])
        if rule.score(watch.state) > rule.threshold:
            over += 1
            assert watch.state.count >= watch.state.gate
    assert over > 20


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ("baseline: [1, 2]", "24 for the hours"),
        ("baseline: -1", "baseline"),
        ("threshold: 1", "threshold"),
        ("weight: 2", "weight"),
    ],
)
def test_bad_settings_are_refused(settings, complaint):
    with pytest.raises(PolicyError, match=complaint):
        parse_policy(f"rules: {{spike: {{kind: ewma, {settings}}}}}")
