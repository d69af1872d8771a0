//! Keeps the addresses that the engine hands out away from the fixed ones. It gives the lowest free address to whoever
//! starts first, and knows nothing of a container that has yet to start.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// A range of fewer than 16 addresses would run out sooner than it would help.
const LEAST_BITS: u32 = 4;

/// The largest block of `subnet` without any of `fixed`, and the gateway that the subnet would have without a range.
pub(crate) fn free_range(subnet: &str, fixed: &BTreeSet<IpAddr>) -> Option<(String, String)> {
    let (start, prefix) = subnet.split_once('/')?;
    let start: IpAddr = start.parse().ok()?;
    let width = if start.is_ipv4() { 32 } else { 128_u32 };
    let bits = width.checked_sub(prefix.parse().ok()?).filter(|bits| *bits < 128)?;
    let number = |address: &IpAddr| match address {
        IpAddr::V4(address) => u128::from(address.to_bits()),
        IpAddr::V6(address) => address.to_bits(),
    };
    let address = |number: u128| match start {
        IpAddr::V4(_) => IpAddr::from(Ipv4Addr::from_bits(number as u32)),
        IpAddr::V6(_) => IpAddr::from(Ipv6Addr::from_bits(number)),
    };
    let base = number(&start) >> bits << bits;
    let same_family = fixed.iter().filter(|it| it.is_ipv4() == start.is_ipv4()).map(number);
    let taken = Vec::from_iter(same_family.filter(|it| it >> bits == base >> bits));
    if taken.is_empty() {
        return None;
    }
    (LEAST_BITS..bits).rev().find_map(|size| {
        let blocks = (0..1_u128 << (bits - size)).take(taken.len() + 1).map(|index| base + (index << size));
        let mut free = blocks.filter(|block| taken.iter().all(|it| it >> size != block >> size));
        Some((format!("{}/{}", address(free.next()?), width - size), address(base + 1).to_string()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn range(subnet: &str, fixed: &[&str]) -> Option<String> {
        free_range(subnet, &fixed.iter().map(|it| it.parse().unwrap()).collect())
            .map(|(range, gateway)| format!("{range} {gateway}"))
    }

    #[test]
    fn the_largest_block_without_a_fixed_address_is_taken() {
        assert_eq!(range("10.0.0.0/24", &["10.0.0.2"]).unwrap(), "10.0.0.128/25 10.0.0.1");
        assert_eq!(range("10.0.0.0/24", &["10.0.0.2", "10.0.0.200"]).unwrap(), "10.0.0.64/26 10.0.0.1");
        assert_eq!(range("fd00::/64", &["fd00::2", "10.0.0.2"]).unwrap(), "fd00::8000:0:0:0/65 fd00::1");
        assert_eq!(range("10.0.0.0/24", &["10.0.1.2"]), None);
        assert_eq!(range("10.0.0.0/28", &["10.0.0.2"]), None);
    }
}
