//! Two workers, one to a thread, exchange a small and a large message and show their lanes.

use ucr::{Context, Match};

const GREETING: u64 = 1;
const NUMBERS: u64 = 2;

fn main() -> ucr::Result<()> {
    let context = Context::new()?;
    let worker = context.worker()?;

    // Between processes the address travels as text or bytes, or a `Job` exchanges it.
    let address = worker.address().clone();
    let other = std::thread::spawn(move || -> ucr::Result<()> {
        let worker = context.worker()?;
        let peer = worker.connect(&address)?;
        peer.send(GREETING, b"hello")?;
        peer.send(NUMBERS, &vec![0.5_f64; 1 << 20])
    });

    let (received, text) = worker.recv_vec::<u8>(Match::tag(GREETING))?;
    let peer = worker.endpoint(received.source)?;
    let (_, numbers) = worker.recv_vec::<f64>(Match::tag(NUMBERS).from(&peer))?;
    println!("{}: {}", String::from_utf8_lossy(&text), numbers.iter().sum::<f64>());
    println!("{}", peer.lanes());
    other.join().expect("the other thread panicked")
}
