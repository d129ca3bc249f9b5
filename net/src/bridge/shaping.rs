//! Holds a pod to its bandwidth annotations, with token buckets on the host's side, where the pod cannot undo them.

use std::io;

use coracle_base::id::SandboxId;
use futures::StreamExt;
use rtnetlink::packet_core::{DefaultNla, NLM_F_ACK, NLM_F_CREATE, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use rtnetlink::packet_route::RouteNetlinkMessage;
use rtnetlink::packet_route::link::InfoKind;
use rtnetlink::packet_route::tc::{TcAttribute, TcHandle, TcMessage, TcOption};
use rtnetlink::{Handle, LinkMessageBuilder, LinkUnspec};

use super::links::{self, errno};
use crate::bandwidth::Bandwidth;
use crate::error::{Context, Error};

const TCA_TBF_PARMS: u16 = 1;
const TCA_TBF_RATE64: u16 = 4;
const TCA_TBF_BURST: u16 = 6;
const TC_LINKLAYER_ETHERNET: u8 = 1;
/// The handle `ffff:` of the ingress queue.
const INGRESS_HANDLE: u32 = 0xffff_0000;
/// A bucket that is smaller than a packet never lets it pass. This holds a jumbo frame.
const LEAST_BURST_BYTES: u64 = 16 << 10;
/// Room for one packet that is yet to be cut into segments.
const LEAST_QUEUE_BYTES: u64 = 64 << 10;

pub async fn limit(id: &SandboxId, Bandwidth { ingress, egress }: Bandwidth) -> Result<(), Error> {
    let veth = links::veth_name(id);
    if let Some(rate) = ingress {
        let limited = async { add_bucket(links::open()?, links::index(&veth)?, rate).await };
        limited.await.context("limit the pod's ingress bandwidth (it needs the sch_tbf module)")?;
    }
    if let Some(rate) = egress {
        let limited = limit_egress(&veth, &links::queue_name(id), rate).await;
        limited
            .context("limit the pod's egress bandwidth (it needs ifb, sch_tbf, sch_ingress, cls_u32 and act_mirred)")?;
    }
    Ok(())
}

/// Only what leaves a device can be queued, so what the pod sends takes a turn through a device of its own.
async fn limit_egress(veth: &str, name: &str, rate: u64) -> io::Result<()> {
    let host = links::open()?;
    let queue = LinkMessageBuilder::<LinkUnspec>::new_with_info_kind(InfoKind::Ifb).name(name).up().build();
    host.link().add(queue).execute().await.map_err(errno)?;
    let queue = links::index(name)?;
    add_bucket(host.clone(), queue, rate).await?;
    let veth = links::index(veth)? as i32;
    host.qdisc().add(veth).ingress().execute().await.map_err(errno)?;
    let every_packet =
        host.traffic_filter(veth).add().parent(INGRESS_HANDLE).protocol((libc::ETH_P_ALL as u16).to_be());
    every_packet.redirect(queue).map_err(errno)?.execute().await.map_err(errno)
}

async fn add_bucket(mut host: Handle, link: u32, bits_per_second: u64) -> io::Result<()> {
    let mut message = TcMessage::with_index(link as i32);
    message.header.parent = TcHandle::ROOT;
    message.attributes = vec![TcAttribute::Kind("tbf".into()), TcAttribute::Options(bucket(bits_per_second / 8))];
    let mut request = NetlinkMessage::from(RouteNetlinkMessage::NewQueueDiscipline(message));
    request.header.flags = NLM_F_REQUEST | NLM_F_ACK | NLM_F_CREATE;
    match host.request(request).map_err(errno)?.next().await.map(|answer| answer.payload) {
        Some(NetlinkPayload::Error(error)) if error.code.is_some() => Err(error.to_io()),
        _ => Ok(()),
    }
}

/// A burst of 25 ms, and a queue of 50 ms more.
fn bucket(bytes_per_second: u64) -> Vec<TcOption> {
    let word = |value: u64| u32::try_from(value).unwrap_or(u32::MAX).to_ne_bytes();
    let burst = LEAST_BURST_BYTES.max(bytes_per_second / 40);
    let queue = burst + LEAST_QUEUE_BYTES.max(bytes_per_second / 20);
    // struct tc_tbf_qopt: the rate's tc_ratespec, an unused one for the peak, the queue's limit, and two words that
    // the burst's attribute replaces.
    let rate = [&[0, TC_LINKLAYER_ETHERNET][..], &[0; 6], &word(bytes_per_second)].concat();
    let parameters = [&rate[..], &[0; 12], &word(queue), &[0; 8]].concat();
    [
        (TCA_TBF_PARMS, parameters),
        (TCA_TBF_RATE64, bytes_per_second.to_ne_bytes().into()),
        (TCA_TBF_BURST, word(burst).into()),
    ]
    .map(|(kind, value)| TcOption::Other(DefaultNla::new(kind, value)))
    .into()
}
