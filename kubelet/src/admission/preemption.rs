//! Which pods make room for a critical one.

use coracle_base::id::PodUid;
use coracle_base::quantity::Amount;

use super::fit::{Reservation, Shortage};
use crate::resources::Qos;

/// A class is touched only for what the lower classes together cannot give. None if there is no way.
pub fn victims(reservation: &Reservation, others: &[&Reservation], shortages: &[Shortage]) -> Option<Vec<PodUid>> {
    let is_preemptible =
        |other: &&Reservation| !other.critical || (reservation.priority > other.priority && other.priority != 0);
    let candidates: Vec<&Reservation> = others.iter().copied().filter(is_preemptible).collect();
    // For each shortage, the part of it that is left once these pods are gone.
    let left = |gone: &[&Reservation]| -> f64 {
        let part = |shortage: &Shortage| {
            let freed: Amount = gone.iter().map(|pod| pod.request(&shortage.name)).sum();
            ((shortage.missing() - freed).milli().max(0) as f64 / shortage.missing().milli() as f64).powi(2)
        };
        shortages.iter().map(part).sum()
    };
    if left(&candidates) > 0.0 {
        return None;
    }
    let mut chosen: Vec<&Reservation> = Vec::new();
    for class in [Qos::Guaranteed, Qos::Burstable, Qos::BestEffort] {
        let mut gone: Vec<&Reservation> =
            candidates.iter().copied().filter(|pod| pod.qos < class).chain(chosen.clone()).collect();
        let mut pool: Vec<&Reservation> = candidates.iter().copied().filter(|pod| pod.qos == class).collect();
        pool.sort_by_key(|pod| (pod.request("memory"), pod.request("cpu")));
        while left(&gone) > 0.0 {
            let after = |pod: &Reservation| left(&[&gone[..], &[pod]].concat());
            let best = (0..pool.len()).min_by(|a, b| after(pool[*a]).total_cmp(&after(pool[*b])))?;
            gone.push(pool[best]);
            chosen.push(pool.remove(best));
        }
    }
    Some(chosen.iter().map(|pod| pod.uid.clone()).collect())
}
