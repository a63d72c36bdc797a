//! Dates, times and intervals, as integers: calendar libraries stop at the year 9999, and have no `24:00:00`.

use super::{Extended, Invalid};

const SECOND: i64 = 1_000_000;
const DAY: i64 = 86_400 * SECOND;
/// The calendar repeats every 400 years. Counting from 1 March puts each leap day at the end of a year.
const DAYS_IN_400_YEARS: i64 = 146_097;
const DAYS_FROM_MARCH_0000_TO_1970: i64 = 719_468;

/// A date and a time of day, in UTC if the text had an offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp {
    /// Days since 1970-01-01.
    pub days: i32,
    /// Microseconds since midnight.
    pub micros: i64,
}

impl Timestamp {
    /// Microseconds since 1970. The last years that Postgres allows do not fit into 64 bits.
    pub fn epoch_micros(self) -> i128 {
        i128::from(self.days) * i128::from(DAY) + i128::from(self.micros)
    }
}

/// A time of day with its offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimeTz {
    /// Microseconds since local midnight.
    pub micros: i64,
    /// Seconds east of UTC.
    pub offset: i32,
}

/// A span of time in three parts, each with its own sign.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Interval {
    /// Months, of no fixed length.
    pub months: i32,
    /// Days, of no fixed length.
    pub days: i32,
    /// Microseconds.
    pub micros: i64,
}

/// Reads a date as days since 1970-01-01.
pub fn date(text: &str) -> Result<Extended<i32>, Invalid> {
    extended(text, Scanner::date).ok_or(Invalid("date"))
}

/// Reads a time as microseconds since midnight, up to a whole day.
pub fn time(text: &str) -> Result<i64, Invalid> {
    Scanner::whole(text, Scanner::time).ok_or(Invalid("time"))
}

/// Reads a time with an offset.
pub fn time_tz(text: &str) -> Result<TimeTz, Invalid> {
    Scanner::whole(text, |text| Some(TimeTz { micros: text.time()?, offset: text.offset()? }))
        .ok_or(Invalid("time with a zone"))
}

/// Reads a timestamp, with or without an offset.
#[inline]
pub fn timestamp(text: &str) -> Result<Extended<Timestamp>, Invalid> {
    let read = |text: &mut Scanner<'_>| {
        let days = text.date()?;
        text.expect(" ")?;
        let local = text.time()?;
        let micros = if text.0.is_empty() { local } else { local - i64::from(text.offset()?) * SECOND };
        Some(Timestamp { days: days.checked_add(micros.div_euclid(DAY) as i32)?, micros: micros.rem_euclid(DAY) })
    };
    extended(text, read).ok_or(Invalid("timestamp"))
}

/// Reads `1 year 2 mons -3 days +04:05:06`.
pub fn interval(text: &str) -> Result<Extended<Interval>, Invalid> {
    let read = |text: &mut Scanner<'_>| {
        let (mut months, mut days, mut micros) = (0i32, 0i32, 0);
        loop {
            let sign = text.sign().unwrap_or(1);
            let count = text.number(1, 10)?;
            if text.0.starts_with(b":") {
                micros = (i128::from(sign) * text.after_hours(count)?).try_into().ok()?;
                break;
            }
            let count = sign * count;
            if text.eat(" day") {
                days = days.checked_add(count.try_into().ok()?)?;
            } else {
                let factor = if text.eat(" year") { 12 } else { text.eat(" mon").then_some(1)? };
                months = months.checked_add((count * factor).try_into().ok()?)?;
            }
            text.eat("s");
            if !text.eat(" ") {
                break;
            }
        }
        Some(Interval { months, days, micros })
    };
    extended(text, read).ok_or(Invalid("interval"))
}

/// The year, month and day that is `days` after 1970-01-01. The year 0 is 1 BC.
pub fn civil(days: i32) -> (i32, u8, u8) {
    let days = i64::from(days) + DAYS_FROM_MARCH_0000_TO_1970;
    let (cycle, day) = (days.div_euclid(DAYS_IN_400_YEARS), days.rem_euclid(DAYS_IN_400_YEARS));
    let year = (day - day / 1460 + day / 36_524 - day / 146_096) / 365;
    let day = day - (year * 365 + year / 4 - year / 100);
    let since_march = (day * 5 + 2) / 153;
    let day = day - (since_march * 153 + 2) / 5 + 1;
    ((cycle * 400 + year + i64::from(since_march >= 10)) as i32, ((since_march + 2) % 12 + 1) as u8, day as u8)
}

fn days_since_1970(year: i64, month: i64, day: i64) -> Option<i32> {
    let length = match month {
        2 => 28 + i64::from(year % 4 == 0 && (year % 100 != 0 || year % 400 == 0)),
        4 | 6 | 9 | 11 => 30,
        1..=12 => 31,
        _ => return None,
    };
    if !(1..=length).contains(&day) {
        return None;
    }
    let year = year - i64::from(month < 3);
    let (cycle, year) = (year.div_euclid(400), year.rem_euclid(400));
    let in_cycle = year * 365 + year / 4 - year / 100 + ((month + 9) % 12 * 153 + 2) / 5 + day - 1;
    (cycle * DAYS_IN_400_YEARS + in_cycle - DAYS_FROM_MARCH_0000_TO_1970).try_into().ok()
}

#[inline]
fn extended<'a, T>(text: &'a str, read: impl FnOnce(&mut Scanner<'a>) -> Option<T>) -> Option<Extended<T>> {
    match text {
        "infinity" => Some(Extended::Infinity),
        "-infinity" => Some(Extended::MinusInfinity),
        _ => Scanner::whole(text, read).map(Extended::Finite),
    }
}

/// The text that is yet to be read.
struct Scanner<'a>(&'a [u8]);

