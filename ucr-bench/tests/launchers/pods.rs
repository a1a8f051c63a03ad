//! Jobs as Kubernetes starts them. Each pod has its own network, names, resolver and home, and all
//! of them are inside namespaces that the test makes.

use std::process::Command;

/// `pod N` makes the pod with the addresses 192.0.2.N and 2001:db8::N. `within N` runs a command
/// there, and `start N` a rank in the background, whose output goes to `N/log`. Packets to
/// 192.0.2.200 and above vanish.
const PRELUDE: &str = r#"
set -eu
bin=$PWD PATH=$PATH:/usr/sbin:/sbin
mount -t tmpfs none /run; cd /run
trap 'tail -n 20 */log >&2' EXIT
ip link add switch up type bridge
export UCR_TOKEN=sesame UCR_JOIN_TIMEOUT=40s KUBERNETES_SERVICE_HOST=unused
program="$bin/ucr-bench allreduce -c -m 8:8 -i 2 -x 1 --format json"
declare -A ranks
pod() {
    ip netns add $1; mkdir $1; touch $1/{hosts,resolv.conf,log}
    echo 'hosts: files' >$1/nsswitch.conf
    ip link add port$1 up master switch type veth peer name eth0 netns $1
    ip -n $1 -batch <(
        printf '%s\n' 'link set lo up' 'link set eth0 up' "address add 192.0.2.$1/24 dev eth0" \
            "address add 2001:db8::$1/64 dev eth0 nodad"
        printf 'neighbour add 192.0.2.%s lladdr 02:00:00:00:00:01 dev eth0\n' {200..219})
    until ip -n $1 link show eth0 | grep -q 'state UP'; do sleep 0.02; done
}
within() {
    ip netns exec $1 sh -ec 'for file in hosts resolv.conf nsswitch.conf; do
        mount --bind /run/$0/$file /etc/$file; done; HOME=/run/$0 exec env "$@"' "$@"
}
start() {
    within "$@" setpriv --bounding-set -all --inh-caps -all $program >$1/log 2>&1 &
    ranks[$1]=$!
}
succeed() { for pod; do wait ${ranks[$pod]}; done; }
said() { until grep -qF -- "$2" $1/log; do kill -0 ${ranks[$1]} || grep -qF -- "$2" $1/log; sleep 0.05; done; }
fails_with() { if wait ${ranks[$1]}; then false; fi; grep -qF -- "$2" $1/log; }
mute_resolver() {
    echo 'hosts: files dns' >$1/nsswitch.conf
    printf '%s\n' 'nameserver 192.0.2.200' 'options timeout:30 attempts:5' >$1/resolv.conf
}
# Prints the local port of pod $1's connection to the meeting, once it has been registered.
registered() {
    until ip netns exec $1 ss -HOtni 'dport = 7000' | grep 'bytes_received:36 ' | grep -oP ':\K\d+' -m1 |
        grep -m1 .; do sleep 0.05; done
}
"#;

