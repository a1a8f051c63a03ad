//! What reaches standard error in an application, with a subscriber and without one.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::fs::{OFlags, fcntl_setfl};
use rustix::process::{Resource, Rlimit, setrlimit};
use tracing::{Event, Level, Metadata, span};
use ucr::{Config, Context, Job};
use ucr_testkit::{Rank, Ranks};

/// One rank, each of whose contexts has one warning to give.
fn with_a_mistyped_setting() -> Ranks {
    Ranks::new(1).env("UCR_TSL", "tcp")
}

const WARNING: &str = "UCR_TSL is not a setting; did you mean UCR_TLS?";

fn make_context() {
    Context::new().unwrap();
}

/// Runs `work` with `stream` as standard error.
fn redirected(stream: impl AsFd, work: impl FnOnce()) {
    let before = io::stderr().as_fd().try_clone_to_owned().unwrap();
    // SAFETY: descriptor 2 stays open, and only what it leads to changes.
    let point_at = |target: i32| assert_eq!(unsafe { libc::dup2(target, 2) }, 2);
    point_at(stream.as_fd().as_raw_fd());
    work();
    point_at(before.as_raw_fd());
}

/// The lines that `work` writes to standard error.
fn written(rank: &Rank, work: impl FnOnce()) -> Vec<String> {
    let path = rank.directory().join(format!("stderr-{}", rank.index()));
    redirected(File::create(&path).unwrap(), work);
    fs::read_to_string(path).unwrap().lines().map(Into::into).collect()
}

fn process_name() -> String {
    format!("{}:{}", rustix::system::uname().nodename().to_string_lossy(), std::process::id())
}

/// Counts warnings and errors.
struct Counting;

static COUNTED: AtomicUsize = AtomicUsize::new(0);

impl tracing::Subscriber for Counting {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        *metadata.level() <= Level::WARN
    }
    fn event(&self, _: &Event<'_>) {
        COUNTED.fetch_add(1, Ordering::Relaxed);
    }
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

#[test]
fn warnings_go_to_standard_error_until_the_application_installs_a_subscriber() {
    with_a_mistyped_setting().run(|rank| {
        let expected = format!("ucr WARN [{}] {WARNING}", process_name());
        assert_eq!(written(rank, make_context), [expected]);
        tracing::subscriber::set_global_default(Counting).unwrap();
        assert_eq!(written(rank, make_context), [""; 0]);
        assert_eq!(COUNTED.load(Ordering::Relaxed), 1);
    });
}

#[test]
fn a_chosen_level_governs_standard_error_and_takes_nothing_from_a_subscriber() {
    with_a_mistyped_setting().env("UCR_LOG_LEVEL", " Warn").run(|rank| {
        tracing::subscriber::set_global_default(Counting).unwrap();
        assert_eq!(written(rank, make_context).len(), 1);
        let quiet = Config::from_env().unwrap().set("LOG_LEVEL", "error").unwrap();
        assert_eq!(written(rank, || _ = Context::with_config(quiet).unwrap()), [""; 0]);
        assert_eq!(COUNTED.load(Ordering::Relaxed), 2);
    });
}

#[test]
fn every_line_of_a_job_names_its_rank() {
    Ranks::new(2).job().env("UCR_LOG_LEVEL", "info").run(|rank| {
        let lines = written(rank, || Job::from_env().unwrap().barrier().unwrap());
        let heading = format!("[{} rank {}] ", process_name(), rank.index());
        let joined = lines.iter().position(|line| line.contains("joined as rank")).unwrap();
        assert!(lines[joined].starts_with("ucr INFO ["), "{lines:#?}");
        assert!(lines[joined..].iter().all(|line| line.contains(&heading)), "{lines:#?}");
        assert!(lines.iter().any(|line| line.contains("message lane: ")), "{lines:#?}");
    });
}

#[test]
fn an_event_that_a_pipe_would_not_take_in_one_piece_is_cut_short() {
    Ranks::new(1).env("UCR_NET_DEVICES", &"é".repeat(5000)).run(|rank| {
        let lines = written(rank, make_context);
        assert!(matches!(&lines[..], [only] if (4000..4096).contains(&only.len())), "{lines:?}");
    });
}

#[test]
fn a_standard_error_that_takes_nothing_neither_kills_nor_holds_up_the_process() {
    with_a_mistyped_setting().run(|rank| {
        // SAFETY: no handler is installed. Programs in other languages start with this action.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        let without_reader = io::pipe().unwrap().1;
        redirected(without_reader, make_context);
        redirected(File::create("/dev/full").unwrap(), make_context);

        let (mut reader, mut writer) = io::pipe().unwrap();
        fcntl_setfl(&writer, OFlags::NONBLOCK).unwrap();
        let held: usize = std::iter::from_fn(|| writer.write(&[0; 4096]).ok()).sum();
        fcntl_setfl(&writer, OFlags::empty()).unwrap();
        redirected(&writer, make_context);
        // The log goes on once the reader has caught up.
        reader.read_exact(&mut vec![0; held]).unwrap();
        redirected(writer, make_context);
        assert_eq!(io::read_to_string(reader).unwrap().matches(WARNING).count(), 1);

        let limit_files = |current| setrlimit(Resource::Fsize, Rlimit { current, maximum: None });
        limit_files(Some(0)).unwrap();
        let lines = written(rank, make_context);
        limit_files(None).unwrap();
        assert_eq!(lines, [""; 0]);
    });
}

#[test]
fn a_file_that_takes_the_number_of_a_closed_standard_error_gets_no_lines() {
    with_a_mistyped_setting().run(|rank| {
        let path = rank.directory().join("data");
        redirected(io::stderr(), || {
            // SAFETY: `redirected` opens it again, and nothing here owns it.
            unsafe { libc::close(2) };
            make_context();
            let file = File::create(&path).unwrap();
            assert_eq!(file.as_raw_fd(), 2);
            make_context();
        });
        assert_eq!(fs::read_to_string(path).unwrap(), "");
    });
}

#[test]
fn a_setting_of_ucx_gets_its_advice_once_in_a_process() {
    Ranks::new(1).env("UCX_TLS", "tcp").env("UCX_NET_DEVICES", "lo").run(|rank| {
        let lines = written(rank, || (0..3).for_each(|_| make_context()));
        // The test kit sets `UCR_NET_DEVICES`, so that needs no advice.
        let advice = "; set UCR_TLS instead of UCX_TLS";
        assert!(matches!(&lines[..], [only] if only.ends_with(advice)), "{lines:?}");
    });
}
