//! The typed calls. One list (`list`) gives each collective its blocking, owned and scoped form.

mod blocking;
mod list;
mod owned;
mod scope;

pub(crate) use self::list::each_collective;
pub use self::owned::Elements;
pub(crate) use self::owned::{input_of, output_of, start_owned};
pub use self::scope::GroupScope;

/// The [`Task`](super::Task) of a row of the list, from pointers to its buffers.
macro_rules! task {
    ($kind:ident ($($root:ident)?) ($($input:expr)?) ($output:expr) ($($counts:expr,)*) ($($operation:expr)?)) => {{
        use $crate::job::collective::{Collective, Draft};
        let mut task = Draft::new(Collective::$kind, $output);
        $(task.set_root($root);)?
        $(task.set_input($input);)?
        task.set_counts(&[$($counts),*]);
        $(task.set_operation($operation);)?
        task.finish()
    }};
}

pub(crate) use task;
