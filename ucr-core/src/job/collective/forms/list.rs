//! Every collective that has data, with its documentation and its parameters.

/// Gives the list to a macro. A row has the blocking and the nonblocking name, the kind, and then the
/// parameters in their order: root, input with its type, its counts, output, its counts, operation.
macro_rules! each_collective {
    ($then:ident) => {
        $then! {
            /// Copies `root`'s `data` into every other rank's.
            broadcast ibroadcast Broadcast (root) () () data () ();

            /// Like [`allreduce`](Self::allreduce), with the same bits, but only `root` gets the result,
            /// or an [`Overflow`](crate::ErrorKind::Overflow). The other ranks' `output` is not used, and
            /// may be empty.
            reduce ireduce Reduce (root) (input I) () output () (operation);

            /// A [`reduce`](Self::reduce) whose result replaces `root`'s `data`. The other ranks' is only read.
            reduce_in_place ireduce_in_place Reduce (root) () () data () (operation);

            /// Combines all ranks' `input` element by element, into every rank's `output`.
            ///
            /// Operands stay in rank order, and their grouping depends on the number of ranks alone. So
            /// every rank gets the same floating-point bits, whatever the lanes, the nodes or the length.
            ///
            /// If an integer [`Sum`](crate::Sum) or [`Product`](crate::Product) overflows, even in a partial
            /// result, every rank gets [`Overflow`](crate::ErrorKind::Overflow), and the collectives go on
            /// working.
            allreduce iallreduce Allreduce () (input I) () output () (operation);

            /// An [`allreduce`](Self::allreduce) whose result replaces `data`.
            allreduce_in_place iallreduce_in_place Allreduce () () () data () (operation);

            /// Combines all ranks' `input` as [`allreduce`](Self::allreduce) does, and gives each rank one
            /// part of the result. Rank `r`'s has `counts[r]` elements. All ranks pass the same counts.
            reduce_scatter ireduce_scatter ReduceScatter () (input I) () output (counts) (operation);

            /// A [`reduce_scatter`](Self::reduce_scatter) whose result replaces this rank's part of `data`.
            /// The other parts stay as they are.
            reduce_scatter_in_place ireduce_scatter_in_place ReduceScatter () () () data (counts) (operation);

            /// Gives rank `r` the combination of the `input` of ranks 0 to `r`, element by element.
            scan iscan Scan () (input I) () output () (operation);

            /// A [`scan`](Self::scan) whose result replaces `data`.
            scan_in_place iscan_in_place Scan () () () data () (operation);

            /// Gives rank `r` the combination of the `input` of the ranks below it. Rank 0's `output` stays
            /// as it is, so fill it beforehand with what nothing combines to, such as zeros for a sum.
            exclusive_scan iexclusive_scan ExclusiveScan () (input I) () output () (operation);

            /// An [`exclusive_scan`](Self::exclusive_scan) whose result replaces `data`. Rank 0's stays as
            /// it is.
            exclusive_scan_in_place iexclusive_scan_in_place ExclusiveScan () () () data () (operation);

            /// Fills `root`'s `output` with all ranks' `input`, in rank order. The other ranks' `output` is
            /// not used, and may be empty.
            gather igather Gather (root) (input I) () output () ();

            /// A [`gather`](Self::gather) in which `root`'s `data` is the output, and has its own part
            /// already. Another rank's `data` is its input.
            gather_in_place igather_in_place Gather (root) () () data () ();

            /// A [`gather`](Self::gather) in which rank `r` has `counts[r]` elements. Only `root`'s `counts`
            /// and `output` are used.
            gatherv igatherv Gatherv (root) (input I) () output (counts) ();

            /// A [`gatherv`](Self::gatherv) with `data` as in [`gather_in_place`](Self::gather_in_place).
            gatherv_in_place igatherv_in_place Gatherv (root) () () data (counts) ();

            /// Cuts `root`'s `input` into one equal part per rank, and gives rank `r` part `r`. The other
            /// ranks' `input` is not used, and may be empty.
            scatter iscatter Scatter (root) (input I) () output () ();

            /// A [`scatter`](Self::scatter) in which `root`'s `data` is the input, and stays as it is.
            /// Another rank's `data` is its output.
            scatter_in_place iscatter_in_place Scatter (root) () () data () ();

            /// A [`scatter`](Self::scatter) in which rank `r` gets `counts[r]` elements. Only `root`'s
            /// `input` and `counts` are used.
            scatterv iscatterv Scatterv (root) (input I) (counts) output () ();

            /// A [`scatterv`](Self::scatterv) with `data` as in [`scatter_in_place`](Self::scatter_in_place).
            scatterv_in_place iscatterv_in_place Scatterv (root) () () data (counts) ();

            /// Fills every rank's `output` with all ranks' `input`, in rank order.
            allgather iallgather Allgather () (input I) () output () ();

            /// An [`allgather`](Self::allgather) into `data`, which has this rank's part already.
            allgather_in_place iallgather_in_place Allgather () () () data () ();

            /// An [`allgather`](Self::allgather) in which rank `r` has `counts[r]` elements. All ranks pass
            /// the same counts.
            allgatherv iallgatherv Allgatherv () (input I) () output (counts) ();

            /// An [`allgatherv`](Self::allgatherv) into `data`, which has this rank's part already.
            allgatherv_in_place iallgatherv_in_place Allgatherv () () () data (counts) ();

            /// Cuts `input` into one equal part per rank, and sends part `r` to rank `r`. Part `r` of
            /// `output` comes from rank `r`.
            alltoall ialltoall Alltoall () (input I) () output () ();

            /// An [`alltoall`](Self::alltoall) in which what comes from a rank replaces what goes to it.
            alltoall_in_place ialltoall_in_place Alltoall () () () data () ();

            /// An [`alltoall`](Self::alltoall) that sends `send_counts[r]` elements to rank `r`, and gets
            /// `recv_counts[r]` from it. An `alltoall` of the send counts gives the receive counts.
            alltoallv ialltoallv Alltoallv () (input I) (send_counts) output (recv_counts) ();

            /// An [`alltoallv`](Self::alltoallv) in which `counts[r]` elements go to rank `r`, and as many
            /// from it replace them.
            alltoallv_in_place ialltoallv_in_place Alltoallv () () () data (counts) ();
        }
    };
}

pub(crate) use each_collective;
