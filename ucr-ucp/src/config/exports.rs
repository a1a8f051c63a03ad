//! The C functions on a `ucp_config_t`.

use std::ffi::{CStr, OsStr, c_char, c_uint};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::known::{self, Effect};
use super::{Settings, log};
use crate::abi::{UCS_ERR_INVALID_PARAM, UCS_OK, ucs_status_t};
use crate::boundary::{given, guard, not_null};
use crate::status::{Failure, Outcome};

const UCS_CONFIG_PRINT_CONFIG: c_uint = 1 << 0;
const UCS_CONFIG_PRINT_HEADER: c_uint = 1 << 1;
const UCS_CONFIG_PRINT_DOC: c_uint = 1 << 2;
const UCS_CONFIG_PRINT_COMMENT_DEFAULT: c_uint = 1 << 4;

/// # Safety
///
/// `text` is a C string or null.
unsafe fn string<'a>(text: *const c_char) -> Option<&'a OsStr> {
    // SAFETY: the caller vouches for it.
    (!text.is_null()).then(|| OsStr::from_bytes(unsafe { CStr::from_ptr(text) }.to_bytes()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_config_read(
    client: *const c_char,
    file: *const c_char,
    config: Option<&mut MaybeUninit<Box<Settings>>>,
) -> ucs_status_t {
    guard(|| {
        // SAFETY: by the contract, each is a string or null.
        let (client, file) = unsafe { (string(client).unwrap_or_default(), string(file)) };
        let settings = super::read_for(&client.to_string_lossy(), file.map(Path::new))?;
        given(config, "config_p")?.write(Box::new(settings));
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_config_release(config: Option<Box<Settings>>) {
    drop(config);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_config_modify(
    config: Option<&mut Settings>,
    name: *const c_char,
    value: *const c_char,
) -> ucs_status_t {
    guard(|| {
        // SAFETY: by the contract, each is a string or null.
        let (name, value) =
            unsafe { (given(string(name), "name")?, given(string(value), "value")?) };
        given(config, "config")?.modify(&name.to_string_lossy(), &value.to_string_lossy())?;
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_config_print(
    config: Option<&Settings>,
    stream: *mut libc::FILE,
    title: *const c_char,
    flags: c_uint,
) {
    guard(|| {
        not_null(stream, "stream")?;
        // SAFETY: by the contract, it is a string or null.
        let title = unsafe { string(title) }.unwrap_or_default();
        let text = given(config, "config")?.listing(&title.to_string_lossy(), flags);
        // SAFETY: the stream is open by the contract, and `text` has that many bytes.
        unsafe { libc::fwrite(text.as_ptr().cast(), 1, text.len(), stream) };
        Ok(())
    });
}

impl Settings {
    fn modify(&mut self, name: &str, text: &str) -> Outcome<()> {
        if name == "LOG_FILE" {
            return Err(Failure::invalid("LOG_FILE cannot change once the log has started"));
        } else if known::find(name).is_none() {
            // Clients try the settings of later versions, and go on without them.
            tracing::info!("ucr knows no setting {name}");
            return Err(Failure(UCS_ERR_INVALID_PARAM));
        }
        self.assign(name, text, format!("{name}={text} from the program"))
            .map_err(Failure::invalid)?;
        if name == "LOG_LEVEL" {
            log::set_level(self.value(name).unwrap_or("WARN"));
        }
        Ok(())
    }

    /// UCXX parses this, and takes every line for `UCX_NAME=VALUE` when it asks for nothing else.
    fn listing(&self, title: &str, flags: c_uint) -> String {
        let mut listing = String::new();
        if flags & UCS_CONFIG_PRINT_HEADER != 0 {
            listing += &format!("#\n# {title}\n#\n");
        }
        let others = self.given.keys().filter(|name| known::all().all(|it| it.name != *name));
        let names = known::all().map(|known| -> &str { known.name }).chain(others.map(|it| &**it));
        for name in names.filter(|_| flags & UCS_CONFIG_PRINT_CONFIG != 0) {
            let Some(known) = known::find(name) else { continue };
            if flags & UCS_CONFIG_PRINT_DOC != 0 {
                listing += &match (known.effect, known.twin()) {
                    (Effect::Followed, _) => "\n# ucr follows this.\n".into(),
                    (_, Some(twin)) => format!("\n# This sets UCR_{twin}.\n"),
                    _ => "\n# This does not change what ucr does.\n".into(),
                };
            }
            let text = self.given.get(name).map(|given| &*given.text);
            if text.is_none() && flags & UCS_CONFIG_PRINT_COMMENT_DEFAULT != 0 {
                listing += "# ";
            }
            listing += &format!("UCX_{name}={}\n", text.unwrap_or(known.default));
        }
        listing
    }
}
