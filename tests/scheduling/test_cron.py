import calendar
from datetime import UTC, datetime, timedelta
from itertools import dropwhile, islice, pairwise, product
from random import Random
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from django_bgtasks.scheduling import cron, timetable

pytestmark = pytest.mark.once

MINUTE, HOUR, DAY = timedelta(minutes=1), timedelta(hours=1), timedelta(days=1)
seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)

# The instants at which the clocks went forward and back. Lord Howe moves by half an hour,
# São Paulo moved at midnight, and Troll moves by two hours.
CHANGES = [
    (ZoneInfo(zone), datetime.fromisoformat(instant + "Z"))
    for zone, instants in {
        "Europe/Berlin": ["2025-03-30 01:00", "2025-10-26 01:00"],
        "America/New_York": ["2025-03-09 07:00", "2025-11-02 06:00"],
        "Australia/Lord_Howe": ["2025-10-04 15:30", "2025-04-05 15:00"],
        "America/Sao_Paulo": ["2017-10-15 03:00", "2018-02-18 02:00"],
        "Antarctica/Troll": ["2025-03-30 01:00", "2025-10-26 01:00"],
    }.items()
    for instant in instants
]
changes = st.sampled_from(CHANGES)


def ticks(rule, zone, after):
    while after := cron.next_after(rule, zone, after):
        yield after


def local_ticks(rule, zone, after, count):
    zone = ZoneInfo(zone)
    found = islice(ticks(rule, zone, datetime.fromisoformat(after)), count)
    return [tick.astimezone(zone).strftime("%d %H:%M%z") for tick in found]


@pytest.mark.parametrize(("zone", "change"), CHANGES)
def test_the_clocks_do_change_where_these_tests_look(zone, change):
    assert change.astimezone(zone).utcoffset() != (change - MINUTE).astimezone(zone).utcoffset()


