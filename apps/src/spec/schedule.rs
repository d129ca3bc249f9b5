//! A CronJob's schedule, in the dialect of Kubernetes.

use anyhow::{Context, Result, bail, ensure};
use jiff::civil::Date;
use jiff::tz::{AmbiguousOffset, TimeZone};
use jiff::{SignedDuration, Timestamp};

const MONTHS: [&str; 12] = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"];
const WEEKDAYS: [&str; 7] = ["sun", "mon", "tue", "wed", "thu", "fri", "sat"];
/// The 29th of February may be eight years away.
const DAYS_SEARCHED: usize = 8 * 366 + 1;

#[derive(Clone, Debug, PartialEq)]
pub enum Schedule {
    Calendar { minutes: Field, hours: Field, days: Field, months: Field, weekdays: Field },
    Every { seconds: i64 },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Field {
    bits: u64,
    is_star: bool,
}

impl Field {
    fn parse(text: &str, lowest: u8, highest: u8, names: &[&str]) -> Result<Self> {
        let number = |word: &str| {
            let named = names.iter().position(|name| name.eq_ignore_ascii_case(word)).map(|at| at as u8 + lowest);
            let number = named.or(word.parse().ok()).filter(|number| (lowest..=highest).contains(number));
            number.with_context(|| format!("{word:?} is not a number from {lowest} to {highest}"))
        };
        let mut field = Self { bits: 0, is_star: false };
        for part in text.split(',') {
            let (range, step) = part.split_once('/').map_or((part, None), |(range, step)| (range, Some(step)));
            let stride = step.map_or(Some(1), |step| step.parse().ok()).filter(|stride| *stride > 0);
            let stride: usize = stride.with_context(|| format!("the step in {part:?} is not a number above 0"))?;
            let is_all = matches!(range, "*" | "?");
            let (first, last) = match range.split_once('-') {
                _ if is_all => (lowest, highest),
                Some((first, last)) => (number(first)?, number(last)?),
                None if step.is_some() => (number(range)?, highest),
                None => (number(range)?, number(range)?),
            };
            ensure!(first <= last, "the range {range:?} runs backwards");
            field.bits |= (first..=last).step_by(stride).fold(0, |bits, at| bits | 1 << at);
            field.is_star |= is_all && stride == 1;
        }
        Ok(field)
    }

    fn has(self, number: i8) -> bool {
        self.bits >> number & 1 == 1
    }
}

impl Schedule {
    pub fn parse(text: &str) -> Result<Self> {
        if let Some(period) = text.trim().strip_prefix("@every ") {
            let seconds = period.trim().parse::<SignedDuration>().ok().map(|period| period.as_secs());
            let seconds = seconds.filter(|seconds| *seconds >= 60).context("@every needs a period of at least 1m")?;
            return Ok(Self::Every { seconds });
        }
        let spelt_out = match text.trim() {
            "@yearly" | "@annually" => "0 0 1 1 *",
            "@monthly" => "0 0 1 * *",
            "@weekly" => "0 0 * * 0",
            "@daily" | "@midnight" => "0 0 * * *",
            "@hourly" => "0 * * * *",
            zoned if zoned.contains("TZ=") => bail!("may not name a time zone; use timeZone"),
            other => other,
        };
        let [minutes, hours, days, months, weekdays] = spelt_out.split_whitespace().collect::<Vec<_>>()[..] else {
            bail!("{text:?} does not have five fields: minute, hour, day, month and day of the week");
        };
        Ok(Self::Calendar {
            minutes: Field::parse(minutes, 0, 59, &[])?,
            hours: Field::parse(hours, 0, 23, &[])?,
            days: Field::parse(days, 1, 31, &[])?,
            months: Field::parse(months, 1, 12, &MONTHS)?,
            weekdays: Field::parse(weekdays, 0, 6, &WEEKDAYS)?,
        })
    }

    /// The first time after `now`.
    pub fn next(&self, now: Timestamp, zone: &TimeZone) -> Option<Timestamp> {
        if let Self::Every { seconds } = *self {
            return Timestamp::from_second((now.as_second().div_euclid(seconds) + 1).checked_mul(seconds)?).ok();
        }
        let days = std::iter::successors(Some(zone.to_datetime(now).date()), |day| day.tomorrow().ok());
        days.take(DAYS_SEARCHED).find_map(|day| self.times(day, zone).into_iter().filter(|time| *time > now).min())
    }

