//! The server, which answers each call with its bytes inverted.

use std::collections::HashMap;
use std::net::SocketAddr;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::Handle;
use tokio::task::JoinSet;
use ucr::{Access, ByteStream, Match, PeerId, SharedActiveMessage, SharedEndpoint, SharedWorker};

use crate::census::Census;
use crate::client::LARGE;
use crate::{Way, shared_worker};

// The tags.
pub const CALL: u64 = 1;
pub const ANSWER: u64 = 2;
pub const KEY: u64 = 3;
/// Carries [`COUNT`] or [`EVICT`] from the steady client, and the census back.
pub const ORDER: u64 = 4;
/// The server never receives these.
pub const STRAY: u64 = 5;

pub const COUNT: u8 = 0;
/// Aborts all other clients.
pub const EVICT: u8 = 1;

pub const HANDLER: u16 = 1;

type Outcome = Result<(), Box<dyn std::error::Error + Send + Sync>>;

/// The address that [`run`] has printed.
pub fn address_in(output: &str) -> Option<SocketAddr> {
    output.split_once("listening on ")?.1.split_once('\n')?.0.parse().ok()
}

pub async fn run(way: Way) {
    let (worker, runtime) = (shared_worker(), Handle::current());
    worker.on_active_message(HANDLER, move |call| drop(runtime.spawn(answer_active(call))));
    let listener = worker.listen(([127, 0, 0, 1], 0).into()).await.unwrap();
    println!("listening on {}", listener.local_addr());
    let (mut clients, mut tasks) = (HashMap::<PeerId, SharedEndpoint>::new(), JoinSet::new());
    loop {
        tokio::select! {
            incoming = listener.accept() => {
                let Ok(client) = incoming.unwrap().accept().await else { continue };
                clients.insert(client.id(), client.clone());
                tasks.spawn(serve(worker.clone(), way, client));
            }
            Some(client) = tasks.join_next() => drop(clients.remove(&client.unwrap())),
            order = worker.recv_vec::<u8>(Match::tag(ORDER)) => {
                let (order, what) = order.unwrap();
                if what == [EVICT] {
                    for client in clients.values().filter(|it| it.id() != order.source) {
                        client.abort().await.unwrap();
                    }
                } else {
                    drop(clients[&order.source].send(ORDER, Census::take(clients.len())));
                }
            }
        }
    }
}

/// Serves a client until it has gone, in whichever way.
async fn serve(worker: SharedWorker, way: Way, client: SharedEndpoint) -> PeerId {
    let _end = match way {
        Way::Tags => answer_tagged(&worker, &client).await,
        Way::ActiveMessages => client.closed().await.map_err(Into::into),
        Way::ByteStreams => answer_stream(ByteStream::new(client.clone())).await,
        Way::Windows => answer_in_window(&worker, &client).await,
    };
    client.id()
}

fn invert(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.iter_mut().for_each(|byte| *byte = !*byte);
    bytes
}

async fn answer_tagged(worker: &SharedWorker, client: &SharedEndpoint) -> Outcome {
    loop {
        let (_, call) = worker.recv_vec(Match::tag(CALL).from(client.id())).await?;
        drop(client.send(ANSWER, invert(call)).await);
    }
}

async fn answer_active(call: SharedActiveMessage) -> Outcome {
    let (client, room) = (call.endpoint().clone(), Vec::with_capacity(call.len()));
    let (received, payload) = call.recv(room).await;
    received?;
    Ok(client.send(ANSWER, invert(payload)).await.0?)
}

async fn answer_stream(mut stream: ByteStream) -> Outcome {
    loop {
        let mut bytes = Vec::with_capacity(LARGE);
        if stream.read_buf(&mut bytes).await? == 0 {
            return Ok(());
        }
        stream.write_all(&invert(bytes)).await?;
    }
}

/// A call is the number of bytes that the client has put into its window.
async fn answer_in_window(worker: &SharedWorker, client: &SharedEndpoint) -> Outcome {
    let window = worker.window(LARGE, Access::all()).await.unwrap();
    client.send(KEY, window.key().to_bytes().to_vec()).await.0?;
    loop {
        let (_, len) = worker.recv_vec::<usize>(Match::tag(CALL).from(client.id())).await?;
        let inverted = window.with(move |window| {
            let mut bytes = vec![0; len[0]];
            window.read(0, &mut bytes)?;
            window.write(0, &invert(bytes))
        });
        inverted.await.unwrap();
        drop(client.send(ANSWER, "").await);
    }
}
