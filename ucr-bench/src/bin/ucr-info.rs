//! Shows devices, settings, and the lanes between processes.

fn main() -> std::process::ExitCode {
    ucr_bench::info()
}
