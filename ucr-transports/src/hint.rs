//! Telling the compiler which way a branch usually goes.

#[cold]
#[inline(always)]
fn seldom() {}

/// Returns `condition`, and has the code for when it holds laid out of line. A jump that is taken costs
/// as much as several instructions, and a small message's path has dozens of branches.
#[inline(always)]
pub fn unlikely(condition: bool) -> bool {
    if condition {
        seldom();
    }
    condition
}
