//! Finding, opening and querying devices.

use std::ffi::{CStr, c_char};
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Weak};
use std::{fs, io, slice};

use super::abi::*;
use super::events::Subscribers;
use super::fault::{Cause, Fault, check, created};
use super::library::Library;
use super::registry::Registry;
use crate::sys::foreign;

/// Owns one object of libibverbs.
pub struct Handle<T> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> i32,
}

// SAFETY: libibverbs ties no object to a thread, so any thread may use or destroy it.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: a shared handle gives out fields that never change, and a pointer for calls into
// libibverbs, which are thread-safe. So one thread may deregister memory while another posts work
// in the same protection domain.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// Takes the result of `call`.
    ///
    /// # Safety
    /// `object` is null or a new object that `destroy` ends, and the handle is dropped before
    /// those of the objects that it was made from.
    pub unsafe fn new(
        call: &str,
        object: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> i32,
    ) -> Result<Self, Fault> {
        Ok(Self { object: created(call, object)?, destroy })
    }

    pub fn as_ptr(&self) -> *mut T {
        self.object.as_ptr()
    }

    /// The fields that libibverbs fills when it makes the object.
    pub fn fields(&self) -> &T {
        // SAFETY: the object is alive, and the fields that `abi` declares do not change.
        unsafe { self.object.as_ref() }
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        // SAFETY: `new` was promised this. It fails only after the kernel has taken the device
        // away, and the object with it.
        unsafe { (self.destroy)(self.as_ptr()) };
    }
}

/// The text of a C string from libibverbs.
///
/// # Safety
/// `text` points to a terminated string.
pub unsafe fn text(text: *const c_char) -> String {
    // SAFETY: the caller promises it.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

/// The devices for which libibverbs has a provider.
pub struct DeviceList {
    library: &'static Library,
    list: NonNull<*mut ibv_device>,
    len: usize,
}

impl DeviceList {
    pub fn new(library: &'static Library) -> Result<Self, Fault> {
        let mut len = 0;
        // SAFETY: it writes one integer.
        let list =
            || created("ibv_get_device_list", unsafe { (library.ibv_get_device_list)(&mut len) });
        let list = foreign::call(list).map_err(|fault| match fault.cause {
            Cause::Unsupported => {
                Fault::new(Cause::NoKernelSupport, "the kernel offers no RDMA to user space")
            }
            _ => fault,
        })?;
        Ok(Self { library, list, len: len as usize })
    }

    fn devices(&self) -> impl Iterator<Item = (String, *mut ibv_device)> {
        // SAFETY: the list holds `len` devices with terminated names until it is freed.
        unsafe {
            let devices = slice::from_raw_parts(self.list.as_ptr(), self.len);
            devices.iter().map(|&device| (text((*device).name.as_ptr()), device))
        }
    }

    pub fn names(&self) -> impl Iterator<Item = String> {
        self.devices().map(|(name, _)| name)
    }

    pub fn open(&self, name: &str, registry: &Arc<Registry>) -> Result<Arc<Device>, Fault> {
        static SERIALS: AtomicU32 = AtomicU32::new(0);
        let Some((_, device)) = self.devices().find(|(listed, _)| listed == name) else {
            return Err(why_unlisted(name));
        };
        let library = self.library;
        // SAFETY: the list keeps the device alive, and its strings are terminated.
        let (node, sysfs, transport) = unsafe {
            let device = &*device;
            (
                text(device.dev_name.as_ptr()),
                text(device.ibdev_path.as_ptr()),
                device.transport_type,
            )
        };
        // libibverbs would wait for seconds for a missing node to appear.
        let node = check_node(&node)?;
        if transport == IBV_TRANSPORT_IWARP {
            let reason = "iWARP has no ud, and connects rc only through rdma_cm";
            return Err(Fault::new(Cause::Unsupported, reason));
        }
        let mut limits = ibv_device_attr::default();
        // SAFETY: each call gets live objects, and `Device` drops the domain before the context.
        let (context, domain) = foreign::call(|| unsafe {
            let context = (library.ibv_open_device)(device);
            let context = Handle::new("ibv_open_device", context, library.ibv_close_device)?;
            check("ibv_query_device", (library.ibv_query_device)(context.as_ptr(), &mut limits))?;
            let domain = (library.ibv_alloc_pd)(context.as_ptr());
            let domain = Handle::new("ibv_alloc_pd", domain, library.ibv_dealloc_pd)?;
            Ok::<_, Fault>((context, domain))
        })?;
        let device = Device {
            library,
            domain,
            context,
            limits,
            serial: SERIALS.fetch_add(1, Ordering::Relaxed),
            relaxed_ordering: registry.relaxed_ordering,
            subscribers: Subscribers::default(),
            is_gone: AtomicBool::new(false),
            registry: Arc::downgrade(registry),
            sysfs: sysfs.into(),
            node,
        };
        rustix::io::ioctl_fionbio(device.events(), true).map_err(|e| Fault::of("ioctl", e))?;
        Ok(Arc::new(device))
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: the list is freed once. Open devices stay valid without it.
        unsafe { (self.library.ibv_free_device_list)(self.list.as_ptr()) }
    }
}

fn entries(directory: &str) -> impl Iterator<Item = String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().to_string_lossy().into_owned())
}

/// The devices that the kernel knows, whatever libibverbs makes of them.
pub fn kernel_devices() -> impl Iterator<Item = String> {
    entries("/sys/class/infiniband")
}