@pytest.mark.parametrize(
    ("typed", "plain"),
    [
        ("  0   9 * *\t mon-fri ", "0 9 * * 1-5"),
        ("0 9 * * Monday - Friday", "0 9 * * 1-5"),
        ("0 9 * * 7", "0 9 * * 0"),
        ("0 9 * * FRI-SUN", "0 9 * * 5,6,0"),
        ("0 9 * * 6-0", "0 9 * * 6,0"),
        ("0 9 * * sun-sun", "0 9 * * 0"),
        ("0 9 1, 15 january *", "0 9 1,15 1 *"),
        ("00 09 * * *", "0 9 * * *"),
        (" @Daily", "0 0 * * *"),
        ("@weekly", "0 0 * * 0"),
        ("0 0 1 * * *", "0 1 * * *"),
        ("0 0 12 ? * WED", "0 12 * * 3"),
        ("0 0 12 ? * FRI#3", "0 12 * * 5#3"),
        ("0 0/15 12 10 * ?", "*/15 12 10 * *"),
        ("0 0 12 * * ? *", "0 12 * * *"),
        ("0 22-6 * * *", "0 0,1,2,3,4,5,6,22,23 * * *"),
        ("0 12,23 - 5 / 2 * * *", "0 1,3,5,12,23 * * *"),
        ("50-10/7 * * * *", "4,50,57 * * * *"),
        ("0 9 28-3/2 * *", "0 9 1,3,28,30 * *"),
        ("0 9 1 nov-February *", "0 9 1 1,2,11,12 *"),
        ("0 9 * * FRI-MON", "0 9 * * 0,1,5,6"),
        ("0 9 * * fri-tue/2", "0 9 * * 0,2,5"),
        ("0 9 * * 7-2", "0 9 * * 0,1,2"),
        ("0 9 * * mon/2", "0 9 * * 1,3,5"),
        ("0 9 * * 1/3", "0 9 * * 1,4"),
        ("0 9 * * MON-SUN/2", "0 9 * * 0,1,3,5"),
        ("0 0 9 ? * FRIL", "0 9 * * 5L"),
        ("0 9 * * fridayL,Mon#1", "0 9 * * 5L,1#1"),
        ("0 0 9 ? * FRI#-1", "0 9 * * 5L"),
        ("0 9 * * 5#L", "0 9 * * 5L"),
        ("0 9 * * L5", "0 9 * * 5L"),
        ("0 9 * * Mondays, Weds", "0 9 * * 1,3"),
        ("0 9 1 April,jul *", "0 9 1 4,7 *"),
        ("* /5 * * * *", "*/5 * * * *"),
        ("0\N{NO-BREAK SPACE}9 * * Mon\N{EN DASH}Fri\n", "0 9 * * 1-5"),
        ("0 \N{FULLWIDTH DIGIT NINE} \N{FULLWIDTH ASTERISK} * *", "0 9 * * *"),
    ],
)
def test_a_rule_as_people_type_it_means_the_same(typed, plain):
    def first_ticks(rule):
        return local_ticks(cron.clean(rule), "Europe/Berlin", "2025-01-01 00:30Z", 20)

    assert first_ticks(typed) == first_ticks(plain)


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("0 0 30 2 *", "never comes"),
        ("0 0 31 4,6 *", "never comes"),
        ("0 0 */31 * MON#2", "never comes"),
        ("0 3 * *", "has 4 fields"),
        ("", "has 0 fields"),
        ("0 0 12 * * ? 2030", "start_at and end_at"),
        ("60 * * * *", "'60' as its minute"),
        ("0 24 * * *", "'24' as its hour"),
        ("0 22-24 * * *", "'22-24' as its hour"),
        ("0 25-2 * * *", "'25-2' as its hour"),
        ("0 22-2/0 * * *", "as its hour"),
        ("0 22-2/25 * * *", "Use an interval"),
        ("0 9 * * MON,", "comma too many in its day of the week"),
        ("0 9 15W * *", "'15W'.*Quartz's nearest weekday"),
        ("0 0 9 1w,15w * ?", "'1w'.*Quartz's nearest weekday"),
        ("0 9 L-2 * *", "'L-2'.*Quartz's days before the month's end"),
        ("0 9 L - 3W * *", "'L-3W'.*Quartz's days before the month's end"),
        ("0 0 9 5C * ?", "'5C'.*Quartz"),
        ("0 0 9 ? * L", "Quartz's word for Saturday"),
        ("0 0 9 ? * 6L", "ambiguous"),
        ("0 0 9 ? * L6", "ambiguous"),
        ("0 0 9 ? * 6-2", "ambiguous"),
        ("0 9 * * FRI#6", "day of the week"),
        ("0 9 * * FRI-MONL", "day of the week"),
        ("H/15 * * * *", "Jenkins"),
        ("0~30 9 * * *", "random"),
        ("CRON_TZ=Asia/Tokyo 0 9 * * *", "the schedule's time zone"),
        ("@every 5m", "Give it as an interval"),
        ("0 12 * * ? *", "AWS"),
        ("0 18 ? * MON-FRI *", "AWS"),
        ("0 0 /5 * * *", "step on its own"),
        ("/5 * * * *", "step on its own"),
        ("0 0 * * 8", "day of the week"),
        ("? 0 * * *", "as its minute"),
        ("*/0 * * * *", "as its minute"),
        ("*/90 * * * *", "Use an interval"),
        ("0 0 12 ? * 2", "ambiguous"),
        ("@reboot", "@daily"),
        ("0 " * 500, "the limit is 200"),
        ("0 0 * * \0", "day of the week"),
    ],
)
def test_a_bad_rule_gets_a_message_that_names_the_cause(rule, cause):
    with pytest.raises(ValueError, match=cause):
        cron.clean(rule)


@settings(seeded, max_examples=600)
@given(
    st.lists(st.sampled_from([*"0123579*?,-/#LW", "MON", "FEB", "31"]), min_size=1, max_size=4),
    st.integers(0, 5),
)
def test_any_rule_is_either_refused_or_usable(pieces, position):
    fields = ["0", "0", "0", "*", "*", "*"]
    fields[position] = "".join(pieces)
    try:
        rule = cron.clean(" ".join(fields))
    except ValueError:
        return
    start = datetime(2025, 1, 1, tzinfo=UTC)

    assert cron.describe(rule)
    assert cron.next_after(rule, ZoneInfo("UTC"), start) > start


