//! The "network": a loopback proxy that delays each direction by a fixed time.
//!
//! One thread sleeps in `epoll` on the sockets and on a `timerfd`. Each chunk is delayed from when
//! it arrived, so requests pipeline as on a real link.

use std::{
    collections::{HashMap, VecDeque},
    io::{self, ErrorKind, Read, Write},
    net::{Ipv4Addr, SocketAddr},
    os::fd::{AsRawFd, OwnedFd},
    thread,
    time::{Duration, Instant},
};

use mio::{
    Events, Interest, Poll, Token, Waker,
    net::{TcpListener, TcpStream},
    unix::SourceFd,
};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

const STOP: Token = Token(usize::MAX - 1);
const TIMER: Token = Token(usize::MAX - 2);

/// Stops when it is dropped.
pub struct Network {
    /// The port that leads to each target.
    pub ports: Vec<u16>,
    stop: Waker,
}

impl Network {
    pub fn start(targets: &[u16], delay: Duration) -> io::Result<Self> {
        let poll = Poll::new()?;
        let stop = Waker::new(poll.registry(), STOP)?;
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        poll.registry().register(&mut SourceFd(&timer.as_raw_fd()), TIMER, Interest::READABLE)?;
        let (mut listeners, mut ports) = (Vec::new(), Vec::new());
        for (index, &target) in targets.iter().enumerate() {
            let mut listener = TcpListener::bind(loopback(0))?;
            poll.registry().register(&mut listener, Token(index), Interest::READABLE)?;
            ports.push(listener.local_addr()?.port());
            listeners.push((listener, target));
        }
        let next_token = listeners.len().next_multiple_of(2);
        let (ends, in_transit) = (HashMap::new(), VecDeque::new());
        let relay = Relay { delay, poll, timer, listeners, ends, next_token, in_transit };
        let thread = thread::Builder::new().name("network".to_owned());
        thread.spawn(|| relay.run().expect("the network runs"))?;
        Ok(Self { ports, stop })
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        let _ = self.stop.wake();
    }
}

struct Relay {
    delay: Duration,
    poll: Poll,
    timer: OwnedFd,
    listeners: Vec<(TcpListener, u16)>,
    /// The two ends of a connection have tokens that differ in their last bit.
    ends: HashMap<usize, End>,
    next_token: usize,
    in_transit: VecDeque<Chunk>,
}

struct End {
    socket: TcpStream,
    unsent: Vec<u8>,
}

struct Chunk {
    due: Instant,
    to: usize,
    /// Empty once the sender has closed.
    bytes: Vec<u8>,
}

impl Relay {
    fn run(mut self) -> io::Result<()> {
        let (mut events, mut buffer) = (Events::with_capacity(1024), vec![0; 1 << 16]);
        let mut alarm = None;
        loop {
            match self.poll.poll(&mut events, None) {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                outcome => outcome?,
            }
            for event in &events {
                match event.token() {
                    STOP => return Ok(()),
                    TIMER => alarm = None,
                    Token(index) if index < self.listeners.len() => self.accept(index)?,
                    Token(token) => {
                        self.receive(token, &mut buffer, event.is_read_closed());
                        self.send(token);
                    }
                }
            }
            self.deliver();
            if let Some(next) = self.in_transit.front().filter(|next| alarm != Some(next.due)) {
                alarm = Some(next.due);
                self.set_alarm(next.due)?;
            }
        }
    }

    fn accept(&mut self, index: usize) -> io::Result<()> {
        let (listener, target) = &self.listeners[index];
        while let Ok((client, _)) = listener.accept() {
            let Ok(server) = TcpStream::connect(loopback(*target)) else { continue };
            for mut socket in [client, server] {
                socket.set_nodelay(true)?;
                let interest = Interest::READABLE | Interest::WRITABLE;
                self.poll.registry().register(&mut socket, Token(self.next_token), interest)?;
                self.ends.insert(self.next_token, End { socket, unsent: Vec::new() });
                self.next_token += 1;
            }
        }
        Ok(())
    }

    fn receive(&mut self, token: usize, buffer: &mut [u8], closing: bool) {
        let Some(end) = self.ends.get_mut(&token) else { return };
        loop {
            let length = match end.socket.read(buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                outcome => outcome.unwrap_or(0),
            };
            let bytes = buffer[..length].to_vec();
            self.in_transit.push_back(Chunk {
                due: Instant::now() + self.delay,
                to: token ^ 1,
                bytes,
            });
            // A short read has emptied the socket, and saves asking again.
            if length == 0 || (length < buffer.len() && !closing) {
                return;
            }
        }
    }

    fn deliver(&mut self) {
        while let Some(chunk) = self.in_transit.pop_front_if(|chunk| chunk.due <= Instant::now()) {
            if chunk.bytes.is_empty() {
                self.ends.remove(&chunk.to);
                self.ends.remove(&(chunk.to ^ 1));
            } else if let Some(end) = self.ends.get_mut(&chunk.to) {
                end.unsent.extend(chunk.bytes);
                self.send(chunk.to);
            }
        }
    }

    /// What the socket does not take is sent at its next event. A broken one is closed by reading.
    fn send(&mut self, token: usize) {
        let Some(end) = self.ends.get_mut(&token) else { return };
        while !end.unsent.is_empty()
            && let Ok(length @ 1..) = end.socket.write(&end.unsent)
        {
            end.unsent.drain(..length);
        }
    }

    fn set_alarm(&self, due: Instant) -> io::Result<()> {
        // Zero would turn the timer off.
        let left = due.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1));
        let it_value = Timespec::try_from(left).expect("the delay is short");
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once)?;
        Ok(())
    }
}

fn loopback(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}
