//! A tokio RPC server under stress: `cargo run --release --example rpc`.
//!
//! The server is a process of its own. This one plays 1,000 clients that make small calls, of which
//! a few also make calls of 64 MiB and some give up on calls, plus one client that floods and one
//! that stops reading. It checks every answer, the server's memory, and its CPU time when idle.

mod client;
mod server;
mod usage;

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::{Command, Stdio};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tokio::sync::Barrier;
use tokio::task::{self, JoinSet, LocalSet};
use tokio::time::{sleep, timeout};
use ucr::{Config, Context, ErrorKind};

use client::Client;
use server::{ANSWER, CALL, LARGEST_CALL, Method};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const CLIENTS: usize = 1000;
const CALLS_EACH: usize = 20;
const SMALL_CALL: usize = 200;
const IDLE_TIME: Duration = Duration::from_secs(3);
/// The server's budget for payloads, and 256 KiB a client, most of which is its shared-memory rings.
const MEMORY_BOUND: usize = server::PAYLOAD_BUDGET + CLIENTS * (256 << 10);

#[tokio::main]
async fn main() -> Result<()> {
    usage::allow_many_descriptors()?;
    let config = Config::from_env()?.set("NET_DEVICES", "lo")?;
    if std::env::args().nth(1).is_some() {
        return server::run(config).await;
    }
    let mut command = Command::new(std::env::current_exe()?);
    let mut server = command.arg("serve").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let mut line = String::new();
    BufReader::new(server.stdout.take().ok_or("no pipe")?).read_line(&mut line)?;

    let context = Context::with_config(config)?;
    LocalSet::new().run_until(stress(context, line.trim().parse()?, server.id())).await?;
    // Waiting closes the server's standard input, which ends it.
    assert!(server.wait()?.success());
    Ok(())
}

async fn stress(context: Context, address: SocketAddr, server: u32) -> Result<()> {
    let start = Instant::now();
    let calm = Arc::new(AtomicBool::new(false));
    let flooder = task::spawn_blocking({
        let (context, calm) = (context.clone(), calm.clone());
        move || flood(&context, address, &calm)
    });
    let deaf = task::spawn_local(stop_reading(context.clone(), address));

    // The clients meet here when their calls are done, and stay connected until it opens again.
    let meeting = Rc::new(Barrier::new(CLIENTS + 1));
    let mut clients = JoinSet::new();
    for index in 0..CLIENTS {
        let (worker, meeting) = (context.worker()?, meeting.clone());
        clients.spawn_local(async move {
            let session = async {
                let client = Client::dial(&worker, address)?;
                make_calls(&client, index).await?;
                meeting.wait().await;
                meeting.wait().await;
                client.checked_call(Method::Invert, SMALL_CALL).await
            };
            worker.progress_during(session).await?
        });
    }
    tokio::select! {
        _ = meeting.wait() => {}
        Some(failed) = clients.join_next() => return failed?,
    }
    println!("{CLIENTS} clients had all their answers right after {:.1?}", start.elapsed());
    calm.store(true, Relaxed);
    println!("meanwhile one client flooded the server with {} calls", flooder.await??);
    deaf.await??;
    println!("the client that stopped reading was disconnected");

    let before = usage::cpu_time(server)?;
    sleep(IDLE_TIME).await;
    let idle = 100.0 * (usage::cpu_time(server)? - before).div_duration_f64(IDLE_TIME);
    let peak = usage::peak_memory(server)?;
    println!("the server idles at {idle:.2}% of a core; its memory peaked at {} MiB", peak >> 20);
    assert!(idle < 1.0 && peak < MEMORY_BOUND);

    meeting.wait().await;
    clients.join_all().await.into_iter().collect()
}

async fn make_calls(client: &Client, index: usize) -> Result<()> {
    for _ in 0..CALLS_EACH {
        client.checked_call(Method::Invert, SMALL_CALL).await?;
    }
    if index.is_multiple_of(10) {
        // The timeout drops the call in flight, with its buffer. The late answer is refused.
        let len = if index.is_multiple_of(100) { 4 << 20 } else { SMALL_CALL };
        let call = client.checked_call(Method::InvertSlowly, len);
        assert!(timeout(Duration::from_millis(1), call).await.is_err());
    }
    if index.is_multiple_of(250) {
        client.checked_call(Method::Invert, LARGEST_CALL).await?;
    }
    if index == 0 {
        let refused = client.call(Method::Invert, vec![0; LARGEST_CALL + 1]).await;
        assert_eq!(refused.err().map(|error| error.kind()), Some(ErrorKind::Rejected));
    }
    client.checked_call(Method::Invert, SMALL_CALL).await
}

/// Calls as fast as the server lets it, never waiting for an answer. Returns how often.
fn flood(context: &Context, address: SocketAddr, calm: &AtomicBool) -> Result<usize> {
    const BURST: usize = 10_000;
    let worker = context.worker()?;
    worker.on_active_message(ANSWER, drop);
    let server = worker.dial(address)?;
    let mut calls = 0;
    while !calm.load(Relaxed) {
        let call = |_| server.isend_active(CALL, &[Method::Invert as u8], &[0u8; SMALL_CALL]);
        let burst: Vec<_> = (0..BURST).map(call).collect();
        burst.into_iter().try_for_each(|call| call.wait().0)?;
        calls += BURST;
    }
    Ok(calls)
}

/// Asks for a gigabyte of answers and takes none, until the server hangs up.
async fn stop_reading(context: Context, address: SocketAddr) -> Result<()> {
    let worker = context.worker()?;
    let server = worker.dial(address)?;
    let payload: Rc<[u8]> = vec![0; 1 << 20].into();
    for _ in 0..1024 {
        drop(server.isend_active(CALL, &[Method::Invert as u8], payload.clone()));
    }
    let (_however_it_ended, ()) = worker.progress_during(server.closed()).await?;
    Ok(())
}
