//! The server: one progress thread, and a task per client on tokio's thread pool.
//!
//! A call is an active message. Its header starts with the method, and comes back with the answer.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Semaphore, mpsc};
use tokio::time::{sleep, timeout};
use ucr::{Config, Context, ErrorKind, PeerId, SharedActiveMessage, SharedEndpoint, SharedWorker};

use crate::Result;

/// The ids of the active messages.
pub const CALL: u16 = 1;
pub const ANSWER: u16 = 2;

pub const LARGEST_CALL: usize = 64 << 20;
/// The most bytes of large payloads that the server holds at once.
pub const PAYLOAD_BUDGET: usize = 2 * LARGEST_CALL;
/// A client that holds up one transfer for this long is disconnected.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub enum Method {
    /// Answers with every bit of the payload inverted.
    Invert,
    /// The same, half a second later.
    InvertSlowly,
}

pub async fn run(config: Config) -> Result<()> {
    // These bound the calls that one client can have waiting here. The rest wait at the client.
    let config = config.set("EAGER_LIMIT", "256k")?.set("UNEXPECTED_LIMIT", "64")?;
    let worker = SharedWorker::spawn(&Context::with_config(config.set("CLOSE_TIMEOUT", "1s")?)?)?;
    let (arrivals, mut calls) = mpsc::unbounded_channel();
    worker.on_active_message(CALL, move |call| drop(arrivals.send(call)));
    let listener = worker.listen(([127, 0, 0, 1], 0).into()).await?;
    println!("{}", listener.local_addr());

    let budget = Arc::new(Semaphore::new(PAYLOAD_BUDGET));
    let mut queues = HashMap::new();
    let mut clients = tokio::task::JoinSet::<PeerId>::new();
    let mut parent = tokio::task::spawn_blocking(|| std::io::read_to_string(std::io::stdin()));
    // Kept across turns of the loop: dropping an accept that has found a client rejects that client.
    let mut accept = listener.accept();
    loop {
        tokio::select! {
            incoming = &mut accept => {
                accept = listener.accept();
                // A client may be gone already. Its calls wait in their channel until this is done.
                let Ok(client) = incoming?.accept().await else { continue };
                let (queue, calls) = mpsc::unbounded_channel();
                queues.insert(client.id(), queue);
                clients.spawn(serve(client, calls, budget.clone()));
            }
            Some(call) = calls.recv() => {
                if let Some(queue) = queues.get(&call.endpoint().id()) {
                    drop(queue.send(call));
                }
            }
            Some(client) = clients.join_next() => drop(queues.remove(&client?)),
            _ = &mut parent => return Ok(()),
        }
    }
}

/// Answers one client's calls in turn, so that a client can hold up nobody but itself.
async fn serve(
    client: SharedEndpoint,
    mut calls: mpsc::UnboundedReceiver<SharedActiveMessage>,
    budget: Arc<Semaphore>,
) -> PeerId {
    let answer_all = async {
        while let Some(call) = calls.recv().await
            && answer(call, &budget).await.is_ok()
        {}
    };
    tokio::select! {
        () = answer_all => drop(client.close().await),
        _ = client.closed() => {}
    }
    client.id()
}

async fn answer(call: SharedActiveMessage, budget: &Semaphore) -> Result<()> {
    let (client, header, len) = (call.endpoint().clone(), call.header().to_vec(), call.len());
    if len > LARGEST_CALL {
        // Dropping the call refuses it, and nothing was allocated.
        return Ok(());
    }
    // Small calls do not queue behind large ones.
    let _share = if len > 4096 { Some(budget.acquire_many(len as u32).await?) } else { None };
    let (received, mut payload) =
        timeout(PATIENCE, call.recv(Vec::<u8>::with_capacity(len))).await?;
    received?;

    if header.first() == Some(&(Method::InvertSlowly as u8)) {
        sleep(Duration::from_millis(500)).await;
    }
    payload.iter_mut().for_each(|byte| *byte = !*byte);

    match timeout(PATIENCE, client.send_active(ANSWER, &header, payload)).await?.0 {
        // A client that has given up on its call refuses the answer.
        Err(error) if error.kind() != ErrorKind::Rejected => Err(error.into()),
        _ => Ok(()),
    }
}
