//! Reading sizes as people write them, in integers alone.

use crate::Bytes;

/// The most cards that one pod or run can have.
pub const MAX_CARDS: usize = 16;
/// The smallest budget: one context on the largest cards, and a few pages to work in.
pub const MIN_BUDGET: Bytes = Bytes::mib(528);
/// The largest size. No card is near it, and sums of many still fit the ledger's 48 bits.
const MAX_SIZE: Bytes = Bytes::new(1 << 44);
/// Longer text is refused before it is read or repeated in a message.
const MAX_TEXT: usize = 64;

/// Why a size was refused. Each message gives the cause and the likely spelling.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum SizeError {
    #[error("the size is empty; write one such as 4Gi")]
    Empty,
    #[error("the size is {0} characters long, and the limit is {MAX_TEXT}; write one such as 4Gi")]
    TooLong(usize),
    #[error("{0:?} is zero, and nothing runs in no memory; write a size such as 4Gi")]
    Zero(String),
    #[error("{text:?} is negative; did you mean {likely}?")]
    Negative { text: String, likely: String },
    #[error("{text:?} has no unit, so it means {bytes} bytes; did you mean {likely}?")]
    NoUnit { text: String, bytes: u64, likely: String },
    #[error("{text:?} is in thousandths of a byte (m is milli); did you mean {likely}?")]
    Milli { text: String, likely: String },
    #[error("{text:?} has the unknown unit {unit:?}; did you mean {likely}?")]
    UnknownUnit { text: String, unit: String, likely: String },
    #[error("{0:?} is not a size; write a number and a unit, such as 4Gi or 1.5Gi")]
    NotANumber(String),
    #[error("{0:?} is too large: the limit is {limit}; write a size such as 4Gi", limit = MAX_SIZE.quantity())]
    TooLarge(String),
    #[error(
        "{text:?} is smaller than one CUDA context, which takes up to {MIN_BUDGET}; did you mean {likely}?"
    )]
    BelowOneContext { text: String, likely: String },
}

/// Reads a Kubernetes quantity, or a plain spelling such as `4GiB`, `4 GB` or `4gi`. A fraction of a
/// byte is rounded up. A bare number is taken as bytes only from 1 MiB up: below that a unit was forgotten.
pub fn parse_size(text: &str) -> Result<Bytes, SizeError> {
    let text = text.trim();
    if text.is_empty() {
        return Err(SizeError::Empty);
    }
    if text.len() > MAX_TEXT {
        return Err(SizeError::TooLong(text.len()));
    }
    if let Some(rest) = text.strip_prefix('-') {
        let likely = parse_budget(rest).map_or_else(|_| "4Gi".into(), |_| rest.trim().into());
        return Err(SizeError::Negative { text: text.into(), likely });
    }
    let (digits, unit) = split(text);
    let number = Decimal::read(digits).ok_or_else(|| SizeError::NotANumber(text.into()))?;
    if number.mantissa == 0 {
        return Err(SizeError::Zero(text.into()));
    }
    if unit == "m" {
        return Err(SizeError::Milli { text: text.into(), likely: likely_spelling(digits) });
    }
    let Some(factor) = factor(unit) else {
        if !unit.chars().all(char::is_alphabetic) {
            return Err(SizeError::NotANumber(text.into()));
        }
        let likely = match unit.chars().next().map(|first| first.to_ascii_uppercase()) {
            Some(first @ ('M' | 'G' | 'T')) => format!("{digits}{first}i"),
            _ => likely_spelling(digits),
        };
        return Err(SizeError::UnknownUnit { text: text.into(), unit: unit.into(), likely });
    };
    let bytes = number.times(factor).filter(|bytes| *bytes <= MAX_SIZE);
    let bytes = bytes.ok_or_else(|| SizeError::TooLarge(text.into()))?;
    if unit.is_empty() && bytes < Bytes::mib(1) {
        return Err(SizeError::NoUnit {
            text: text.into(),
            bytes: bytes.get(),
            likely: likely_spelling(digits),
        });
    }
    Ok(bytes)
}

/// Reads a size that must also hold one context.
pub fn parse_budget(text: &str) -> Result<Bytes, SizeError> {
    let bytes = parse_size(text)?;
    if bytes < MIN_BUDGET {
        let text = text.trim();
        return Err(SizeError::BelowOneContext { text: text.into(), likely: likely_spelling(split(text).0) });
    }
    Ok(bytes)
}

/// Splits `1.5 Gi` into `1.5` and `Gi`.
fn split(text: &str) -> (&str, &str) {
    let text = text.strip_prefix('+').unwrap_or(text);
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (digits, unit) = text.split_at(end);
    (digits, unit.trim_start())
}

