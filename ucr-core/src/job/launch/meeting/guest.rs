//! The side of the meeting that connects.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, Type};

use super::seal::{self, Seal};
use super::{CARDS, GREETING_LEN, MAGIC, Member, TIMED_OUT, VERSION};
use crate::error::{Error, ErrorKind, Result};
use crate::job::card::{CARD_LEN, job_error};
use crate::job::launch::{is_transient, time_left};

/// How long one address and port may take to greet before the next gets its turn.
const GREETING_TIME: Duration = Duration::from_secs(3);
/// How long after the deadline the host may take to say who is missing.
const ANSWER_GRACE: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// Room in an answer for the text of an error.
const MAX_TEXT: usize = 1024;

/// Calls until the host answers, or until `deadline` if there is none.
pub fn visit(me: &Member<'_>, deadline: Instant) -> Result<Vec<u8>> {
    let addresses = me.place.resolve(deadline)?;
    let mut pause = FIRST_PAUSE;
    let mut cause = io::Error::from(io::ErrorKind::TimedOut);
    let mut met = false;
    loop {
        for &port in &me.place.ports {
            for mut address in addresses.iter().copied() {
                address.set_port(port);
                match call(me, address, deadline, &mut met) {
                    Ok(answer) => return answer,
                    Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE)) => {
                        return Err(job_error(format!("cannot join: {error}; raise `ulimit -n`")));
                    }
                    Err(error) => cause = error,
                }
            }
        }
        if Instant::now() >= deadline + if met { ANSWER_GRACE } else { Duration::ZERO } {
            let text = format!(
                "timed out waiting to join: rank 0 did not answer at {} ({cause}). Check that it \
                 started there, that no firewall is in the way and that no other process joined \
                 as rank {}, or raise UCR_JOIN_TIMEOUT",
                me.place, me.seat.rank
            );
            return Err(Error::new(ErrorKind::TimedOut, text));
        }
        thread::sleep(pause);
        pause = LONGEST_PAUSE.min(pause + pause / 4);
    }
}

/// One call. The outer error is worth another; the inner result is final.
fn call(
    me: &Member<'_>,
    address: SocketAddr,
    deadline: Instant,
    met: &mut bool,
) -> io::Result<Result<Vec<u8>>> {
    let mut stream = connect(address)?;
    let greeting = read(&stream, GREETING_LEN, Instant::now() + GREETING_TIME)?;
    let stranger = || io::Error::other("something else listens there");
    let (&version, rest) =
        greeting.strip_prefix(MAGIC).and_then(<[u8]>::split_first).ok_or_else(stranger)?;
    let nonce = rest.strip_prefix(&me.place.name.to_le_bytes()).ok_or_else(stranger)?;
    if version != VERSION {
        return Ok(Err(job_error(format!(
            "the rank at {address} joins by version {version} of the protocol, and this one by \
             version {VERSION}; build all ranks with one release of ucr"
        ))));
    }
    *met = true;
    let nonce = nonce.try_into().map_err(io::Error::other)?;
    let (hello, answer) = Seal::pair(me.token, me.place.name, nonce);
    let patience = time_left(me.deadline).as_millis() as u64;
    stream.write_all(&hello.close(&[&patience.to_le_bytes()[..], me.card].concat()))?;

    let len = read(&stream, size_of::<u32>(), deadline + ANSWER_GRACE)?;
    let len = u32::from_le_bytes(len.try_into().map_err(|_| stranger())?) as usize;
    if len == 0 {
        return Ok(Err(job_error(format!(
            "wrong token: the job at {address} refused rank {}; give every rank the same UCR_TOKEN",
            me.seat.rank
        ))));
    }
    let table_len = me.seat.size * CARD_LEN;
    if len > seal::OVERHEAD + MAX_TEXT + table_len {
        return Err(stranger());
    }
    let mut sealed = read(&stream, len, me.deadline + ANSWER_GRACE)?;
    let (&kind, body) =
        answer.open(&mut sealed).and_then(<[u8]>::split_first).ok_or_else(stranger)?;
    Ok(match kind {
        CARDS if body.len() == table_len => Ok(body.to_vec()),
        CARDS => return Err(stranger()),
        TIMED_OUT => Err(Error::new(ErrorKind::TimedOut, String::from_utf8_lossy(body))),
        _ => Err(job_error(String::from_utf8_lossy(body))),
    })
}

fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    // While nobody listens, the kernel may pick the host's port as this end's, and connect the
    // socket to itself. That must not keep the host from binding it.
    socket.set_reuse_address(true)?;
    socket.connect_timeout(&address.into(), GREETING_TIME)?;
    if socket.local_addr()? == socket.peer_addr()? {
        socket.set_linger(Some(Duration::ZERO))?;
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    Ok(socket.into())
}

/// Like `read_exact`, with one deadline for the whole, which neither signals nor a trickle extend.
fn read(mut stream: &TcpStream, len: usize, deadline: Instant) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; len];
    let mut filled = 0;
    while filled < len {
        stream.set_read_timeout(Some(time_left(deadline)))?;
        match stream.read(&mut bytes[filled..]) {
            Ok(0) => return Err(io::Error::other("it hung up")),
            Ok(count) => filled += count,
            Err(_) if Instant::now() >= deadline => return Err(io::Error::other("it is silent")),
            Err(error) if is_transient(&error) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(bytes)
}
