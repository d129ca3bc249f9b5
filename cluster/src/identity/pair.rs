//! A certificate with its key, and when to renew it.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use rustls::sign::CertifiedKey;
use tracing::{info, warn};
use x509_parser::extensions::GeneralName;

/// The wall clock may be set while the node waits, so it is read again this often.
const CLOCK_CHECK: Duration = Duration::from_secs(600);

pub struct Pair {
    pub pem: Vec<u8>,
    pub key: Arc<CertifiedKey>,
    /// DNS names and IP addresses.
    pub names: BTreeSet<String>,
    /// In Unix seconds.
    pub not_before: i64,
    pub not_after: i64,
}

impl Pair {
    /// Reads a chain and the key that belongs to it.
    pub fn parse(pem: Vec<u8>) -> Result<Self> {
        let key = Arc::new(coracle_base::tls::certified_key(&pem)?);
        let (_, leaf) = x509_parser::parse_x509_certificate(key.end_entity_cert()?)?;
        let name = |name: &GeneralName| match *name {
            GeneralName::DNSName(name) => Some(name.to_owned()),
            GeneralName::IPAddress(bytes) => {
                let address =
                    <[u8; 4]>::try_from(bytes).map(IpAddr::from).or(<[u8; 16]>::try_from(bytes).map(IpAddr::from));
                Some(address.ok()?.to_string())
            }
            _ => None,
        };
        let names = leaf
            .subject_alternative_name()?
            .iter()
            .flat_map(|names| &names.value.general_names)
            .filter_map(name)
            .collect();
        let not_before = leaf.validity().not_before.timestamp();
        let not_after = leaf.validity().not_after.timestamp();
        Ok(Self { pem, key, names, not_before, not_after })
    }

    pub fn expired(&self) -> bool {
        Timestamp::now().as_second() > self.not_after
    }

    /// Waits until 70% to 90% of the certificate's life has passed. `fresh` says that it was issued a moment ago.
    pub async fn renewal_due(&self, what: &str, fresh: bool) {
        let now = Timestamp::now().as_second();
        let life = self.not_after - self.not_before;
        let due = self.not_before + (life as f64 * (0.7 + 0.2 * fastrand::f64())) as i64;
        let time = |seconds| Timestamp::from_second(seconds).unwrap_or(Timestamp::MAX);
        if now < self.not_before {
            warn!(
                "the {what} certificate is not yet valid by this machine's clock, which says {}; it is kept",
                time(now)
            );
        } else if now > self.not_after {
            warn!(
                "the {what} certificate expired at {}, and this machine's clock says {}",
                time(self.not_after),
                time(now)
            );
        } else {
            info!(
                "the {what} certificate expires at {}; renewal is due at {}",
                time(self.not_after),
                time(due.max(now))
            );
        }
        if fresh {
            tokio::time::sleep(least_use(now, self.not_after, life)).await;
        }
        while let Ok(left @ 1..) = u64::try_from(due - Timestamp::now().as_second()) {
            tokio::time::sleep(CLOCK_CHECK.min(Duration::from_secs(left))).await;
        }
    }
}

/// Signers backdate, and clocks run ahead: either makes a new certificate look due, and would flood the cluster with requests.
fn least_use(now: i64, not_after: i64, life: i64) -> Duration {
    let left = if now < not_after { life.min(not_after - now) } else { life };
    Duration::from_secs((left / 2).max(1).unsigned_abs())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_certificate_is_used_for_a_while_whatever_the_clock_says() {
        let waits = [0, 1600, 1999, 9000].map(|now| least_use(now, 2000, 1000).as_secs());
        assert_eq!(waits, [500, 200, 1, 500]);
    }
}
