//! The settings of UCX that ucr knows by name: how each is read, its default, and its effect.

use ucr::Config;

use super::grammar::{self as g, Reader};
use super::log;

#[derive(Clone, Copy)]
pub enum Effect {
    /// `translate` or `log` follows it.
    Followed,
    /// Its value becomes that of its counterpart among the `UCR_*` settings.
    Twin,
    /// Every value holds: it is a hint, a limit that ucr stays within, or about GPU memory.
    Moot,
    /// ucr cannot change, and behaves as these values ask.
    Fixed(&'static [&'static str]),
    /// It tunes something that ucr does in its own way, so only the default asks for nothing.
    Ignored,
}

use Effect::*;

#[derive(Clone, Copy)]
pub struct Known {
    pub name: &'static str,
    pub default: &'static str,
    pub read: Reader,
    pub effect: Effect,
}

const OFF: Effect = Fixed(&["n"]);
const NONE: Effect = Fixed(&["", "none", "n"]);

/// Settings of one kind, as `NAME=DEFAULT` between spaces. Of several twins, the last has its way.
const GROUPS: &[(Effect, Reader, &str)] = &[
    (Followed, g::word, "TLS=all PROTO_INFO=auto LOG_FILE="),
    (Followed, g::devices, "SHM_DEVICES=all"),
    (Followed, g::thresholds, "RNDV_THRESH=intra:auto,inter:auto"),
    (Followed, g::size, "RNDV_SEND_NBR_THRESH=256K"),
    (Followed, log::read_level, "LOG_LEVEL=WARN"),
    (Followed, g::switch, "WARN_UNUSED_ENV_VARS=y WARN_INVALID_CONFIG=y"),
    (Twin, g::devices, "NET_DEVICES=all"),
    (Twin, |text| Ok(text.into()), "TCP_PORT_RANGE=0"),
    (Twin, g::count, "IB_GID_INDEX=auto"),
    (Twin, |text| Ok(text.into()), "IB_PKEY=auto"),
    (Twin, g::count, "IB_TRAFFIC_CLASS=auto"),
    (Twin, g::count, "IB_SL=auto"),
    (Twin, g::word, "IB_PCI_RELAXED_ORDERING=auto"),
    (Twin, g::count, "MAX_RNDV_RAILS=2 MAX_RNDV_LANES=2"),
    (Twin, g::time, "RC_TIMEOUT=1s RC_VERBS_TIMEOUT=1s RC_MLX5_TIMEOUT=1s"),
    (Twin, g::size, "RCACHE_MAX_SIZE=1G"),
    (Followed, g::switch_or_try, "RCACHE_ENABLE=try"),
    (Twin, g::switch_or_try, "IB_FORK_INIT=try"),
    (Twin, g::count, "RC_MAX_NUM_EPS=256 RC_VERBS_MAX_NUM_EPS=256"),
    (Twin, g::time, "UD_TIMEOUT=30s UD_VERBS_TIMEOUT=30s"),
    (Moot, g::devices, "ACC_DEVICES=all"),
    (
        Moot,
        g::count,
        "NUM_EPS=auto NUM_PPN=auto MAX_EAGER_RAILS=1 MAX_RMA_RAILS=1 \
         MAX_HCA_PER_GPU=inf MAX_COMPONENT_MDS=16",
    ),
    (
        Moot,
        g::word,
        "MEMTYPE_CACHE=try MEMTYPE_COPY_ENABLE=y MEMTYPE_REG_WHOLE_ALLOC_TYPES=cuda \
         RNDV_FRAG_MEM_TYPE=host RNDV_FRAG_MEM_TYPES=host,cuda RNDV_PIPELINE_ERROR_HANDLING=n \
         IB_GPU_DIRECT_RDMA=try MEM_CUDA_HOOK_MODE=bistro UNIFIED_MODE=n ADDRESS_VERSION=v1 \
         PROTO_ENABLE=y USE_MT_MUTEX=n POSIX_USE_PROC_LINK=y CONFIG_DIR= \
         MM_ERROR_HANDLING=n POSIX_ERROR_HANDLING=n SYSV_ERROR_HANDLING=n",
    ),
    (NONE, g::word, "HANDLE_ERRORS=none ERROR_SIGNALS= DEBUG_SIGNO=0 MEM_MMAP_HOOK_MODE=none"),
    (
        OFF,
        g::word,
        "MEM_EVENTS=n MEM_MALLOC_HOOKS=n MEM_MALLOC_RELOC=n MEM_MMAP_RELOC=n VFS_ENABLE=n \
         MEM_DYNAMIC_MMAP_THRESH=n",
    ),
    (Fixed(&["y"]), g::switch, "TCP_NODELAY=y CM_REUSEADDR=y TCP_CM_REUSEADDR=y"),
    (Fixed(&["none", "auto"]), g::word, "RC_FENCE=auto"),
    (Fixed(&["tcp", "rdmacm,tcp,sockcm"]), g::word, "SOCKADDR_TLS_PRIORITY=tcp"),
    (Fixed(&["all", "memory"]), g::devices, "SELF_DEVICES=all"),
    (
        Ignored,
        g::size,
        "SEG_SIZE=8K BCOPY_THRESH=auto ZCOPY_THRESH=auto RNDV_THRESH_FALLBACK=inf TM_THRESH=1K \
         MIN_RNDV_CHUNK_SIZE=16K MIN_RMA_CHUNK_SIZE=8K RNDV_ALIGN_THRESH=64K",
    ),
    (Ignored, g::time, "KEEPALIVE_INTERVAL=20s"),
    (
        Ignored,
        g::word,
        "RNDV_SCHEME=auto ATOMIC_MODE=guess FENCE_MODE=auto ADAPTIVE_PROGRESS=y PROTOS=all \
         FLUSH_WORKER_EPS=y CM_USE_ALL_DEVICES=y LISTENER_BACKLOG=auto ADDRESS_DEBUG_INFO=n",
    ),
];