@pytest.mark.parametrize(
    ("rule", "days", "ending"),
    [
        ("0 9 1-3 * MON", [1, 2, 3, 6, 13], "when either the date or the day of the week matches"),
        ("0 9 1-31/2 * MON", [1, 3, 5, 6, 7], "either the date or the day of the week matches"),
        ("0 9 */2 * MON", [13, 27, 3, 17, 3], "when both the date and the day of the week match"),
        ("0 9 1-7 * */7", [5, 2, 2, 6, 4], "when both the date and the day of the week match"),
        ("0 9 1-31 * MON", [1, 2, 3, 4, 5], "At 09:00 every day"),
        ("0 9 13 * SUN-SAT", [1, 2, 3, 4, 5], "At 09:00 every day"),
        ("0 9 */1 * MON", [6, 13, 20, 27, 3], "At 09:00 on Monday"),
        ("0 9 * * FRI-MON", [3, 4, 5, 6, 10], "At 09:00 on Friday, Saturday, Sunday, and Monday"),
    ],
)
def test_the_words_say_which_days_a_rule_runs_on(rule, days, ending):
    found = islice(ticks(rule, ZoneInfo("UTC"), datetime(2025, 1, 1, tzinfo=UTC)), 5)

    assert [tick.day for tick in found] == days
    assert cron.describe(rule).endswith(ending)


def random_field(random, values, names=()):
    """Return a field as someone might type it, and the values that they mean by it."""

    def spell(value):
        name = names[values.index(value)] if names else str(value)
        return random.choice([str(value), f"{value:02}", name, name[:3].lower()])

    terms, meant = [], set()
    for _ in range(random.choice([1, 1, 2, 3])):
        start, end, step = random.choice(values), random.choice(values), random.randint(1, 5)
        onwards = list(dropwhile(start.__ne__, values))
        walk = onwards + list(values)
        walk = walk[: walk.index(end) + 1]
        term, picked = random.choice(
            [
                (spell(start), [start]),
                (f"{spell(start)}-{spell(end)}", walk),
                (f"{spell(start)} - {spell(end)}/{step}", walk[::step]),
                (f"{spell(start)}/{step}", onwards[::step]),
                (f"*/{step}", values[::step]),
            ]
        )
        terms.append(term)
        meant.update(picked)
    return random.choice([",", ", "]).join(terms), meant


@pytest.mark.parametrize("seed", range(3))
def test_random_rules_tick_when_a_walk_through_the_calendar_says(seed):
    random = Random(seed)
    weekday_names = [calendar.day_name[day - 1] for day in range(7)]
    for _ in range(60):
        fields = [
            *(random_field(random, range(size)) for size in (60, 60, 24)),
            random_field(random, range(1, 32)),
            random_field(random, range(1, 13), calendar.month_name[1:]),
            random_field(random, range(7), weekday_names),
        ]
        if random.random() < 0.5:
            fields[random.choice([3, 5])] = "*", range(32)
        texts, (seconds, minutes, hours, dates, months, weekdays) = zip(*fields, strict=True)
        combine = all if "*" in (texts[3][0], texts[5][0]) else any
        year = [datetime(2028, 1, 1, tzinfo=UTC) + count * DAY for count in range(366)]
        days = [
            day
            for day in year
            if day.month in months and combine([day.day in dates, day.isoweekday() % 7 in weekdays])
        ]
        if not days:
            continue
        rule = cron.clean(" ".join(texts))
        times = [
            timedelta(hours=hour, minutes=minute, seconds=second)
            for hour, minute, second in product(sorted(hours), sorted(minutes), sorted(seconds))
        ]
        expected = [(year[0] - timedelta(seconds=1), days[0] + times[0])]
        expected += [(day + times[-1], later + times[0]) for day, later in pairwise(days)]
        for at in random.choices(range(len(times) - 1), k=30) if times[1:] else ():
            expected.append((days[0] + times[at], days[0] + times[at + 1]))

        for after, tick in expected:
            assert cron.next_after(rule, ZoneInfo("UTC"), after) == tick, rule


