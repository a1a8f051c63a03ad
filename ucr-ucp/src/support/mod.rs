//! What the MPIs import from UCX's other three libraries.

mod ucc;
mod ucm;
mod uct;