/// The first words of UCX's other settings, none of which has an effect.
const FAMILIES: &str = "ALLOC ASYNC BCOPY CM CMA CONNECT DC DYNAMIC GGA GVA IB KEEPALIVE KNEM LOG \
    MAX MEM MEMTRACK MM MODULE MODULES MULTI POSIX PREFER PROFILE PROTO RC RCACHE RDMA REG RESOLVE \
    RKEY RMA RNDV RX SA SELF SM SRD STATS SYSV TCP TM UD VFS WIREUP XPMEM";

const GPU_FAMILIES: [&str; 6] = ["CUDA_", "GDR_COPY_", "ROCM_", "ZE_", "RC_GDA_", "IB_GDA_"];

pub fn all() -> impl Iterator<Item = Known> {
    GROUPS.iter().flat_map(|&(effect, read, settings)| {
        let pairs = settings.split_whitespace().filter_map(|setting| setting.split_once('='));
        pairs.map(move |(name, default)| Known { name, default, read, effect })
    })
}

/// A setting of the table, or one that stands for a family.
pub fn find(name: &str) -> Option<Known> {
    all().find(|known| known.name == name).or_else(|| {
        let effect = if GPU_FAMILIES.iter().any(|family| name.starts_with(family)) {
            Moot
        } else {
            FAMILIES.split_whitespace().find(|&family| name.split('_').next() == Some(family))?;
            Fixed(&["auto", "try"])
        };
        Some(Known { name: "", default: "", read: g::word, effect })
    })
}

impl Known {
    /// The `UCR_*` setting that takes its value, without the prefix.
    pub fn twin(&self) -> Option<&'static str> {
        let twin = Config::counterpart_of(self.name).filter(|_| matches!(self.effect, Twin));
        twin?.strip_prefix("UCR_")
    }

    pub fn is_default(&self, value: &str) -> bool {
        (self.read)(self.default).is_ok_and(|default| default == value)
    }

    /// Whether ucr, unchanged, does what the value asks.
    pub fn holds_at(&self, value: &str) -> bool {
        match self.effect {
            Followed | Twin => false,
            Moot => true,
            Fixed(values) => values.contains(&value),
            Ignored => self.is_default(value),
        }
    }
}
