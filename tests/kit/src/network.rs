//! Two hosts on one machine: network namespaces joined by a veth.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::process::Command;
use std::sync::Arc;
use std::{env, thread};

use crate::confine::{raise_loopback, unshare};

#[derive(Debug)]
pub(crate) struct Network {
    pub hosts: [Arc<File>; 2],
}

impl Network {
    pub fn new() -> Self {
        let create = || {
            unshare(libc::CLONE_NEWNET).expect("a network namespace needs root");
            raise_loopback().unwrap();
            Arc::new(File::open("/proc/thread-self/ns/net").unwrap())
        };
        let network = Self { hosts: [(); 2].map(|()| thread::spawn(create).join().unwrap()) };
        network.shell(0, "ip link add name eth0 type veth peer name eth0 netns $OTHER_HOST");
        for (host, number) in [(0, 1), (1, 2)] {
            let script = format!(
                "ip address add 192.0.2.{number}/24 dev eth0
                 ip address add 2001:db8::{number}/64 dev eth0 nodad
                 ip link set eth0 addrgenmode none up"
            );
            network.shell(host, &script);
        }
        // The kernel reports the carrier up to a second late.
        for host in 0..2 {
            network
                .shell(host, "until ip link show eth0 | grep -q 'state UP'; do sleep 0.02; done");
        }
        network
    }

    /// Runs `script` as root on `host`.
    pub fn shell(&self, host: usize, script: &str) {
        let other = format!("/proc/{}/fd/{}", std::process::id(), self.hosts[1 - host].as_raw_fd());
        let mut command = Command::new("sh");
        command.args(["-ec", script]).env("OTHER_HOST", other);
        command.env("PATH", env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin");
        let run = || {
            rustix::thread::move_into_link_name_space(self.hosts[host].as_fd(), None).unwrap();
            command.output().unwrap()
        };
        let output = thread::scope(|scope| scope.spawn(run).join().unwrap());
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    }
}
