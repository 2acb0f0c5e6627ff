//! A loopback TCP proxy that misbehaves on demand.
//!
//! It runs on a thread of its own, so it works while the test's runtime is blocked. Each call has
//! taken effect when it returns.

use std::{
    net::Ipv4Addr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
    runtime::Runtime,
    sync::{mpsc, watch},
    task::JoinHandle,
    time::{Instant, sleep_until},
};

use super::process::{eventually, free_port};

/// How much of a connection's first requests is kept for [`Proxy::inject_matching`].
const TRANSCRIPT_LEN: usize = 64 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Requests,
    Replies,
    Both,
}

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// Everything arrives this much later.
    Delay(Direction, Duration),
    /// Nothing arrives until [`Proxy::heal`], and then all of it does, even if its sender is gone.
    Hold(Direction),
    /// Nothing arrives. TCP has no gaps, so a stream that lost bytes stays silent after healing.
    Drop(Direction),
    /// The connection is reset. A request that triggers this never arrives.
    Cut,
    /// Requests arrive, and the connection is reset in place of the next reply.
    CutAtReply,
}

pub struct Proxy {
    port: u16,
    shared: Arc<Shared>,
    acceptor: Mutex<Option<JoinHandle<()>>>,
    runtime: Option<Runtime>,
}

/// Tells whether a fault from [`Proxy::inject_once`] has struck.
#[derive(Clone, Default)]
pub struct Trigger(Arc<AtomicBool>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    bytes: [AtomicUsize; 2],
}

#[derive(Default)]
struct State {
    target: u16,
    for_new_links: Faults,
    rules: Vec<Rule>,
    links: Vec<Arc<Link>>,
}

struct Rule {
    pattern: Vec<u8>,
    fault: Fault,
    once: Option<Trigger>,
}

#[derive(Default)]
struct Link {
    faults: watch::Sender<Faults>,
    transcript: Mutex<Vec<u8>>,
    client_left: AtomicBool,
}

#[derive(Clone, Copy, Default)]
struct Faults {
    flows: [Flow; 2],
    cut: bool,
    cut_at_reply: bool,
}

#[derive(Clone, Copy, Default)]
struct Flow {
    delay: Duration,
    held: bool,
    dropped: bool,
}