/// Runs `script`, which fails the test by failing.
#[track_caller]
fn run(script: &str) {
    let output = Command::new("timeout")
        .args(
            "-s KILL 100 unshare --net --mount --pid --mount-proc --kill-child bash -c".split(' '),
        )
        .arg(format!("{PRELUDE}{script}"))
        .current_dir(std::env::current_exe().unwrap().ancestors().nth(2).unwrap())
        .env_remove("UCR_NET_DEVICES")
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

macro_rules! in_pods {
    ($(fn $name:ident() $body:block)*) => {$(
        #[test]
        #[ignore = "needs root, iproute2 and nftables, and `.ci/launchers` for the static program"]
        fn $name() $body
    )*};
}

in_pods! {
    fn ranks_wait_for_a_late_name_and_a_hanging_resolver_and_say_so() {
        run(r#"export WORLD_SIZE=4 MASTER_ADDR=job-master-0 MASTER_PORT=23456
            for n in 1 2 3 4; do pod $n; done
            mute_resolver 1; mute_resolver 3
            echo '192.0.2.1 job-master-0' >4/hosts
            for n in 1 2 3 4; do start $n RANK=$((n - 1)); done
            said 1 'ranks 1, 2 did not come yet'
            said 2 'rank 1 is still waiting to join after 10 s: the name "job-master-0" does not resolve'
            said 3 'the resolver does not answer for the name "job-master-0"'
            said 4 'it has reached rank 0 on job-master-0'
            cat 4/hosts | tee 2/hosts >3/hosts
            succeed 1 2 3 4"#);
    }

    fn a_name_that_leads_nowhere_is_the_cause_of_the_timeout() {
        run(r#"export UCR_SIZE=2 UCR_RANK=1 UCR_ROOT=leader:7000 UCR_JOIN_TIMEOUT=4s
            for n in 1 2 3 4 5; do pod $n; done
            mute_resolver 2
            echo '127.0.1.1 leader' >3/hosts
            echo '192.0.2.200 leader' >4/hosts
            for n in 1 2 3 4; do start $n; done
            start 5 UCR_RANK=0 UCR_ROOT=192.0.2.9:7000
            fails_with 1 'the name "leader" does not resolve'
            fails_with 2 'the resolver does not answer'
            fails_with 3 '127.0.1.1, which is this host itself'
            fails_with 4 '192.0.2.200: connection timed out'
            fails_with 5 '192.0.2.9 is not an address of this host'
            # The remedy replaces the name also where a launcher has given it.
            unset UCR_SIZE UCR_RANK; export WORLD_SIZE=2 MASTER_ADDR=leader UCR_JOIN_TIMEOUT=40s
            for n in 1 2; do start $n RANK=$((n - 1)) UCR_ROOT=192.0.2.1:7000; done
            succeed 1 2"#);
    }

    fn a_rank_that_cannot_start_a_thread_counts_its_wait_for_the_resolver() {
        run(r#"pod 1; mute_resolver 1
            echo 'options timeout:2 attempts:1' >>1/resolv.conf
            ip netns exec 1 nft 'table ip t { chain c { type filter hook output priority 0;
                udp dport 53 counter; }; }'
            start 1 UCR_SIZE=2 UCR_RANK=1 UCR_ROOT=leader.:7000 UCR_JOIN_TIMEOUT=1500ms RUST_MIN_STACK=$((1 << 60))
            fails_with 1 'does not resolve'
            # One lookup asks for both families.
            ip netns exec 1 nft list ruleset | grep -q 'packets [12] '"#);
    }

    fn each_operators_variables_make_a_job_whatever_the_first_pod_takes_its_name_for() {
        run(r#"pod 1; pod 2
            job() {
                for own in '' '127.0.1.1 first' '192.0.2.200 first'; do
                    echo "$own" >1/hosts
                    start 1 ${2//@/0} ${3-}; start 2 ${2//@/1}
                    succeed 1 2; grep -q "\"launcher\": *\"$1\"" 1/log
                done
            }
            echo '192.0.2.1 first' >2/hosts
            pet='PET_NODE_RANK=@ PET_NNODES=2 PET_NPROC_PER_NODE=auto PET_MASTER_ADDR=first PET_MASTER_PORT=29500'
            torch='RANK=@ WORLD_SIZE=2 MASTER_ADDR=first MASTER_PORT=23456'
            job torchrun "$torch $pet"
            job torchrun "$torch" MASTER_ADDR=localhost
            job kubeflow "JOB_COMPLETION_INDEX=@ $pet"
            job kubeflow 'PROCESS_ID=@ NUM_PROCESSES=2 COORDINATOR_ADDRESS=first COORDINATOR_PORT=6666'
            echo '2001:db8::1 first' >2/hosts
            job kubeflow 'JOB_COMPLETION_INDEX=@ JAX_PROCESS_ID=@ JAX_NUM_PROCESSES=2 JAX_COORDINATOR_ADDRESS=first:29500'
            job manual 'JOB_COMPLETION_INDEX=@ UCR_SIZE=2 UCR_ROOT=first:7000'"#);
    }

    fn stale_records_neither_delay_a_rank_nor_keep_it_from_the_new_one() {
        run(r#"export WORLD_SIZE=2 MASTER_ADDR=first MASTER_PORT=23456 UCR_JOIN_TIMEOUT=20s
            pod 1; pod 2; pod 3
            printf '%s first\n' 2001:db8::200 192.0.2.{200..205} >2/hosts
            start 1 RANK=0; start 2 RANK=1
            until ip netns exec 2 ss -Htn state syn-sent | grep -q .; do sleep 0.05; done
            echo '192.0.2.1 first' >>2/hosts
            succeed 1 2
            # One record now leads to the first pod of another job, which answers first.
            printf '%s first\n' 192.0.2.3 192.0.2.1 >2/hosts
            ip netns exec 3 nft 'table ip t { chain c { type filter hook output priority 0;
                tcp flags & fin == fin counter; }; }'
            start 3 RANK=0 UCR_TOKEN=barley; start 2 RANK=1
            while ip netns exec 3 nft list ruleset | grep -q 'packets 0 '; do sleep 0.02; done
            start 1 RANK=0
            succeed 1 2"#);
    }

    fn a_service_may_forward_only_the_declared_port_of_a_virtual_address() {
        run(r#"pod 1; pod 2
            echo '192.0.2.200 first' | tee 1/hosts >2/hosts
            ip netns exec 2 nft 'table ip t { chain c { type nat hook output priority -100;
                ip daddr 192.0.2.200 tcp dport 23456 dnat to 192.0.2.1; }; }'
            export WORLD_SIZE=2
            for at in 'MASTER_ADDR=first MASTER_PORT=23456' UCR_ROOT={first,192.0.2.200}:23456; do
                start 1 RANK=0 $at; start 2 RANK=1 $at; succeed 1 2
            done"#);
    }

    fn a_firewall_that_forgets_idle_connections_keeps_a_waiting_ranks() {
        run(r#"export UCR_SIZE=3 UCR_ROOT=192.0.2.1:7000
            pod 1; pod 2; pod 3
            ip netns exec 2 nft 'table ip t { chain c { type filter hook input priority 0;
                tcp sport 7000 ct state != established drop; }; }'
            ip netns exec 2 sysctl -qw net.netfilter.nf_conntrack_tcp_{loose=0,timeout_established=3}
            start 1 UCR_RANK=0; start 2 UCR_RANK=1
            registered 2
            # Calling again would hide that the connection was forgotten.
            ip netns exec 2 nft 'add rule t c tcp flags & syn == syn tcp sport 7000 drop'
            said 1 'rank 2 did not come yet'
            start 3 UCR_RANK=2; succeed 1 2 3"#);
    }

    fn an_answer_that_goes_into_a_forgotten_connection_is_fetched_again() {
        run(r#"export UCR_SIZE=3 UCR_ROOT=192.0.2.1:7000
            pod 1; pod 2; pod 3
            start 1 UCR_RANK=0; start 2 UCR_RANK=1
            ip netns exec 2 nft "table ip t { chain c { type filter hook input priority 0;
                tcp dport $(registered 2) drop; }; }"
            start 3 UCR_RANK=2; succeed 1 2 3"#);
    }

    fn the_end_of_a_ranks_earlier_connection_is_not_its_departure() {
        run(r#"export UCR_SIZE=3 UCR_ROOT=192.0.2.1:7000
            pod 1; pod 2; pod 3
            start 1 UCR_RANK=0; start 2 UCR_RANK=1
            port=$(registered 2)
            # Only the client is told that the connection is gone.
            ip netns exec 2 nft "table ip t {
                chain in { type filter hook input priority 0; iif eth0 tcp dport $port drop; }
                chain out { type filter hook output priority 0; tcp sport $port reject with tcp reset; }; }"
            while ip netns exec 1 ss -Htn state established "dport = $port" | grep -q .; do sleep 0.05; done
            start 3 UCR_RANK=2; succeed 1 2 3"#);
    }

    fn a_static_program_resolves_a_name_without_the_systems_modules() {
        run(r#"export UCR_SIZE=2 UCR_ROOT=first:7000 LD_LIBRARY_PATH=/run
            pod 1; pod 2
            echo '__attribute__((constructor)) void crash(void) { __builtin_trap(); }' |
                cc -shared -x c -o libnss_crash.so.2 -
            echo 'hosts: crash files' >2/nsswitch.conf
            echo '192.0.2.1 first' >2/hosts
            program=$bin/static-rank
            start 1 UCR_RANK=0; start 2 UCR_RANK=1; succeed 1 2"#);
    }
}
