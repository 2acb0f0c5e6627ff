//! Runs the current test again in a child process, where it plays another part.

use std::{
    env,
    process::{Command, Stdio},
};

use serde::{Serialize, de::DeserializeOwned};

const VARIABLE: &str = "TOWER_LOCK_TEST_ROLE";

/// The orders of this process, if it is such a child. A test asks before it does anything else.
pub fn assigned<T: DeserializeOwned>() -> Option<T> {
    Some(serde_json::from_str(&env::var(VARIABLE).ok()?).expect("the parent wrote the orders"))
}

/// The command for a child with these orders and variables. Call it on the test's own thread.
pub fn command(variables: &[(&str, &str)], orders: &impl Serialize) -> Command {
    assert!(env::var_os(VARIABLE).is_none(), "a child must not start children");
    let test = std::thread::current();
    let test = test.name().expect("the test runner names a thread after its test");
    let mut command = Command::new(env::current_exe().expect("the test binary has a path"));
    command.args(["--exact", test, "--include-ignored", "--nocapture"]);
    command.env(VARIABLE, serde_json::to_string(orders).expect("orders are plain data"));
    command.envs(variables.iter().copied()).stdin(Stdio::null()).stdout(Stdio::null());
    command
}
