//! The training example learns its task.

#[path = "../../examples/train/network.rs"]
mod network;
#[path = "../../examples/train/search.rs"]
mod search;

#[test]
fn teams_of_uneven_size_train_a_network_that_all_ranks_then_have() {
    ucr_testkit::Ranks::new(5).job().run(|_| assert!(search::search().unwrap()));
}