    /// The last time that is not after `now`.
    pub fn last(&self, now: Timestamp, zone: &TimeZone) -> Option<Timestamp> {
        if let Self::Every { seconds } = *self {
            return Timestamp::from_second(now.as_second().div_euclid(seconds) * seconds).ok();
        }
        let days = std::iter::successors(Some(zone.to_datetime(now).date()), |day| day.yesterday().ok());
        days.take(DAYS_SEARCHED).find_map(|day| self.times(day, zone).into_iter().filter(|time| *time <= now).max())
    }

    /// As in a cluster, a time that the clocks skip has no run, and one that they repeat has two.
    fn times(&self, day: Date, zone: &TimeZone) -> Vec<Timestamp> {
        let Self::Calendar { minutes, hours, days, months, weekdays } = *self else { return Vec::new() };
        let by_day = days.has(day.day());
        let by_weekday = weekdays.has(day.weekday().to_sunday_zero_offset());
        let is_due = if days.is_star || weekdays.is_star { by_day && by_weekday } else { by_day || by_weekday };
        let mut times = Vec::new();
        for hour in (0..24).filter(|hour| is_due && months.has(day.month()) && hours.has(*hour)) {
            for civil in (0..60).filter(|minute| minutes.has(*minute)).map(|minute| day.at(hour, minute, 0, 0)) {
                let offsets = match zone.to_ambiguous_timestamp(civil).offset() {
                    AmbiguousOffset::Unambiguous { offset } => [Some(offset), None],
                    AmbiguousOffset::Fold { before, after } => [Some(before), Some(after)],
                    AmbiguousOffset::Gap { .. } => [None, None],
                };
                times.extend(offsets.into_iter().flatten().filter_map(|offset| offset.to_timestamp(civil).ok()));
            }
        }
        times
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn berlin() -> TimeZone {
        TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap()
    }

    #[test]
    fn the_next_time_follows_the_fields_and_the_zone() {
        for (schedule, now, want) in [
            ("*/15 * * * *", "2026-01-01T10:15:00Z", Some("2026-01-01T10:30:00Z")),
            ("@daily", "2026-07-01T10:00:00Z", Some("2026-07-01T22:00:00Z")),
            ("0 9 13 * FRI", "2026-01-03T00:00:00Z", Some("2026-01-09T08:00:00Z")),
            ("5/20 1 ? feb *", "2026-02-01T00:06:00Z", Some("2026-02-01T00:25:00Z")),
            ("30 2 * * *", "2026-03-28T12:00:00Z", Some("2026-03-30T00:30:00Z")),
            ("30 2 * * *", "2026-10-25T00:30:00Z", Some("2026-10-25T01:30:00Z")),
            ("@every 90m", "1970-01-01T01:30:00Z", Some("1970-01-01T03:00:00Z")),
            ("0 0 30 2 *", "2026-01-01T00:00:00Z", None),
        ] {
            let next = Schedule::parse(schedule).unwrap().next(now.parse().unwrap(), &berlin());
            assert_eq!(next.map(|time| time.to_string()).as_deref(), want, "{schedule}");
        }
        for bad in ["", "* * * *", "60 * * * *", "*/0 * * * *", "5-1 * * * *", "TZ=UTC 0 * * * *", "@every 1s"] {
            assert!(Schedule::parse(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn no_time_lies_between_the_last_and_the_next() {
        let mut random = fastrand::Rng::with_seed(17);
        for _ in 0..200 {
            let text = [0; 5].map(|_| random.choice(["*", "2", "*/3", "1-4", "2,5"]).unwrap()).join(" ");
            let schedule = Schedule::parse(&text).unwrap();
            let now = Timestamp::from_second(random.i64(1_700_000_000..1_900_000_000)).unwrap();
            let last = schedule.last(now, &berlin()).unwrap();
            let next = schedule.next(now, &berlin()).unwrap();
            assert!(last <= now && now < next, "{text} at {now}");
            assert_eq!(schedule.next(last, &berlin()), Some(next), "{text} at {now}");
        }
    }
}
