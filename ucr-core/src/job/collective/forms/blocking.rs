//! The collectives that return when they have ended.

use super::{each_collective, task};
use crate::{Group, Job, Plain, Reduce, Result};

macro_rules! methods {
    ($(
        $(#[$doc:meta])* $name:ident $_start:ident $kind:ident
        ($($root:ident)?) ($($input:ident $_type:ident)?) ($($sent:ident)?)
        $output:ident ($($counts:ident)?) ($($operation:ident)?);
    )*) => {
        /// Returns when every rank has called it.
        ///
        /// # Errors
        /// See [`Group`](crate::Group#errors), for this and the other collectives.
        #[inline]
        pub fn barrier(&self) -> Result<()> {
            let task = task!(Barrier () () (&mut [0_u8; 0][..]) () ());
            // SAFETY: it has no memory.
            unsafe { self.communicator.run_blocking(&task) }
        }

        $(
            $(#[$doc])*
            #[inline]
            pub fn $name<T: Plain>(
                &self,
                $($root: usize,)?
                $($input: &[T],)?
                $($sent: &[usize],)?
                $output: &mut [T],
                $($counts: &[usize],)?
                $($operation: impl Reduce<T>,)?
            ) -> Result<()> {
                let task = task!(
                    $kind ($($root)?) ($($input)?) ($output) ($($sent,)? $($counts,)?) ($(&$operation)?)
                );
                // SAFETY: all that it refers to is borrowed for this call.
                unsafe { self.communicator.run_blocking(&task) }
            }
        )*
    };
}

/// # Blocking collectives
impl Group {
    each_collective!(methods);
}

/// # Blocking collectives
impl Job {
    each_collective!(methods);
}
