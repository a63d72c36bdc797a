//! Dates and times as people write them, and as cells hold them.

use jiff::SignedDuration;
use jiff::civil::{Date, DateTime, Time};
use jiff::fmt::strtime::BrokenDownTime;

use crate::{Error, Result};

/// The order of the parts of a date that does not start with its year.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Order {
    /// Only a date that starts with its year is read.
    Ymd,
    Dmy,
    Mdy,
}

/// A date and a time of day, which is midnight if none was written.
#[derive(Clone, Copy)]
pub(super) struct Moment {
    pub(super) local: DateTime,
    /// Seconds east of UTC.
    pub(super) offset: Option<i32>,
}

impl Moment {
    /// Reads `2024-05-01`, `2024/5/1 9:30 pm` or `2024-05-01T10:00:00.5+02:00`, and other orders if told which.
    #[inline]
    pub(super) fn read(text: &str, order: Order) -> Result<Self> {
        let mut reader = Reader(text.as_bytes());
        let parts = reader.date_parts().ok_or_else(invalid)?;
        let (year, month, day) = match (parts, order) {
            ([(year, 4), (month, _), (day, ..=2)], _)
            | ([(day, ..=2), (month, _), (year, 4)], Order::Dmy)
            | ([(month, ..=2), (day, _), (year, 4)], Order::Mdy) => (year, month, day),
            _ => {
                return Err(Error::record("the date leaves open which part is the day, or which century it is in")
                    .with_remedy("give `cast` a format for the column, such as %d/%m/%Y, or use a `locale` step"));
            }
        };
        let date = Date::new(year as i16, month as i8, day as i8).map_err(|_| invalid())?;
        let rest = match reader.0 {
            [] => Some((Time::midnight(), None)),
            _ => reader.after_date(),
        };
        let (time, offset) = rest.filter(|_| reader.0.is_empty() && year > 0).ok_or_else(invalid)?;
        Self { local: date.to_datetime(time), offset }.in_micros()
    }

    /// Reads by a `strptime` format.
    pub(super) fn read_as(text: &str, format: &str) -> Result<Self> {
        let parsed = BrokenDownTime::parse(format, text).map_err(|_| unlike_format())?;
        let moment = match parsed.timestamp() {
            Some(instant) => Self { local: jiff::tz::Offset::UTC.to_datetime(instant), offset: Some(0) },
            None => Self {
                local: parsed.to_datetime().map_err(|_| unlike_format())?,
                offset: parsed.offset().map(|offset| offset.seconds()),
            },
        };
        // `%Y` would take the 24 of 01/02/24 for the year 24.
        if moment.local.year() < 1000 { Err(unlike_format()) } else { moment.in_micros() }
    }

    /// Its time in UTC, if it has an offset.
    #[inline]
    pub(super) fn utc(self) -> Result<Option<DateTime>> {
        self.offset.map(|offset| shifted(self.local, -offset)).transpose()
    }

    /// The date, unless that would lose a time of day.
    pub(super) fn date(self) -> Result<Date> {
        match self.local.time() == Time::midnight() {
            true => Ok(self.local.date()),
            false => Err(Error::record("the date has a time of day, which would be lost")
                .with_remedy("make the column a timestamp first")),
        }
    }

    #[inline]
    fn in_micros(self) -> Result<Self> {
        let extra = i64::from(self.local.subsec_nanosecond() % 1000);
        if extra == 0 {
            return Ok(self);
        }
        let nearest = SignedDuration::from_nanos(if extra < 500 { -extra } else { 1000 - extra });
        Ok(Self { local: self.local.checked_add(nearest).map_err(|_| invalid())?, ..self })
    }
}

#[inline]
pub(super) fn shifted(time: DateTime, seconds: i32) -> Result<DateTime> {
    if seconds == 0 {
        return Ok(time);
    }
    time.checked_add(SignedDuration::from_secs(seconds.into())).ok().filter(|time| time.year() > 0).ok_or_else(invalid)
}

/// Reads `9:30`, `21:30:00.5` or `9:30 PM`, or else by a `strptime` format.
pub(super) fn read_time(text: &str, format: Option<&str>) -> Result<Time> {
    let mut reader = Reader(text.as_bytes());
    match format {
        Some(format) => BrokenDownTime::parse(format, text).and_then(|it| it.to_time()).map_err(|_| unlike_format()),
        None => reader.time().filter(|_| reader.0.is_empty()).ok_or_else(|| {
            Error::record("the value is not a time of day such as 21:30:00").with_remedy("correct it, or give a format")
        }),
    }
}

