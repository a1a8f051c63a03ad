//! What a rank tells of itself. It is short, so that the launcher can carry it too.

use std::collections::BTreeMap;
use std::fs;

use serde::{Deserialize, Serialize};
use ucr::Context;

/// These are secret, or say how a rank finds its job rather than how it behaves.
const UNCOMPARED: [&str; 4] = ["UCR_TOKEN", "UCR_RANK", "UCR_SIZE", "UCR_ROOT"];

#[derive(Clone, Serialize, Deserialize)]
pub struct Profile {
    pub host: Option<String>,
    /// Its host is known to have no RDMA device.
    pub lacks_rdma: bool,
    /// Those that differ from their defaults.
    pub settings: BTreeMap<String, String>,
}

impl Profile {
    pub fn of(context: &Context) -> Self {
        let settings = context.config().settings().into_iter();
        let changed =
            settings.filter(|it| it.value != it.default && !UNCOMPARED.contains(&it.name));
        let devices = fs::read_dir("/sys/class/infiniband").into_iter().flatten();
        Self {
            host: context.facts().host_name.clone(),
            lacks_rdma: devices.count() == 0 && fs::exists("/sys/class/net").is_ok_and(|it| it),
            settings: changed.map(|it| (it.name.into(), it.value)).collect(),
        }
    }

    /// An array is shorter than an object, and reads back as the same struct.
    pub fn to_note(&self) -> Vec<u8> {
        serde_json::json!([self.host, self.lacks_rdma, self.settings]).to_string().into()
    }

    pub fn from_note(note: &[u8]) -> Option<Self> {
        serde_json::from_slice(note).ok()
    }
}