impl Proxy {
    /// A healthy proxy in front of a loopback port.
    pub fn start(target: u16) -> Self {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
        let runtime = Some(runtime.expect("the proxy's runtime starts"));
        let proxy =
            Self { port: free_port(), shared: Arc::default(), acceptor: Mutex::new(None), runtime };
        proxy.retarget(target);
        proxy.heal();
        proxy
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// `127.0.0.1:port`.
    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    /// Sends new connections to another loopback port. Open ones stay where they are.
    pub fn retarget(&self, target: u16) {
        self.shared.state.lock().target = target;
    }

    /// Strikes every connection, and new ones too until healed.
    pub fn inject(&self, fault: Fault) {
        self.shared.state.lock().for_new_links.add(fault);
        self.inject_open(fault);
    }

    /// Strikes the connections that are open now, and spares new ones.
    pub fn inject_open(&self, fault: Fault) {
        self.shared.state.lock().links.iter().for_each(|link| link.strike(fault));
    }

    /// Strikes each connection whose client has sent `pattern`, or sends it before healing.
    /// Returns how many it struck at once.
    pub fn inject_matching(&self, pattern: impl AsRef<[u8]>, fault: Fault) -> usize {
        let pattern = pattern.as_ref().to_vec();
        let mut state = self.shared.state.lock();
        let matching =
            state.links.iter().filter(|link| contains(&link.transcript.lock(), &pattern));
        let struck = matching.inspect(|link| link.strike(fault)).count();
        state.rules.push(Rule { pattern, fault, once: None });
        struck
    }

    /// Strikes the one connection that next sends `pattern`, just before that request passes.
    /// Several calls with one pattern strike one request each.
    pub fn inject_once(&self, pattern: impl AsRef<[u8]>, fault: Fault) -> Trigger {
        let trigger = Trigger::default();
        let rule = Rule { pattern: pattern.as_ref().to_vec(), fault, once: Some(trigger.clone()) };
        self.shared.state.lock().rules.push(rule);
        trigger
    }

    /// Resets the open connections. New ones work.
    pub fn cut(&self) {
        self.inject_open(Fault::Cut);
    }

    /// Swallows all traffic, and closes nothing.
    pub fn blackhole(&self) {
        self.inject(Fault::Drop(Direction::Both));
    }

    /// Resets the open connections and closes the port, like a server that is down.
    pub fn refuse(&self) {
        self.inject(Fault::Cut);
        if let Some(acceptor) = self.acceptor.lock().take() {
            acceptor.abort();
            while !acceptor.is_finished() {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    }

    /// Ends every fault, and delivers what was held back.
    pub fn heal(&self) {
        let mut state = self.shared.state.lock();
        state.for_new_links = Faults::default();
        state.rules.clear();
        for link in &state.links {
            link.faults
                .send_modify(|faults| *faults = Faults { cut: faults.cut, ..Faults::default() });
        }
        drop(state);
        self.acceptor.lock().get_or_insert_with(|| {
            let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, self.port));
            let listener = listener.expect("the proxy's port is reserved");
            listener.set_nonblocking(true).expect("a listener can be non-blocking");
            let runtime = self.runtime.as_ref().expect("only drop takes the runtime");
            runtime.spawn(accept(listener, self.shared.clone()))
        });
    }

    /// How many connections clients have open.
    pub fn connections(&self) -> usize {
        let state = self.shared.state.lock();
        state.links.iter().filter(|link| !link.client_left.load(SeqCst)).count()
    }

    /// How many bytes have reached the proxy, whether or not it passed them on.
    pub fn bytes(&self, direction: Direction) -> usize {
        direction.sides().iter().map(|&side| self.shared.bytes[side].load(SeqCst)).sum()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        // A plain drop would panic inside the test's runtime.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

impl Trigger {
    pub fn has_fired(&self) -> bool {
        self.0.load(SeqCst)
    }

    pub async fn fired(&self) {
        eventually("the proxy sees the awaited request", async || self.has_fired()).await;
    }
}

const REQUESTS: usize = 0;
const REPLIES: usize = 1;

impl Direction {
    fn sides(self) -> &'static [usize] {
        match self {
            Direction::Requests => &[REQUESTS],
            Direction::Replies => &[REPLIES],
            Direction::Both => &[REQUESTS, REPLIES],
        }
    }
}

impl Faults {
    fn add(&mut self, fault: Fault) {
        let mut change = |direction: Direction, change: &dyn Fn(&mut Flow)| {
            direction.sides().iter().for_each(|&side| change(&mut self.flows[side]));
        };
        match fault {
            Fault::Delay(direction, delay) => change(direction, &|flow| flow.delay = delay),
            Fault::Hold(direction) => change(direction, &|flow| flow.held = true),
            Fault::Drop(direction) => change(direction, &|flow| flow.dropped = true),
            Fault::Cut => self.cut = true,
            Fault::CutAtReply => self.cut_at_reply = true,
        }
    }
}

impl Link {
    fn strike(&self, fault: Fault) {
        self.faults.send_modify(|faults| faults.add(fault));
    }

    fn match_request(&self, request: &[u8], shared: &Shared) {
        let mut state = shared.state.lock();
        let mut transcript = self.transcript.lock();
        if transcript.len() < TRANSCRIPT_LEN {
            transcript.extend_from_slice(request);
        }
        let mut spent = Vec::new();
        state.rules.retain(|rule| {
            if !contains(request, &rule.pattern) || spent.contains(&rule.pattern) {
                return true;
            }
            spent.extend(rule.once.as_ref().map(|_| rule.pattern.clone()));
            self.strike(rule.fault);
            rule.once.as_ref().inspect(|trigger| trigger.0.store(true, SeqCst)).is_none()
        });
    }

    async fn relay(&self, mut client: TcpStream, target: u16, shared: &Shared) {
        if let Ok(mut server) = TcpStream::connect((Ipv4Addr::LOCALHOST, target)).await {
            let _ = (client.set_nodelay(true), server.set_nodelay(true));
            let ((from_client, to_client), (from_server, to_server)) =
                (client.split(), server.split());
            let requests = self.pump(REQUESTS, from_client, to_server, shared);
            let replies = self.pump(REPLIES, from_server, to_client, shared);
            let mut faults = self.faults.subscribe();
            tokio::select! {
                biased;
                _ = faults.wait_for(|faults| faults.cut) => {}
                _ = async { tokio::join!(requests, replies) } => return,
            }
        }
        let _ = client.set_zero_linger();
    }

    async fn pump(
        &self,
        side: usize,
        mut from: ReadHalf<'_>,
        mut to: WriteHalf<'_>,
        shared: &Shared,
    ) {
        let (sender, mut in_transit) = mpsc::unbounded_channel();
        let read = async move {
            let mut buffer = vec![0; 64 * 1024];
            let mut has_gap = false;
            while let Ok(len @ 1..) = from.read(&mut buffer).await {
                shared.bytes[side].fetch_add(len, SeqCst);
                if side == REQUESTS {
                    self.match_request(&buffer[..len], shared);
                } else if self.faults.borrow().cut_at_reply {
                    self.strike(Fault::Cut);
                }
                let flow = self.faults.borrow().flows[side];
                has_gap |= flow.dropped;
                if !has_gap {
                    let _ = sender.send((Instant::now() + flow.delay, buffer[..len].to_vec()));
                }
            }
            self.client_left.fetch_or(side == REQUESTS, SeqCst);
        };
        let write = async {
            let mut faults = self.faults.subscribe();
            while let Some((due, chunk)) = in_transit.recv().await {
                if due > Instant::now() {
                    sleep_until(due).await;
                }
                let _ = faults.wait_for(|faults| !faults.cut && !faults.flows[side].held).await;
                let _ = to.write_all(&chunk).await;
            }
            // The end of a stream is traffic too.
            let _ = faults.wait_for(|now| !now.flows[side].held && !now.flows[side].dropped).await;
            let _ = to.shutdown().await;
        };
        tokio::join!(read, write);
    }
}

async fn accept(listener: std::net::TcpListener, shared: Arc<Shared>) {
    let listener = TcpListener::from_std(listener).expect("the listener joins the runtime");
    loop {
        let Ok((client, _)) = listener.accept().await else { continue };
        let mut state = shared.state.lock();
        let link = Link { faults: watch::Sender::new(state.for_new_links), ..Link::default() };
        let (link, target, shared) = (Arc::new(link), state.target, shared.clone());
        state.links.push(link.clone());
        tokio::spawn(async move {
            link.relay(client, target, &shared).await;
            shared.state.lock().links.retain(|other| !Arc::ptr_eq(other, &link));
        });
    }
}

fn contains(bytes: &[u8], pattern: &[u8]) -> bool {
    pattern.is_empty() || bytes.windows(pattern.len()).any(|window| window == pattern)
}