#[inline]
pub(super) fn write_date(date: Date, out: &mut String) {
    two_digits((date.year() / 100) as i8, out);
    two_digits((date.year() % 100) as i8, out);
    for part in [date.month(), date.day()] {
        out.push('-');
        two_digits(part, out);
    }
}

#[inline]
pub(super) fn write_time(time: Time, out: &mut String) {
    two_digits(time.hour(), out);
    for part in [time.minute(), time.second()] {
        out.push(':');
        two_digits(part, out);
    }
    let micros = time.subsec_nanosecond() / 1000;
    if micros > 0 {
        out.push('.');
        [10_000, 100, 1].into_iter().for_each(|unit| two_digits((micros / unit % 100) as i8, out));
        out.truncate(out.trim_end_matches('0').len());
    }
}

#[inline]
pub(super) fn write_timestamp(time: DateTime, out: &mut String) {
    write_date(time.date(), out);
    out.push(' ');
    write_time(time.time(), out);
}

#[inline]
pub(super) fn two_digits(number: i8, out: &mut String) {
    out.push(char::from((b'0' + number as u8 / 10) & 0x7f));
    out.push(char::from(b'0' + number as u8 % 10));
}

#[cold]
fn invalid() -> Error {
    Error::record("the value is not a date or time such as 2024-05-01 or 2024-05-01 21:30:00")
        .with_remedy("correct it, or give `cast` a format for the column")
}

#[cold]
fn unlike_format() -> Error {
    Error::record("the value is not a date or time in the column's format").with_remedy("correct it or the format")
}

/// The text that is yet to be read.
struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    #[inline]
    fn eat(&mut self, word: &str) -> bool {
        let found =
            self.0.split_at_checked(word.len()).filter(|(start, _)| start.eq_ignore_ascii_case(word.as_bytes()));
        found.map(|(_, rest)| self.0 = rest).is_some()
    }

    fn skip_spaces(&mut self) {
        while self.eat(" ") || self.eat("\u{202f}") || self.eat("\u{a0}") {}
    }

    /// A number of at most so many digits, and how many it has.
    #[inline]
    fn number(&mut self, most: usize) -> Option<(i32, usize)> {
        let count = self.0.iter().take(most).take_while(|byte| byte.is_ascii_digit()).count();
        let digits = self.0.split_off(..count)?;
        (count > 0).then(|| (digits.iter().fold(0, |sum, digit| sum * 10 + i32::from(digit - b'0')), count))
    }

    #[inline]
    fn sixtieths(&mut self) -> Option<i32> {
        self.number(2).filter(|&(number, digits)| digits == 2 && number < 60).map(|(number, _)| number)
    }

    #[inline]
    fn date_parts(&mut self) -> Option<[(i32, usize); 3]> {
        let first = self.number(4)?;
        let separator = self.0.split_off_first().filter(|byte| matches!(byte, b'-' | b'/' | b'.'))?;
        let second = self.number(2)?;
        self.0.split_off_first().filter(|byte| *byte == separator)?;
        Some([first, second, self.number(4)?])
    }

    fn after_date(&mut self) -> Option<(Time, Option<i32>)> {
        (self.eat(" ") || self.eat("T") || self.eat(", ")).then_some(())?;
        let time = self.time()?;
        let sign = match self.0 {
            [] => return Some((time, None)),
            [b'+', ..] => 1,
            [b'-', ..] => -1,
            _ => return (self.eat("Z") || self.eat("UTC") || self.eat("GMT")).then_some((time, Some(0))),
        };
        self.0 = &self.0[1..];
        let mut seconds = self.sixtieths().filter(|&hours| hours <= 15)? * 3600;
        for unit in [60, 1] {
            if self.eat(":") || !self.0.is_empty() {
                seconds += self.sixtieths()? * unit;
            }
        }
        Some((time, Some(sign * seconds)))
    }

    fn time(&mut self) -> Option<Time> {
        let (mut hour, _) = self.number(2)?;
        let minute = self.eat(":").then(|| self.sixtieths())??;
        let (mut second, mut nanos) = (0, 0);
        if self.eat(":") {
            second = self.sixtieths()?;
            if self.eat(".") || self.eat(",") {
                nanos = self.number(9).map(|(fraction, digits)| fraction * 10_i32.pow(9 - digits as u32))?;
            }
        }
        if !self.0.is_empty() {
            self.skip_spaces();
            let afternoon = self.eat("pm");
            if afternoon || self.eat("am") {
                hour = (1..=12).contains(&hour).then_some(hour % 12 + if afternoon { 12 } else { 0 })?;
                self.skip_spaces();
            }
        }
        Time::new(hour as i8, minute as i8, second as i8, nanos).ok()
    }
}
