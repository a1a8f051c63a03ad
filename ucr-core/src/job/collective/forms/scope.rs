//! The nonblocking collectives that borrow their buffers.

use std::fmt;
use std::marker::PhantomData;

use super::{each_collective, task};
use crate::job::collective::Task;
use crate::job::collective::queue::{Pinned, Turn};
use crate::{Group, Plain, Reduce, Request};

/// Lends borrowed memory to a group's nonblocking collectives, as [`Scope`](crate::Scope) lends it to
/// messages.
///
/// Its end waits for them, whether their requests were dropped or forgotten. If the closure panics
/// while one is running, the group's collectives end instead, for all of its ranks.
///
/// ```
/// # use ucr_core as ucr;
/// let job = ucr::Job::from_env()?;
/// let mut gradients = [0.5_f32; 8];
/// let (ready, pending) = gradients.split_at_mut(4);
/// job.scope(|scope| {
///     let reduction = scope.iallreduce_in_place(ready, ucr::Sum);
///     for gradient in pending {
///         *gradient *= 2.0;
///         job.worker().progress()?;
///     }
///     reduction.wait().0
/// })?;
/// assert_eq!(gradients[0], 0.5 * job.size() as f32);
/// # Ok::<(), ucr::Error>(())
/// ```
pub struct GroupScope<'scope, 'env: 'scope> {
    group: &'scope Group,
    turn: &'scope Turn<'scope>,
    /// Both lifetimes are invariant, so that neither can shrink to admit a shorter borrow.
    lifetimes: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

impl Group {
    /// Runs `body` with a [`GroupScope`].
    #[inline]
    pub fn scope<'env, R>(
        &'env self,
        body: impl for<'scope> FnOnce(&'scope GroupScope<'scope, 'env>) -> R,
    ) -> R {
        let turn = Turn::new(&self.communicator);
        let result = body(&GroupScope { group: self, turn: &turn, lifetimes: PhantomData });
        turn.finish();
        result
    }
}

macro_rules! methods {
    ($(
        $(#[$_doc:meta])* $name:ident $start:ident $kind:ident
        ($($root:ident)?) ($($input:ident $input_type:ident)?) ($($sent:ident)?)
        $output:ident ($($counts:ident)?) ($($operation:ident)?);
    )*) => {$(
        #[doc = concat!("Starts [`Group::", stringify!($name), "`].")]
        #[allow(unused_parens)]
        pub fn $start<T: Plain>(
            &'scope self,
            $($root: usize,)?
            $($input: &'scope [T],)?
            $($sent: &[usize],)?
            $output: &'scope mut [T],
            $($counts: &[usize],)?
            $($operation: impl Reduce<T> + 'scope,)?
        ) -> Request<(), ($(methods!(@input $input_type),)? &'scope mut [T])> {
            // SAFETY: the buffers are references for the scope.
            unsafe {
                self.lend(($($input,)? $output), ($($operation)?), |($($input,)? $output), ($($operation)?)| {
                    task!($kind ($($root)?) ($(*$input)?) (*$output) ($($sent,)? $($counts,)?) ($($operation)?))
                })
            }
        }
    )*};
    (@input $_type:ident) => { &'scope [T] };
}

impl<'scope> GroupScope<'scope, '_> {
    /// # Safety
    /// `B` is made of references for `'scope`, and `describe` refers only to those and the operation.
    #[inline]
    unsafe fn lend<'a, B, R: 'scope>(
        &self,
        buffers: B,
        operation: R,
        describe: impl FnOnce(&mut B, &R) -> Task<'a>,
    ) -> Request<(), B> {
        // SAFETY: the scope's turn ends the call before `'scope` does, and `B` has no destructor.
        unsafe {
            self.group.worker().collective_request(buffers, |buffers| {
                let (operation, task) =
                    Pinned::new(operation, |operation| describe(buffers, operation));
                self.turn.submit(&task, operation)
            })
        }
    }

    /// Starts [`Group::barrier`]. The scope does not wait for it, since it borrows nothing.
    pub fn ibarrier(&self) -> Request<()> {
        self.group.ibarrier()
    }

    each_collective!(methods);
}

impl fmt::Debug for GroupScope<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("GroupScope").field(self.group).finish()
    }
}
