//! Messages between a test and its child processes, as lines of JSON on loopback.

use std::net::Ipv4Addr;

use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
};

pub struct Wire(BufReader<TcpStream>);

impl Wire {
    pub async fn listen() -> (TcpListener, u16) {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.expect("a port is free");
        let port = listener.local_addr().expect("the listener is bound").port();
        (listener, port)
    }

    pub async fn accept(listener: &TcpListener) -> Self {
        Self::new(listener.accept().await.expect("a child connects").0)
    }

    pub async fn connect(port: u16) -> Self {
        Self::new(TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await.expect("the test listens"))
    }

    fn new(stream: TcpStream) -> Self {
        let _ = stream.set_nodelay(true);
        Self(BufReader::new(stream))
    }

    /// A peer that is gone shows at the next [`receive`](Self::receive).
    pub async fn send(&mut self, message: &impl Serialize) {
        let line = serde_json::to_string(message).expect("a message is plain data") + "\n";
        let _ = self.0.write_all(line.as_bytes()).await;
    }

    /// The next message, or `None` if the peer is gone.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> Option<T> {
        let mut line = String::new();
        self.0.read_line(&mut line).await.ok()?;
        Some(serde_json::from_str(line.strip_suffix('\n')?).expect("the peer keeps the protocol"))
    }
}
