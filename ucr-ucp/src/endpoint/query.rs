//! What an endpoint tells of itself.

use std::ffi::{CStr, c_uint};

use ucr::{Lane, Lanes};

use super::Endpoint;
use crate::abi::*;
use crate::boundary::{given, guard, not_null};
use crate::status::{Failure, Outcome};
use crate::{sockaddr, text};

impl Endpoint {
    /// Lanes are chosen by trying them, so this connects first. It does not wait for a listener's
    /// program, which may be this thread.
    fn lanes(&self) -> Outcome<Lanes> {
        let connected = self.engine.connected();
        if self.sockets.get().is_some() && !connected.is_done() {
            return Err(Failure::new(UCS_ERR_NOT_CONNECTED, "the endpoint is still connecting"));
        }
        let connected = self.worker.hushed(|| connected.wait().0);
        connected.map_err(|error| self.link.failure(error))?;
        Ok(self.engine.lanes())
    }
}

/// A lane's name and kind of device, and the order of its latency in seconds and its bytes a second.
fn facts(lane: Lane) -> (&'static CStr, &'static CStr, f64, f64) {
    match lane {
        Lane::Loopback => (c"self", c"memory", 1e-7, 1e10),
        Lane::Mm => (c"mm", c"memory", 2e-7, 1e10),
        Lane::Cma => (c"cma", c"memory", 1e-6, 1e10),
        Lane::Rc => (c"rc", c"network", 2e-6, 1e10),
        Lane::Ud => (c"ud", c"network", 2e-6, 3e9),
        _ => (c"tcp", c"network", 2e-5, 1e9),
    }
}

/// # Safety
/// The list has as many entries as it says, of the size that it says.
unsafe fn list_transports(lanes: Lanes, list: ucp_transports_t) -> Outcome<ucp_transports_t> {
    let bulk = lanes.bulk.into_iter().filter(|&lane| Some(lane) != lanes.message);
    let lanes: Vec<_> = lanes.message.into_iter().chain(bulk).take(list.num_entries as _).collect();
    for (index, (name, device, ..)) in lanes.iter().copied().map(facts).enumerate() {
        not_null(list.entries, "entries")?;
        let entry =
            ucp_transport_entry_t { transport_name: name.as_ptr(), device_name: device.as_ptr() };
        // SAFETY: passed on to the caller. An older caller's entries are shorter.
        unsafe {
            let place = list.entries.byte_add(index * list.entry_size).cast::<u8>();
            place.copy_from((&raw const entry).cast(), list.entry_size.min(size_of_val(&entry)));
        }
    }
    Ok(ucp_transports_t { num_entries: lanes.len() as c_uint, ..list })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_query(
    endpoint: Option<&Endpoint>,
    attr: *mut ucp_ep_attr_t,
) -> ucs_status_t {
    // SAFETY: by the contract, the struct has the fields of its mask.
    guard(|| unsafe {
        let endpoint = given(endpoint, "ep")?;
        let _locked = endpoint.worker.lock();
        let sockets = || endpoint.sockets.get().ok_or(Failure(UCS_ERR_NOT_CONNECTED));
        let local =
            || sockets()?.local.ok_or_else(|| Failure::unsupported("a client's own address"));
        answer!(attr,
            UCP_EP_ATTR_FIELD_NAME => name = endpoint.name.get(),
            UCP_EP_ATTR_FIELD_USER_DATA => user_data = endpoint.user_data.get(),
            UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR => local_sockaddr = sockaddr::export(local()?),
            UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR => remote_sockaddr = sockaddr::export(sockets()?.remote),
            UCP_EP_ATTR_FIELD_TRANSPORTS =>
                transports = list_transports(endpoint.lanes()?, (*attr).transports)?,
        );
        Ok(UCS_OK)
    })
}

/// An estimate from the kind of lane, good for comparing peers. Nothing is measured.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_evaluate_perf(
    endpoint: Option<&Endpoint>,
    param: *const ucp_ep_evaluate_perf_param_t,
    attr: *mut ucp_ep_evaluate_perf_attr_t,
) -> ucs_status_t {
    // SAFETY: by the contract, the structs have the fields of their masks.
    guard(|| unsafe {
        let endpoint = given(endpoint, "ep")?;
        let _locked = endpoint.worker.lock();
        not_null(param, "param")?;
        let size = field!(param, UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE, message_size);
        let size = given(size, "message_size")? as f64;
        let time = |(.., latency, bandwidth): (_, _, f64, f64)| latency + size / bandwidth;
        let best = endpoint.lanes()?.bulk.into_iter().map(facts).map(time).fold(f64::MAX, f64::min);
        answer!(attr, UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME => estimated_time = best,);
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_print_info(endpoint: Option<&Endpoint>, stream: *mut libc::FILE) {
    guard(|| {
        let endpoint = given(endpoint, "ep")?;
        let _locked = endpoint.worker.lock();
        // SAFETY: by the contract.
        unsafe { text::describe(stream, &format!("UCP endpoint on ucr\n{}", endpoint.lanes()?)) }
    });
}
