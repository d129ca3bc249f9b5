//! The bandwidth annotations of a pod.

use crate::error::Error;
use crate::pod::PodNetwork;

/// In bits a second.
#[derive(Clone, Copy)]
pub struct Bandwidth {
    pub ingress: Option<u64>,
    pub egress: Option<u64>,
}

impl Bandwidth {
    pub fn of(pod: &PodNetwork) -> Result<Self, Error> {
        let rate = |what| {
            let parse =
                |text: &String| bits_per_second(text).ok_or_else(|| Error::Invalid { what, value: text.clone() });
            pod.annotations.get(what).map(parse).transpose()
        };
        Ok(Self { ingress: rate("kubernetes.io/ingress-bandwidth")?, egress: rate("kubernetes.io/egress-bandwidth")? })
    }
}

/// A quantity from 1k to 1P.
fn bits_per_second(text: &str) -> Option<u64> {
    let (number, unit) = text.split_at(text.trim_end_matches(char::is_alphabetic).len());
    let power = |units: [&str; 6], base: f64| Some(base.powi(units.iter().position(|known| *known == unit)? as i32));
    let scale = power(["", "k", "M", "G", "T", "P"], 1e3).or(power(["", "Ki", "Mi", "Gi", "Ti", "Pi"], 1024.0))?;
    Some(number.parse::<f64>().ok()? * scale).filter(|rate| (1e3..=1e15).contains(rate)).map(|rate| rate.ceil() as u64)
}
