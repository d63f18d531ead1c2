//! A container's CPU and memory, in thousandths of a core and in bytes.

use gpuslice_api::Bytes;

const UNITS: [(&str, f64); 13] = [
    ("Ki", (1u64 << 10) as f64),
    ("Mi", (1u64 << 20) as f64),
    ("Gi", (1u64 << 30) as f64),
    ("Ti", (1u64 << 40) as f64),
    ("Pi", (1u64 << 50) as f64),
    ("Ei", (1u64 << 60) as f64),
    ("m", 1e-3),
    ("k", 1e3),
    ("M", 1e6),
    ("G", 1e9),
    ("T", 1e12),
    ("P", 1e15),
    ("E", 1e18),
];

#[derive(Clone, Copy)]
pub enum Compute {
    Cpu,
    Memory,
}

impl Compute {
    pub const ALL: [Self; 2] = [Self::Cpu, Self::Memory];

    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Memory => "memory",
        }
    }

    pub fn parse(self, quantity: &str) -> Option<u64> {
        let scale = match self {
            Self::Cpu => 1000.0,
            Self::Memory => 1.0,
        };
        Some((number(quantity)? * scale).round() as u64)
    }

    pub fn format(self, amount: u64) -> String {
        match self {
            Self::Cpu => format!("{amount}m"),
            Self::Memory => Bytes::new(amount).quantity(),
        }
    }
}

/// The value of a Kubernetes quantity.
pub fn number(quantity: &str) -> Option<f64> {
    let scaled = UNITS.into_iter().find_map(|(suffix, unit)| Some((quantity.strip_suffix(suffix)?, unit)));
    let (digits, unit) = scaled.unwrap_or((quantity, 1.0));
    Some(digits.parse::<f64>().ok()? * unit).filter(|number| number.is_finite() && *number >= 0.0)
}