def test_noon_stays_noon_across_both_changes():
    assert local_ticks("0 12 * * *", "Europe/Berlin", "2025-03-29 00:00Z", 2) == [
        "29 12:00+0100",
        "30 12:00+0200",
    ]
    assert local_ticks("0 12 * * *", "Europe/Berlin", "2025-10-25 00:00Z", 2) == [
        "25 12:00+0200",
        "26 12:00+0100",
    ]


@pytest.mark.parametrize("rule", ["30 2 * * *", "0 30 2 * * *"])
def test_a_skipped_time_comes_at_the_jump_and_a_repeated_one_the_first_time(rule):
    assert local_ticks(rule, "Europe/Berlin", "2025-03-29 12:00Z", 2) == [
        "30 03:00+0200",
        "31 02:30+0200",
    ]
    assert local_ticks(rule, "Europe/Berlin", "2025-10-25 12:00Z", 2) == [
        "26 02:30+0200",
        "27 02:30+0100",
    ]


def test_an_hourly_rule_advances_from_the_second_pass_of_an_hour():
    assert local_ticks("30 * * * *", "Europe/Helsinki", "2017-10-29 03:45+02:00", 2) == [
        "29 04:30+0200",
        "29 05:30+0200",
    ]


@seeded
@given(changes, st.sampled_from([23, 0, 1, 2, 3, 12]), st.integers(0, 59), st.booleans())
def test_a_daily_rule_fires_once_on_each_day_around_a_change(change, hour, minute, with_seconds):
    zone, instant = change
    rule = f"{'0 ' * with_seconds}{minute} {hour} * * *"

    local = [t.astimezone(zone) for t in islice(ticks(rule, zone, instant - 3 * DAY), 6)]

    assert all(b.date() - a.date() == DAY for a, b in pairwise(local))
    assert all((t.hour, t.minute) == (hour, minute) or t.astimezone(UTC) == instant for t in local)


@seeded
@given(changes, st.sampled_from([1, 5, 20, 30, 60]), st.integers(-4 * 3600, 4 * 3600))
def test_a_rule_for_every_hour_fires_whenever_the_clock_shows_its_minute(change, step, seconds):
    zone, instant = change
    after = instant + timedelta(seconds=seconds)
    minutes = (after.replace(second=0) + count * MINUTE for count in range(1, 400))
    expected = [each for each in minutes if each.astimezone(zone).minute % step == 0][:4]

    assert list(islice(ticks(f"*/{step} * * * *", zone, after), 4)) == expected


@seeded
@given(
    changes,
    st.sampled_from(["0", "15,45", "*/10", "10-12"]),
    st.sampled_from(["*", "0-3", "2", "*/2", "23,0"]),
    st.integers(0, 6 * 3600),
)
def test_ticks_rise_strictly_and_do_not_depend_on_when_one_asks(change, minute, hour, seconds):
    zone, instant = change
    rule, asked_at = f"{minute} {hour} * * *", instant + timedelta(seconds=seconds) - 3 * HOUR
    chain = list(islice(ticks(rule, zone, instant - 4 * HOUR), 60))

    assert all(a < b for a, b in pairwise(chain))
    assert cron.next_after(rule, zone, asked_at) == min(t for t in chain if t > asked_at)


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        (90, "1 minute 30 seconds"),
        (" 1H 30m ", "1 hour 30 minutes"),
        ("2 days", "2 days"),
        ("PT5M", "5 minutes"),
        (timedelta(seconds=0.5), "0.5 seconds"),
    ],
)
def test_an_interval_is_said_in_words_that_read_back_the_same(typed, words):
    span = timetable.interval(typed, "every")

    assert timetable.in_words(span) == words
    assert timetable.interval(words, "every") == span
