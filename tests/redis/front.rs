//! A proxy that gives a real server the traits of a hosted one.
//!
//! It rewrites only requests. A refusal or a doctored `INFO` becomes a script with that result, so
//! replies keep their order.

use std::{collections::HashMap, net::Ipv4Addr, sync::Arc};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream, tcp::OwnedReadHalf},
    task::JoinSet,
};

use crate::support::process::free_port;

/// Stands in for `redis` in a script. It has no version number, like that of Redis 6.
const STRICT: &str = r"
local function vetted(command, key, ...)
  for _, word in ipairs({ ... }) do
    if word == 'PXAT' or word == 'GT' then error('ERR syntax error') end
  end
  local declared = command == 'TIME' or command == 'PUBLISH'
  for _, name in ipairs(KEYS) do declared = declared or name == key end
  if not declared then error('script tried accessing undeclared key') end
  if key then return command, key, ... end
  return command
end
local server = redis
local redis = {
  call = function(...) return server.call(vetted(...)) end,
  pcall = function(...) return server.pcall(vetted(...)) end,
}
";

#[derive(Clone, Copy, Default)]
pub struct Traits {
    /// Commands that are unknown.
    pub lacks: &'static [&'static str],
    /// Lua patterns in `INFO`, each with its replacement.
    pub info: &'static [(&'static str, &'static str)],
    /// Whether a script's keys must share a slot.
    pub one_slot: bool,
    /// Whether a script may use only declared keys, and only the options of Redis 6.0.
    pub strict: bool,
}

pub struct Front {
    pub port: u16,
    shared: Arc<Shared>,
    _task: JoinSet<()>,
}

#[derive(Default)]
struct Shared {
    traits: Traits,
    /// The hash of each script that was rewritten, by that of the original.
    hashes: Mutex<HashMap<Vec<u8>, Vec<u8>>>,
    commands: Mutex<usize>,
}

type Command = Vec<Vec<u8>>;

impl Front {
    pub async fn start(target: u16, traits: Traits) -> Self {
        let (port, shared) = (free_port(), Arc::new(Shared { traits, ..Shared::default() }));
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await.unwrap();
        let (mut task, state) = (JoinSet::new(), shared.clone());
        task.spawn(async move {
            let mut links = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                links.spawn(relay(client, target, state.clone()));
            }
        });
        Self { port, shared, _task: task }
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// How many commands clients have sent.
    pub fn commands(&self) -> usize {
        *self.shared.commands.lock()
    }
}

async fn relay(client: TcpStream, target: u16, shared: Arc<Shared>) -> Option<()> {
    let server = TcpStream::connect((Ipv4Addr::LOCALHOST, target)).await.ok()?;
    client.set_nodelay(true).and(server.set_nodelay(true)).ok()?;
    let ((requests, mut to_client), (mut replies, mut to_server)) =
        (client.into_split(), server.into_split());
    let mut requests = BufReader::new(requests);
    let forward = async {
        loop {
            let command = shared.rewrite(read_command(&mut requests).await?);
            let packed = redis::Cmd::new().arg(command).get_packed_command();
            to_server.write_all(&packed).await.ok()?;
        }
    };
    tokio::select! {
        end = forward => end,
        _ = tokio::io::copy(&mut replies, &mut to_client) => None,
    }
}

async fn read_command(requests: &mut BufReader<OwnedReadHalf>) -> Option<Command> {
    let mut command = Vec::new();
    for _ in 0..read_length(requests).await? {
        let mut word = vec![0; read_length(requests).await? + 2];
        requests.read_exact(&mut word).await.ok()?;
        word.truncate(word.len() - 2);
        command.push(word);
    }
    Some(command)
}

async fn read_length(requests: &mut BufReader<OwnedReadHalf>) -> Option<usize> {
    let mut line = String::new();
    requests.read_line(&mut line).await.ok()?;
    line.get(1..)?.trim().parse().ok()
}

impl Shared {
    fn rewrite(&self, mut command: Command) -> Command {
        *self.commands.lock() += 1;
        let (name, traits) = (String::from_utf8_lossy(&command[0]).to_uppercase(), self.traits);
        let script = |text: String| vec![b"EVAL".into(), text.into(), b"0".into()];
        let refusal = |text: &str| script(format!("return {{ err = \"{text}\" }}"));
        match &*name {
            name if traits.lacks.contains(&name) => refusal("ERR unknown command"),
            "INFO" => {
                let edits = traits.info.iter().map(|(from, to)| format!(":gsub('{from}', '{to}')"));
                script(format!("return (redis.call('INFO'){})", String::from_iter(edits)))
            }
            "EVAL" | "EVALSHA" if traits.one_slot && spans_slots(&command) => {
                refusal("CROSSSLOT Keys in request don't hash to the same slot")
            }
            "EVAL" if traits.strict => {
                let strict = [STRICT.as_bytes(), &command[1]].concat();
                self.hashes.lock().insert(hash(&command[1]), hash(&strict));
                command[1] = strict;
                command
            }
            "EVALSHA" if traits.strict => {
                self.hashes.lock().get(&command[1]).inspect(|&hash| command[1].clone_from(hash));
                command
            }
            _ => command,
        }
    }
}

fn hash(script: &[u8]) -> Vec<u8> {
    redis::Script::new(str::from_utf8(script).unwrap()).get_hash().into()
}

fn spans_slots(command: &Command) -> bool {
    let count: usize = str::from_utf8(&command[2]).unwrap().parse().unwrap();
    let slot = |key: &Vec<u8>| redis::cluster_routing::Slot::for_key(key);
    command[3..3 + count].iter().any(|key| slot(key) != slot(&command[3]))
}
