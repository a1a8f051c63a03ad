//! The rate of the processor's counter, which clients read with code from UCX's headers.

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{__cpuid, _rdtsc};
    use std::sync::LazyLock;
    use std::sync::atomic::{AtomicU32, Ordering};
    use std::time::{Duration, Instant};

    const UCS_NO: u32 = 0;
    const UCS_YES: u32 = 1;
    const UCS_TRY: u32 = 2;

    /// A reading is off by some 30 ns, so the rate is right to a few parts in a million.
    const MEASURED_FOR: Duration = Duration::from_millis(10);

    /// Without the counter, clients call `gettimeofday`.
    const MICROSECONDS_PER_SECOND: f64 = 1e6;

    /// Whether clients are to read the counter. While it is `UCS_TRY`, they first ask for a decision.
    #[unsafe(no_mangle)]
    static ucs_arch_x86_enable_rdtsc: AtomicU32 = AtomicU32::new(UCS_TRY);

    static TICKS_PER_SECOND: LazyLock<Option<f64>> = LazyLock::new(|| {
        is_invariant().then(|| {
            let (start, first) = reading();
            std::thread::sleep(MEASURED_FOR);
            let (end, last) = reading();
            last.wrapping_sub(first) as f64 / (end - start).as_secs_f64()
        })
    });

    /// Whether the counter keeps its rate when the processor changes its own.
    fn is_invariant() -> bool {
        const POWER_MANAGEMENT: u32 = 0x8000_0007;
        __cpuid(0x8000_0000).eax >= POWER_MANAGEMENT && __cpuid(POWER_MANAGEMENT).edx & 1 << 8 != 0
    }

    /// The time and the counter at one moment: the tightest of some tries, as one may be preempted.
    fn reading() -> (Instant, u64) {
        let once = || {
            // SAFETY: every x86-64 processor has the instruction.
            let (before, now, after) = unsafe { (_rdtsc(), Instant::now(), _rdtsc()) };
            (after.wrapping_sub(before), now, before)
        };
        let (_, now, ticks) = (0..8).fold(once(), |best, _| best.min(once()));
        (now, ticks)
    }

    #[unsafe(no_mangle)]
    extern "C" fn ucs_x86_init_tsc_freq() {
        let usable = if TICKS_PER_SECOND.is_some() { UCS_YES } else { UCS_NO };
        // Relaxed is enough, since the rate has its own lock.
        ucs_arch_x86_enable_rdtsc.store(usable, Ordering::Relaxed);
    }

    #[unsafe(no_mangle)]
    extern "C" fn ucs_get_cpu_clocks_per_sec() -> f64 {
        TICKS_PER_SECOND.unwrap_or(MICROSECONDS_PER_SECOND)
    }
}

#[cfg(target_arch = "aarch64")]
#[unsafe(no_mangle)]
extern "C" fn ucs_get_cpu_clocks_per_sec() -> f64 {
    let rate: u64;
    // SAFETY: Linux lets every process read this register.
    unsafe { std::arch::asm!("mrs {}, cntfrq_el0", out(reg) rate, options(nomem, nostack)) };
    rate as f64
}
