//! A process of clients that all end in the same way.

use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::thread;

use tokio::task::JoinSet;
use ucr::Context;

use crate::client::{Client, LARGE, SMALL};
use crate::server::STRAY;
use crate::{Way, shared_worker};

/// What a crowd prints when it has left, or waits for its end.
pub const READY: &str = "the crowd is ready";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    /// They close their connections, or drop them.
    Polite,
    /// They are killed with calls in flight.
    Killed,
    /// They stop progressing with calls in flight, until the server aborts them.
    Silent,
    /// They stop somewhere in the handshake.
    Unintroduced,
}

impl Fate {
    /// The first may still be coming in after their end, so they are not the last before a census.
    pub const ALL: [Self; 4] = [Self::Unintroduced, Self::Silent, Self::Killed, Self::Polite];
}

pub async fn run(way: Way, fate: Fate, size: usize, server: SocketAddr) {
    if fate == Fate::Unintroduced {
        return stall(size, server);
    }
    let (worker, mut tasks) = (shared_worker(), JoinSet::new());
    for index in 0..size {
        let worker = worker.clone();
        tasks.spawn(async move {
            let mut client = Client::connect(&worker, way, server).await;
            let len = if index % 10 == 0 { LARGE } else { SMALL };
            client.call(index as u64, len).await;
            match fate {
                Fate::Polite if index % 2 == 0 => client.endpoint.close().await.unwrap(),
                Fate::Polite => return None,
                // There are more calls than a byte stream has receives for.
                Fate::Killed => {
                    for len in [SMALL; 15].into_iter().chain([len]) {
                        client.begin_call(vec![7; len]).await;
                    }
                }
                _ => {
                    client.begin_call(vec![7; len]).await;
                    drop(client.endpoint.send(STRAY, vec![7_u8; len]));
                }
            }
            Some(client)
        });
    }
    let clients = tasks.join_all().await;
    match fate {
        Fate::Polite => {
            drop((clients, worker));
            println!("{READY}");
        }
        Fate::Killed => await_end(),
        _ => worker.with(|_| await_end()).await.unwrap(),
    }
}

/// A third of the clients say nothing, a third say half a word, and the rest begin in earnest.
fn stall(size: usize, server: SocketAddr) {
    let worker = Context::new().unwrap().worker().unwrap();
    let (mut sockets, mut endpoints) = (Vec::new(), Vec::new());
    for index in 0..size {
        if index % 3 == 0 {
            endpoints.push(worker.dial(server).unwrap());
            worker.progress().unwrap();
        } else {
            let mut socket = TcpStream::connect(server).unwrap();
            socket.write_all(&[0][..index % 3 - 1]).unwrap();
            sockets.push(socket);
        }
    }
    await_end()
}

fn await_end() -> ! {
    println!("{READY}");
    loop {
        thread::park();
    }
}
