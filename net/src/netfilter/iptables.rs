//! Empty chains in the tables that `iptables-nft` shares among programs.

use std::io;

use super::transaction::{commit, exists, in_table};
use super::uapi::NFTA_CHAIN_NAME;

const FAMILIES: [libc::c_int; 2] = [libc::NFPROTO_IPV4, libc::NFPROTO_IPV6];

/// Makes an empty chain in the IPv4 and IPv6 tables called `table`, as `iptables-nft -N` does. It blocks.
pub fn ensure_chain(table: &str, chain: &str) -> io::Result<()> {
    let chain = in_table(table).text(NFTA_CHAIN_NAME, chain);
    for family in FAMILIES {
        if !exists(libc::NFT_MSG_GETCHAIN, family, &chain)? {
            commit(family, &[(libc::NFT_MSG_NEWTABLE, in_table(table)), (libc::NFT_MSG_NEWCHAIN, chain.clone())])?;
        }
    }
    Ok(())
}

/// Undoes [`ensure_chain`]. The tables stay, since others share them. It blocks.
pub fn remove_chain(table: &str, chain: &str) -> io::Result<()> {
    let chain = in_table(table).text(NFTA_CHAIN_NAME, chain);
    for family in FAMILIES {
        // A kernel that cannot be asked has no such chain.
        if exists(libc::NFT_MSG_GETCHAIN, family, &chain).unwrap_or(false) {
            commit(family, &[(libc::NFT_MSG_DELCHAIN, chain.clone())])?;
        }
    }
    Ok(())
}
