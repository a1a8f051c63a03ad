//! A correct program is quiet under valgrind's memcheck, whoever has written its bytes.

use std::env;
use std::process::Command;

use ucr::{Access, Context, Endpoint, Job, Key, Lane, Match, SharedWorker, Sum};
use ucr_testkit::{Ranks, check, fill, pattern, usage};

/// From a slot of a ring up to a copy that both sides share.
const LENGTHS: [usize; 7] = [1, 13, 111, 1001, 9001, 70_001, (4 << 20) + 13];

#[test]
#[ignore = "needs valgrind"]
fn memcheck_reports_nothing_on_any_local_lane() {
    if env::var_os("UCR_RANK").is_some() {
        return use_everything();
    }
    let under_valgrind = |_| {
        let mut command = Command::new("valgrind");
        command.args(["--quiet", "--error-exitcode=9", "--fair-sched=yes"]);
        command.arg(env::current_exe().unwrap()).args(["--ignored", "--nocapture"]);
        command
    };
    // Under the filter of the last, a child process would try the calls first.
    for (tls, scenario) in
        [("sm", "none"), ("mm", "none"), ("tcp", "none"), ("sm", "seccomp-eperm")]
    {
        let ranks =
            Ranks::new(2).job().confine_all(scenario).env("UCR_TLS", &format!("self,{tls}"));
        let ranks = ranks.env("UCR_ADAPTIVE", "n").env("UCR_CMA_PTRACER", "y");
        let ranks = ranks.env("UCR_LOG_LEVEL", "off");
        // Warnings of unknown system calls do not count as errors.
        for rank in ranks.spawn(under_valgrind).finish() {
            assert_eq!(rank.stderr, "", "with UCR_TLS={tls}");
        }
    }
}

fn use_everything() {
    let job = Job::from_env().unwrap();
    let peer = job.endpoint(1 - job.rank()).unwrap();
    pass_messages(&peer, job.rank() == 0);
    if env::var("UCR_TLS").unwrap() == "self,sm" && usage::status("Seccomp") == "0" {
        assert!(peer.lanes().traffic(Lane::Cma).received > 0, "{}", peer.lanes());
    }
    reach_windows(&job, &peer);
    let (ones, mut sums) = (vec![1_u64; 100_000], vec![0; 100_000]);
    job.allreduce(&ones, &mut sums, Sum).unwrap();
    assert!(sums.iter().all(|&sum| sum == 2));
    use_progress_threads(job.worker().context());
    job.barrier().unwrap();
}

/// The ranks take turns, so that the sender has the time to help with the copying.
fn pass_messages(peer: &Endpoint, goes_first: bool) {
    let worker = peer.worker();
    for len in LENGTHS {
        let mut buf = worker.context().alloc(len).unwrap();
        fill(1, &mut buf);
        let bytes = pattern(1, len);
        for sends in [goes_first, !goes_first] {
            for _ in 0..3 {
                if sends {
                    [&bytes[..], &buf].into_iter().for_each(|it| peer.send(1, it).unwrap());
                } else {
                    check(1, &worker.recv_vec(Match::tag(1)).unwrap().1);
                    let room = Vec::<u8>::with_capacity(len);
                    check(1, &worker.irecv(Match::tag(1), room).wait().1);
                }
            }
        }
    }
}

fn reach_windows(job: &Job, peer: &Endpoint) {
    let (worker, most) = (job.worker(), LENGTHS[LENGTHS.len() - 1]);
    let allocated = worker.window(most, Access::all()).unwrap();
    let exposed = worker.expose(vec![0_u8; most], Access::all()).unwrap();
    for key in [allocated.key(), exposed.key()] {
        peer.send(2, &key.to_bytes()).unwrap();
        let key = Key::from_bytes(&worker.recv_vec(Match::tag(2)).unwrap().1).unwrap();
        let remote = peer.open(&key).unwrap();
        remote.atomic(0, ucr::Atomic::Add(1_u64)).unwrap();
        for len in LENGTHS {
            remote.put(0, &pattern(2, len)).unwrap();
            remote.flush().unwrap();
            let (result, bytes) = remote.iget(0, vec![0_u8; len]).wait();
            result.unwrap();
            check(2, &bytes);
        }
    }
    job.barrier().unwrap();
    check(2, &exposed.revoke());
}

fn use_progress_threads(context: &Context) {
    let [left, right] = [(); 2].map(|()| SharedWorker::spawn(context).unwrap());
    let listener = right.listen(([127, 0, 0, 1], 0).into()).wait().unwrap();
    let server = left.dial(listener.local_addr()).wait().unwrap();
    let _client = listener.accept().wait().unwrap().accept().wait().unwrap();
    for len in LENGTHS {
        drop(server.send(3, pattern(3, len)));
        check(3, &right.recv_vec(Match::tag(3)).wait().unwrap().1);
    }
}
