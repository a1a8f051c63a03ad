//! Peers that have to be on one lane, for a figure to mean what it says.

use ucr::{Context, Endpoint, Lane};

use crate::exit::{Code, Failure, Result};

/// A context with the settings of `like`, whose workers can send messages only over `lane`.
pub fn context_for(lane: Lane, like: &Context) -> ucr::Result<Context> {
    let lanes = if lane == Lane::Mm { "sm" } else { lane.name() };
    // A range that was sized for the ranks has no ports for further workers.
    Context::with_config(like.config().clone().set("TLS", lanes)?.set("TCP_PORT_RANGE", "0")?)
}

/// Fails unless the endpoint works and its messages go over `lane`.
pub fn require(lane: Lane, endpoint: &Endpoint) -> Result<()> {
    endpoint.status()?;
    let lanes = endpoint.lanes();
    if lanes.message == Some(lane) {
        return Ok(());
    }
    let actual = lanes.message.map_or("no lane", Lane::name);
    let mut message = format!("a peer must be on {}, but is on {actual}", lane.name());
    if let Some(refusal) = lanes.refusals.iter().find(|refusal| refusal.lane == lane) {
        message += &format!(": {refusal}");
    }
    Err(Failure::new(Code::Failed, message))
}
