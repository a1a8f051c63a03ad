//! Measures latency, bandwidth and message rate.

fn main() -> std::process::ExitCode {
    ucr_bench::bench()
}
