//! One connection to the server.

use std::net::SocketAddr;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use ucr::{ByteStream, Key, Match, SharedEndpoint, SharedRemoteWindow, SharedWorker};
use ucr_testkit::pattern;

use crate::Way;
use crate::census::Census;
use crate::server::{ANSWER, CALL, COUNT, HANDLER, KEY, ORDER};

pub const SMALL: usize = 200;
/// Waits for its receive on every lane.
pub const LARGE: usize = 200_000;

pub struct Client {
    worker: SharedWorker,
    pub endpoint: SharedEndpoint,
    means: Means,
}

enum Means {
    Tags,
    ActiveMessages,
    Stream(Box<ByteStream>),
    Window(SharedRemoteWindow),
}

impl Client {
    pub async fn connect(worker: &SharedWorker, way: Way, server: SocketAddr) -> Self {
        let endpoint = worker.dial(server).await.unwrap();
        endpoint.connected().await.unwrap();
        let means = match way {
            Way::Tags => Means::Tags,
            Way::ActiveMessages => Means::ActiveMessages,
            Way::ByteStreams => Means::Stream(ByteStream::new(endpoint.clone()).into()),
            Way::Windows => {
                let (_, key) = worker.recv_vec(Match::tag(KEY).from(endpoint.id())).await.unwrap();
                Means::Window(endpoint.open(&Key::from_bytes(&key).unwrap()).await.unwrap())
            }
        };
        Self { worker: worker.clone(), endpoint, means }
    }

    /// Sends a call, and does not wait for it to leave.
    pub async fn begin_call(&mut self, bytes: Vec<u8>) {
        match &mut self.means {
            Means::Tags => drop(self.endpoint.send(CALL, bytes)),
            Means::ActiveMessages => drop(self.endpoint.send_active(HANDLER, &[], bytes)),
            Means::Stream(stream) => stream.write_all(&bytes).await.unwrap(),
            Means::Window(window) => {
                let len = vec![bytes.len()];
                drop((window.put(0, bytes), window.notify(CALL, len)));
            }
        }
    }

    /// Makes a call, and checks the answer.
    pub async fn call(&mut self, seed: u64, len: usize) {
        let call = pattern(seed, len);
        self.begin_call(call.clone()).await;
        let reply = || self.worker.recv_vec::<u8>(Match::tag(ANSWER).from(self.endpoint.id()));
        let answer = match &mut self.means {
            Means::Tags | Means::ActiveMessages => reply().await.unwrap().1,
            Means::Stream(stream) => {
                let mut bytes = vec![0; len];
                stream.read_exact(&mut bytes).await.unwrap();
                bytes
            }
            Means::Window(window) => {
                reply().await.unwrap();
                let (result, bytes) = window.get(0, vec![0; len]).await;
                result.map(|()| bytes).unwrap()
            }
        };
        assert!(answer.iter().map(|byte| !byte).eq(call), "call {seed} got a wrong answer");
    }

    pub async fn order(&self, order: u8) {
        self.endpoint.send(ORDER, vec![order]).await.0.unwrap();
    }

    pub async fn census(&self) -> Census {
        self.order(COUNT).await;
        let reply = self.worker.recv_vec(Match::tag(ORDER).from(self.endpoint.id()));
        Census::from_words(reply.await.unwrap().1)
    }
}
