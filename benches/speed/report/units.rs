//! Numbers as people read them.

/// A whole number, with commas between thousands.
pub fn count(value: f64) -> String {
    let digits = format!("{value:.0}");
    let groups = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy);
    groups.collect::<Vec<_>>().join(",")
}

/// About three significant digits.
pub fn number(value: f64) -> String {
    match value.abs() {
        size if !size.is_finite() => "-".to_owned(),
        _ if value < 0.0 => format!("-{}", number(-value)),
        size if size >= 100.0 || value.fract() == 0.0 => count(value),
        10.0.. => format!("{value:.1}"),
        1.0.. => format!("{value:.2}"),
        _ => format!("{value:.3}"),
    }
}

pub fn time(seconds: Option<f64>) -> String {
    match seconds {
        None => "-".to_owned(),
        Some(seconds @ 1.0..) => format!("{} s", number(seconds)),
        Some(seconds @ 1e-3..) => format!("{} ms", number(seconds * 1e3)),
        Some(seconds) => format!("{} µs", number(seconds * 1e6)),
    }
}

pub fn mebibytes(bytes: f64) -> String {
    format!("{:.1} MiB", bytes / f64::from(1 << 20))
}
