//! The times at which a schedule fires, which are called its ticks.

use std::time::Duration;

use croner::{
    Cron,
    parser::{CronParser, FixedTimeRule, Year},
};
use jiff::{Timestamp, ZonedDateTime, tz::TimeZone};
use runlog_common::{
    Millis,
    error::{Error, Result},
    names,
};

const MIN_INTERVAL: Duration = Duration::from_secs(1);
const MAX_INTERVAL: Duration = Duration::from_secs(10 * 365 * 86_400);

pub enum Recurrence {
    Cron(Box<Cron>, TimeZone),
    /// The ticks are the multiples of this interval since the Unix epoch.
    Interval(Millis),
}

/// Rounds `time` down to a second, which is the resolution of a cron expression.
fn convert_to_zoned(time: Millis, zone: &TimeZone) -> Option<ZonedDateTime> {
    Some(Timestamp::from_second((time / 1_000) as i64).ok()?.to_zoned_datetime(zone.clone()))
}

fn convert_to_millis(time: &ZonedDateTime) -> Option<Millis> {
    time.timestamp().as_millisecond().try_into().ok()
}

impl Recurrence {
    pub fn from_cron(expression: &str, timezone: Option<&str>) -> Result<Self> {
        names::check_label("cron", expression)?;
        names::check_label("timezone", timezone.unwrap_or_default())?;
        // With this rule, `30 2,14 * * *` is treated like `30 2 * * *` when the clocks change.
        let parser =
            CronParser::builder().year(Year::Disallowed).fixed_time_rule(FixedTimeRule::NoWildcard);
        let cron = parser.build().parse(expression);
        let cron =
            cron.map_err(|error| Error::invalid("cron", format_args!("{expression:?}: {error}")))?;
        let find_zone = |name: &str| {
            TimeZone::get(name).ok().filter(|zone| !zone.is_unknown()).ok_or_else(|| {
                let message = format!("{name:?} is not an IANA time zone, such as Europe/Berlin");
                Error::invalid("timezone", message)
            })
        };
        Ok(Self::Cron(cron.into(), timezone.map_or(Ok(TimeZone::UTC), find_zone)?))
    }

    pub fn from_interval(interval: Duration) -> Result<Self> {
        if !(MIN_INTERVAL..=MAX_INTERVAL).contains(&interval) {
            let message = format!("{interval:?} is not between 1 second and 10 years");
            return Err(Error::invalid("every", message));
        }
        Ok(Self::Interval(interval.as_millis() as Millis))
    }

    /// The first tick after `time`.
    pub fn find_next_tick(&self, time: Millis) -> Option<Millis> {
        match self {
            Self::Interval(interval) => (time - time % interval).checked_add(*interval),
            Self::Cron(cron, zone) => convert_to_millis(
                &cron.find_next_occurrence(&convert_to_zoned(time, zone)?, false).ok()?,
            ),
        }
    }

    /// The last tick that is due at `now`. `due_tick` is any tick that is due.
    pub fn find_latest_tick(&self, due_tick: Millis, now: Millis) -> Millis {
        let previous_tick = match self {
            Self::Interval(interval) => Some(now - now % interval),
            Self::Cron(cron, zone) => convert_to_zoned(now, zone).and_then(|now| {
                convert_to_millis(&cron.find_previous_occurrence(&now, true).ok()?)
            }),
        };
        previous_tick.map_or(due_tick, |tick| tick.max(due_tick))
    }
}

#[cfg(test)]
mod tests {
    use std::iter::successors;

    use super::*;

    fn parse_time(text: &str) -> Millis {
        text.parse::<Timestamp>().unwrap().as_millisecond() as Millis
    }

    fn create_berlin_cron(expression: &str) -> Recurrence {
        Recurrence::from_cron(expression, Some("Europe/Berlin")).unwrap()
    }

    /// Asserts that the ticks after the first of `times` are the others.
    fn assert_ticks(expression: &str, times: &[&str]) {
        let recurrence = create_berlin_cron(expression);
        let expected = Vec::from_iter(times.iter().copied().map(parse_time));
        let ticks = successors(Some(expected[0]), |time| recurrence.find_next_tick(*time));
        assert_eq!(Vec::from_iter(ticks.take(times.len())), expected, "{expression}");
    }

    #[test]
    fn a_fixed_time_in_the_skipped_hour_fires_once_after_it() {
        for expression in ["30 2 * * *", "0,30 2 * * *"] {
            assert_ticks(expression, &["2027-03-27T02:30+01", "2027-03-28T03:00+02"]);
            let next_tick =
                create_berlin_cron(expression).find_next_tick(parse_time("2027-03-28T03:00+02"));
            assert!(next_tick >= Some(parse_time("2027-03-29T02:00+02")), "{expression}");
        }
    }

    #[test]
    fn a_fixed_time_in_the_repeated_hour_fires_once() {
        assert_ticks(
            "30 2 * * *",
            &["2027-10-30T02:30+02", "2027-10-31T02:30+02", "2027-11-01T02:30+01"],
        );
        assert_ticks("30 2,14 * * *", &["2027-10-31T02:30+02", "2027-10-31T14:30+01"]);
        // The tick of the first pass fired late, during the second pass.
        assert_ticks("30 2 * * *", &["2027-10-31T02:10:00.5+01", "2027-11-01T02:30+01"]);
    }

    #[test]
    fn an_hourly_cron_fires_in_each_real_hour() {
        assert_ticks(
            "0 * * * *",
            &[
                "2027-10-31T01:00+02",
                "2027-10-31T02:00+02",
                "2027-10-31T02:00+01",
                "2027-10-31T03:00+01",
            ],
        );
        assert_ticks(
            "0 * * * *",
            &["2027-03-28T01:00+01", "2027-03-28T03:00+02", "2027-03-28T04:00+02"],
        );
    }

    #[test]
    fn find_latest_tick_skips_the_earlier_missed_ticks() {
        let nightly = create_berlin_cron("30 2 * * *");
        for (now, expected) in [
            ("2020-01-01T02:30:00.001+01", "2020-01-01T02:30+01"),
            ("2027-01-08T02:29:59.999+01", "2027-01-07T02:30+01"),
            ("2027-03-28T12:00+02", "2027-03-28T03:00+02"),
            ("2027-10-31T12:00+01", "2027-10-31T02:30+02"),
        ] {
            let tick = nightly.find_latest_tick(parse_time("2020-01-01T02:30+01"), parse_time(now));
            assert_eq!(tick, parse_time(expected), "{now}");
        }
        let interval = Recurrence::from_interval(Duration::from_secs(30)).unwrap();
        assert_eq!(interval.find_latest_tick(30_000, 149_999), 120_000);
        assert_eq!(interval.find_next_tick(120_000), Some(150_000));
    }
}