impl<'a> Scanner<'a> {
    #[inline]
    fn whole<T>(text: &'a str, read: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        let mut scanner = Self(text.as_bytes());
        read(&mut scanner).filter(|_| scanner.0.is_empty())
    }

    #[inline]
    fn eat(&mut self, word: &str) -> bool {
        self.expect(word).is_some()
    }

    #[inline]
    fn expect(&mut self, word: &str) -> Option<()> {
        self.0.strip_prefix(word.as_bytes()).map(|rest| self.0 = rest)
    }

    #[inline]
    fn number(&mut self, fewest_digits: usize, most_digits: usize) -> Option<i64> {
        let (mut count, mut sum) = (0, 0);
        while count < most_digits
            && let Some(digit @ b'0'..=b'9') = self.0.get(count)
        {
            (count, sum) = (count + 1, sum * 10 + i64::from(digit - b'0'));
        }
        self.0 = &self.0[count..];
        (count >= fewest_digits).then_some(sum)
    }

    #[inline]
    fn two_digits_after(&mut self, separator: &str) -> Option<i64> {
        self.expect(separator)?;
        self.number(2, 2).filter(|&number| number < 60)
    }

    fn sign(&mut self) -> Option<i64> {
        if self.eat("-") { Some(-1) } else { self.eat("+").then_some(1) }
    }

    /// Takes the date off the front, and its era off the end.
    fn date(&mut self) -> Option<i32> {
        let before_christ = self.0.strip_suffix(b" BC").map(|rest| self.0 = rest).is_some();
        let year = self.number(4, 7).filter(|&year| year > 0)?;
        let (month, day) = (self.two_digits_after("-")?, self.two_digits_after("-")?);
        days_since_1970(if before_christ { 1 - year } else { year }, month, day)
    }

    fn time(&mut self) -> Option<i64> {
        let hours = self.number(2, 2)?;
        Some(self.after_hours(hours)? as i64).filter(|&micros| micros <= DAY)
    }

    /// Reads `:05:06.7`, and gives the whole in microseconds.
    #[inline]
    fn after_hours(&mut self, hours: i64) -> Option<i128> {
        let seconds = hours * 3600 + self.two_digits_after(":")? * 60 + self.two_digits_after(":")?;
        let mut fraction = 0;
        if self.eat(".") {
            let before = self.0.len();
            fraction = self.number(1, 6)? * 10i64.pow((6 + self.0.len() - before) as u32);
        }
        Some(i128::from(seconds) * i128::from(SECOND) + i128::from(fraction))
    }

    fn offset(&mut self) -> Option<i32> {
        let sign = self.sign()?;
        let mut seconds = self.number(2, 2)? * 3600;
        for unit in [60, 1] {
            if self.0.starts_with(b":") {
                seconds += self.two_digits_after(":")? * unit;
            }
        }
        Some((sign * seconds) as i32)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::Extended::{Finite, Infinity, MinusInfinity};
    use super::*;

    #[test]
    fn t5_eras_infinities_and_the_last_year_are_read() {
        assert_eq!((date("infinity"), timestamp("-infinity")), (Ok(Infinity), Ok(MinusInfinity)));
        assert_eq!(date("0001-01-01 BC"), Ok(Finite(-719_528)));
        assert_eq!(civil(-719_528), (0, 1, 1));
        assert_eq!(date("5874897-12-31"), Ok(Finite(2_145_042_905)));
        let Ok(Finite(last)) = timestamp("294276-12-31 23:59:59.999999") else { panic!() };
        assert_eq!(last.epoch_micros(), 9_224_318_015_999_999_999);
        assert_eq!(timestamp("0044-03-15 00:00:00+00:19:32 BC"), timestamp("0044-03-14 23:40:28 BC"));
        for text in ["2023-02-29", "0000-01-01", "2024-13-01", "2024-01-01 ", "9999999-01-01", "24-01-01"] {
            assert!(date(text).is_err(), "{text}");
        }
    }

    #[test]
    fn t6_midnight_offsets_and_the_parts_of_an_interval_are_kept() {
        assert_eq!((time("24:00:00"), time("00:00:00.05")), (Ok(DAY), Ok(50_000)));
        assert!(time("24:00:01").is_err() && time("10:60:00").is_err() && time("10:00:00.1234567").is_err());
        assert_eq!(time_tz("01:00:00-02:30"), Ok(TimeTz { micros: 3600 * SECOND, offset: -9000 }));
        let parts = |months, days, micros| Ok(Finite(Interval { months, days, micros }));
        assert_eq!(interval("1 mon -2 days +03:00:00"), parts(1, -2, 10_800 * SECOND));
        assert_eq!(interval("-1 years -2 mons -00:00:00.5"), parts(-14, 0, -500_000));
        assert_eq!(interval("-178956970 years -8 mons"), parts(i32::MIN, 0, 0));
        assert_eq!(interval("-2562047788:00:54.775808"), parts(0, 0, i64::MIN));
        assert!(interval("2562047788:00:54.775808").is_err() && interval("1 week").is_err() && interval("").is_err());
    }

    proptest! {
        #![proptest_config(super::super::tests::seeded())]

        #[test]
        fn timestamps_read_back(days in -2_440_588..106_762_939, micros in 0..DAY) {
            let (year, month, day) = civil(days);
            let (year, era) = if year > 0 { (year, "") } else { (1 - year, " BC") };
            let seconds = micros / SECOND;
            let clock = format!("{:02}:{:02}:{:02}.{:06}", seconds / 3600, seconds / 60 % 60, seconds % 60, micros % SECOND);
            let text = format!("{year:04}-{month:02}-{day:02} {clock}+00{era}");
            prop_assert_eq!(timestamp(&text), Ok(Finite(Timestamp { days, micros })));
        }
    }
}