fn check_node(node: &str) -> Result<PathBuf, Fault> {
    let path = Path::new("/dev/infiniband").join(node);
    let _held = foreign::StandardNumbers::hold();
    let Err(error) = fs::File::options().read(true).write(true).open(&path) else {
        return Ok(path);
    };
    let path = path.display();
    Err(match error.kind() {
        io::ErrorKind::NotFound => Fault::new(
            Cause::NoDeviceNode,
            format!("the device is in sysfs, but {path} is missing"),
        ),
        _ => Fault::of(&format!("opening {path}"), error),
    })
}

fn gone() -> Fault {
    Fault::new(Cause::NoDevice, "the device is gone")
}

fn why_unlisted(name: &str) -> Fault {
    const NODES: &str = "/sys/class/infiniband_verbs";
    if !kernel_devices().any(|device| device == name) {
        return gone();
    }
    let serves = |node: &String| {
        fs::read_to_string(format!("{NODES}/{node}/ibdev")).is_ok_and(|ibdev| ibdev.trim() == name)
    };
    match entries(NODES).find(serves).map(|node| check_node(&node)) {
        None => Fault::new(Cause::NoKernelSupport, "the kernel offers no verbs for the device"),
        Some(Err(fault)) => fault,
        Some(Ok(_)) => Fault::new(Cause::NoProvider, "libibverbs has no provider for the device"),
    }
}

/// An open device with its protection domain, which all workers of a context share.
///
/// Its atomics order nothing, so they are relaxed.
pub struct Device {
    pub library: &'static Library,
    pub domain: Handle<ibv_pd>,
    pub context: Handle<ibv_context>,
    pub limits: ibv_device_attr,
    /// Tells this opening from all others in the process.
    pub serial: u32,
    pub relaxed_ordering: bool,
    pub subscribers: Subscribers,
    is_gone: AtomicBool,
    registry: Weak<Registry>,
    sysfs: PathBuf,
    node: PathBuf,
}

impl Device {
    /// One of the device's attributes in sysfs.
    pub fn attribute(&self, path: &str) -> io::Result<String> {
        Ok(fs::read_to_string(self.sysfs.join(path))?.trim().to_owned())
    }

    pub fn is_gone(&self) -> bool {
        self.is_gone.load(Ordering::Relaxed)
    }

    /// Drops the kept registrations, since the kernel may wait for the last user of a removed device.
    pub fn note_gone(&self) {
        if !self.is_gone.swap(true, Ordering::Relaxed) {
            self.registry.upgrade().inspect(|it| _ = it.release(|kept| kept.is_on(self)));
        }
    }

    /// Makes something that locks memory, for which kept registrations make way.
    pub fn locking<T>(&self, mut make: impl FnMut() -> Result<T, Fault>) -> Result<T, Fault> {
        let makes_room = || self.registry.upgrade().is_some_and(|it| it.release(|_| true));
        match make() {
            Err(Fault { cause: Cause::MemlockLimit, .. }) if makes_room() => make(),
            result => result,
        }
    }

    pub fn is_soft_roce(&self) -> bool {
        matches!((self.limits.vendor_id, self.limits.vendor_part_id), (0 | 0xff_ffff, 0))
    }

    /// The attributes of a port that is active.
    pub fn active_port(&self, port: u8) -> Result<ibv_port_attr, Fault> {
        // A device that is being deleted can answer every query until its last user closes it.
        if self.is_gone() || !self.node.exists() {
            return Err(gone());
        }
        let mut attributes = ibv_port_attr::default();
        // SAFETY: the context is alive, and the structure is larger than any library's.
        check("ibv_query_port", unsafe {
            (self.library.ibv_query_port)(self.context.as_ptr(), port, &mut attributes)
        })?;
        if attributes.state != IBV_PORT_ACTIVE {
            return Err(Fault::new(Cause::PortDown, "the port is down"));
        }
        Ok(attributes)
    }

    /// An entry of a port's GID table, unless it is a hole.
    pub fn gid(&self, port: u8, index: u8) -> Option<u128> {
        let mut gid = ibv_gid::default();
        // SAFETY: the context is alive, and it writes one GID.
        let result = unsafe {
            (self.library.ibv_query_gid)(self.context.as_ptr(), port, index.into(), &mut gid)
        };
        let [prefix, interface] = gid.map(|half| u128::from(u64::from_be(half)));
        (result == 0 && interface != 0).then_some(prefix << 64 | interface)
    }

    /// An entry of a port's P_Key table, or 0.
    pub fn pkey(&self, port: u8, index: u16) -> u16 {
        let mut pkey = 0;
        // SAFETY: the context is alive, and it writes one P_Key or nothing.
        unsafe {
            (self.library.ibv_query_pkey)(self.context.as_ptr(), port, index.into(), &mut pkey)
        };
        u16::from_be(pkey)
    }

    /// Why a request failed.
    #[cold]
    pub fn failure(&self, completion: &ibv_wc) -> Fault {
        // SAFETY: it returns a static string for any number.
        let status = unsafe { text((self.library.ibv_wc_status_str)(completion.status)) };
        let vendor = completion.vendor_err;
        let reason = format!("a request ended with \"{status}\" (vendor error {vendor:#x})");
        Fault::new(Cause::Failed, reason)
    }

    /// Readable while the device has events.
    pub fn events(&self) -> BorrowedFd<'_> {
        // SAFETY: the context keeps it open.
        unsafe { BorrowedFd::borrow_raw(self.context.fields().async_fd) }
    }
}
