//! Other people's programs on ucr, unmodified. `.ci/clients` runs these, and those whose names
//! start with `full_` only with `--full`.

macro_rules! tests {
    ($($name:ident: $body:expr;)*) => {$(
        #[test]
        #[ignore = "needs the clients of tools/install-peers; .ci/clients runs it"]
        fn $name() {
            $body
        }
    )*};
}

mod hpcc;
mod lammps;
mod mpi4py;
mod nixl;
mod oshmem;
mod perftest;
mod sandbox;
mod traffic;
mod ucxx;
