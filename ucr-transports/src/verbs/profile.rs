//! What an active port reports about itself.

use std::fs;
use std::net::IpAddr;
use std::sync::Arc;

use super::Settings;
use super::abi::*;
use super::address::{self, Addresses, Gid, GidKind, Marks};
use super::device::Device;
use super::fault::{Cause, Fault};
use super::objects::Destination;
use crate::sys::interfaces;

/// DSCP 26 with ECN, which RoCE fabrics commonly keep lossless. It is UCX's default too.
const ROCE_V2_CLASS: u8 = 106;
/// Each entry of a P_Key table costs the read of a file, and some drivers report 65,535 of them.
const MOST_PKEYS: u16 = 1024;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Profile {
    pub link_layer: u8,
    pub mtu: u32,
    pub max_message: u32,
    pub needs_header: bool,
    /// The traffic class for RoCE v2, unless a setting gives one.
    roce_v2_class: u8,
    pub addresses: Addresses,
}

impl Profile {
    pub fn read(device: &Arc<Device>, port: u8, settings: &Settings) -> Result<Self, Fault> {
        let attributes = device.active_port(port)?;
        let is_ethernet = attributes.link_layer == IBV_LINK_LAYER_ETHERNET;
        let works = |gid: Gid| {
            let to_itself = address::route(port, gid, (gid.value, 0), Marks::default());
            !is_ethernet || Destination::new(device, to_itself, 0).is_ok()
        };
        let gids = address::best_gids(gid_table(device, port, &attributes, settings), works);
        // Ethernet has no partitions.
        let entries = attributes.pkey_tbl_len.min(if is_ethernet { 1 } else { MOST_PKEYS });
        let pkeys =
            address::usable_pkeys((0..entries).map(|it| device.pkey(port, it)), settings.pkey);
        let class = device.attribute(&format!("tc/{port}/traffic_class"));
        let lacks = |cause, what: String| Err(Fault::new(cause, format!("the port has no {what}")));
        match (gids.is_empty(), settings.gid_index, pkeys.is_empty(), settings.pkey) {
            (true, Some(index), ..) => lacks(Cause::NoPath, format!("GID at index {index}")),
            (true, None, ..) => lacks(Cause::PortDown, "GID".into()),
            (_, _, true, Some(pkey)) => lacks(Cause::NoPath, format!("P_Key {pkey:#06x}")),
            (_, _, true, None) => lacks(Cause::PortDown, "P_Key".into()),
            _ => Ok(Self {
                link_layer: attributes.link_layer,
                mtu: 256 << attributes.active_mtu.saturating_sub(IBV_MTU_256).min(4),
                max_message: attributes.max_msg_sz,
                needs_header: attributes.flags & IBV_QPF_GRH_REQUIRED != 0,
                roce_v2_class: class.ok().and_then(|it| global_class(&it)).unwrap_or(ROCE_V2_CLASS),
                addresses: Addresses { lid: attributes.lid, gids, pkeys },
            }),
        }
    }

    /// The traffic class of packets from a GID of this kind.
    pub fn traffic_class(&self, kind: GidKind, settings: &Settings) -> u8 {
        settings.traffic_class.unwrap_or(if kind.is_roce_v2() { self.roce_v2_class } else { 0 })
    }

    /// Whether a link on this port outlives the change to `new`, provided that its GID does.
    pub fn differs_only_in_gids(&self, new: &Self) -> bool {
        let gids = new.addresses.gids.clone();
        let addresses = Addresses { gids, ..self.addresses.clone() };
        Self { addresses, roce_v2_class: new.roce_v2_class, ..*self } == *new
    }
}

/// The class that an administrator has set for a whole port, from the text of its file in sysfs.
pub fn global_class(text: &str) -> Option<u8> {
    text.strip_prefix("Global tclass=")?.split_whitespace().next()?.parse().ok()
}

fn gid_table(
    device: &Device,
    port: u8,
    attributes: &ibv_port_attr,
    settings: &Settings,
) -> Vec<Gid> {
    let own = interfaces::list().unwrap_or_default();
    let prefix_of = |value: u128| {
        own.iter().find_map(|it| match it.ip {
            IpAddr::V4(ip) => (ip.to_ipv6_mapped().to_bits() == value).then_some(96 + it.prefix),
            IpAddr::V6(ip) => (ip.to_bits() == value).then_some(it.prefix),
        })
    };
    let entry = |index: u8| {
        let value = device.gid(port, index)?;
        let kind = match attributes.link_layer {
            IBV_LINK_LAYER_INFINIBAND => GidKind::InfiniBand,
            IBV_LINK_LAYER_ETHERNET => {
                match device.attribute(&format!("ports/{port}/gid_attrs/types/{index}")) {
                    Ok(version) => GidKind::of_roce(value, version.contains("v2")),
                    // The entry belongs to another network namespace, or has just gone.
                    Err(error) if error.raw_os_error() == Some(libc::EINVAL) => return None,
                    Err(_) => GidKind::of_roce(value, true),
                }
            }
            _ => GidKind::Other,
        };
        Some(Gid { kind, index, value, prefix: prefix_of(value).unwrap_or(0) })
    };
    let wanted = |index: &u8| settings.gid_index.is_none_or(|only| only == u32::from(*index));
    (0..=u8::MAX).take(attributes.gid_tbl_len as usize).filter(wanted).filter_map(entry).collect()
}

/// How many cables share the traffic of a RoCE port: more than one if it lies on a bond that hashes.
pub fn cables(device: &Device, port: u8) -> u8 {
    let members = || {
        let interface = device.attribute(&format!("ports/{port}/gid_attrs/ndevs/0")).ok()?;
        let read =
            |file| fs::read_to_string(format!("/sys/class/net/{interface}/bonding/{file}")).ok();
        read("mode")
            .filter(|mode| mode.starts_with("802.3ad") || mode.starts_with("balance-xor"))?;
        u8::try_from(read("slaves")?.split_whitespace().count()).ok()
    };
    members().unwrap_or(1).max(1)
}
