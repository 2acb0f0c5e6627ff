//! One Redis server, as every topology and Redlock use it.
//!
//! A [`Node`] finds its server through an [`Authority`], and keeps a [`Session`] with it. The
//! session knows what kind of server it is, and its [`Standing`](standing::Standing) says what a
//! grant there needs. A [`Call`] runs one script, and carries what the [`Context`] has seen of the
//! server's counter, so that the script can tell a loss of data.

mod admin;
mod authority;
mod call;
mod channel;
mod context;
mod dial;
pub mod error;
mod facts;
mod node;
mod report;
mod session;
mod slots;
mod standing;
mod tls;
mod url;
mod wakeups;
mod watch;

pub(in crate::store) use self::{
    admin::Request,
    authority::{Authority, FixedAddress, Oversight, Verdict, canvass},
    call::{Answer, Call, Effect, Script, View, script},
    context::Context,
    dial::{Address, Dialer, Endpoint},
    facts::Shape,
    node::Node,
    report::{next_cursor, read_cursor},
    session::Session,
    slots::Slot,
    url::{Kind, RedisUrl},
    wakeups::pass_on_wakeups,
    watch::keep_watch,
};