/// What someone who wrote these digits with a wrong unit probably meant. It is always a valid budget.
fn likely_spelling(digits: &str) -> String {
    let scaled = |shift: u32| Decimal::read(digits).and_then(|number| number.times(1 << shift));
    let within = |bytes: Option<Bytes>, most| bytes.is_some_and(|bytes| (MIN_BUDGET..=most).contains(&bytes));
    if within(scaled(30), Bytes::mib(96 << 10)) {
        format!("{digits}Gi")
    } else if within(scaled(20), Bytes::mib(1 << 20)) {
        format!("{digits}Mi")
    } else {
        "1Gi".into()
    }
}

/// How many bytes one `unit` is, in any case, with or without a final B. An exponent is a unit too.
fn factor(unit: &str) -> Option<u128> {
    let unit = unit.to_ascii_lowercase();
    if let Some(exponent) = unit.strip_prefix('e').and_then(|rest| rest.parse::<u32>().ok()) {
        return Some(10u128.saturating_pow(exponent));
    }
    let unit = unit.strip_suffix('b').unwrap_or(&unit);
    if unit.is_empty() {
        return Some(1);
    }
    let (prefix, base) = unit.strip_suffix('i').map_or((unit, 1000u128), |prefix| (prefix, 1024));
    let power = (1..).zip(["k", "m", "g", "t", "p", "e"]).find(|(_, known)| *known == prefix)?.0;
    Some(base.pow(power))
}

/// `mantissa / 10^places`. A mantissa that overflows stays at the top of its range.
struct Decimal {
    mantissa: u128,
    places: u32,
}

impl Decimal {
    fn read(digits: &str) -> Option<Self> {
        let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
        if whole.is_empty() && fraction.is_empty() {
            return None;
        }
        let fraction = fraction.trim_end_matches('0');
        let mantissa = whole.chars().chain(fraction.chars()).try_fold(0u128, |sum, digit| {
            Some(sum.saturating_mul(10).saturating_add(digit.to_digit(10)?.into()))
        })?;
        let places = u32::try_from(fraction.len()).ok().filter(|places| *places <= 18)?;
        Some(Self { mantissa, places })
    }

    fn times(&self, factor: u128) -> Option<Bytes> {
        let bytes = self.mantissa.checked_mul(factor)?.div_ceil(10u128.pow(self.places));
        u64::try_from(bytes).ok().map(Bytes::new)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn plain_spellings_mean_what_they_say() {
        for text in ["4Gi", "4GiB", "4gi", " 4 Gi ", "+4Gi", "4096Mi", "4.0Gi", "4294967296", "4Gi\r\n"] {
            assert_eq!(parse_budget(text), Ok(Bytes::mib(4096)), "{text}");
        }
        for text in ["4G", "4 GB", "4gb", "4000M", "4000mb", "4e9", "4E9"] {
            assert_eq!(parse_budget(text), Ok(Bytes::new(4_000_000_000)), "{text}");
        }
        assert_eq!(parse_budget("1.5Gi"), Ok(Bytes::mib(1536)));
        assert_eq!(parse_budget("16Gi"), Ok(Bytes::new(17_179_869_184)));
    }

    #[test]
    fn a_bad_size_gets_its_cause_and_the_likely_spelling() {
        for (text, cause, likely) in [
            ("", "empty", "4Gi"),
            ("0", "zero", "4Gi"),
            ("0.0Gi", "zero", "4Gi"),
            ("-2Gi", "negative", "mean 2Gi?"),
            ("4", "no unit", "mean 4Gi?"),
            ("4096", "no unit", "mean 4096Mi?"),
            ("500m", "milli", "mean 1Gi?"),
            ("800m", "milli", "mean 800Mi?"),
            ("4gigs", "unknown unit", "mean 4Gi?"),
            ("1,5Gi", "not a size", "1.5Gi"),
            ("1.2.3Gi", "not a size", "4Gi"),
            ("lots", "not a size", "4Gi"),
            ("16Ei", "too large", "4Gi"),
            ("1e400", "too large", "4Gi"),
            ("99999999999999999999999999999999999999999999Gi", "too large", "4Gi"),
            ("4Mi", "smaller than one CUDA context", "mean 4Gi?"),
            ("512Mi", "smaller than one CUDA context", "mean 1Gi?"),
        ] {
            let message = parse_budget(text).unwrap_err().to_string();
            assert!(message.contains(cause) && message.contains(likely), "{text}: {message}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_budget_survives_being_written(count in MIN_BUDGET.get()..=MAX_SIZE.get(), shift in 0..28u32) {
            let bytes = Bytes::new(count).round_up(Bytes::new(1 << shift));
            prop_assert_eq!(parse_budget(&bytes.quantity()), Ok(bytes));
        }

        #[test]
        fn any_text_is_a_valid_budget_or_an_error(text in "[-+]?[0-9.]{0,30} ?[a-zA-Zé0-9]{0,3}") {
            if let Ok(bytes) = parse_budget(&text) {
                prop_assert!((MIN_BUDGET..=MAX_SIZE).contains(&bytes));
            }
            prop_assert!(parse_budget(&likely_spelling(split(&text).0)).is_ok());
        }
    }
}
