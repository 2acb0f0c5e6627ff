//! The shop of the last release, built from the git history and kept in the target directory.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::OnceLock,
};

use crate::support::sale::cargo;

const RELEASE: &str = "c2979e3";
/// Not `shop`, which would replace this version's binary.
const EXAMPLE: &str = "released-shop";

pub fn old_shop_command() -> Command {
    static BINARY: OnceLock<PathBuf> = OnceLock::new();
    Command::new(BINARY.get_or_init(|| {
        let binary = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("shop-{RELEASE}"));
        if !binary.exists() {
            build(&binary);
        }
        binary
    }))
}

fn build(binary: &Path) {
    let scratch = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let (target, source) = (scratch.join(".."), scratch.join(format!("release-{RELEASE}")));
    let archive = source.join("source.tar");
    fs::create_dir_all(&source).expect("the target directory is writable");

    let mut git = Command::new("git");
    git.current_dir(env!("CARGO_MANIFEST_DIR")).args(["archive", RELEASE, "-o"]).arg(&archive);
    let advice =
        "this test needs a clone with its history; in a shallow one, `git fetch --unshallow`";
    run(&mut git, &format!("cannot read the release, commit {RELEASE}: {advice}"));
    run(Command::new("tar").current_dir(&source).arg("-xf").arg(archive), "cannot unpack it");
    // Otherwise cargo takes it for a stray member of our workspace.
    let manifest = fs::read_to_string(source.join("Cargo.toml")).expect("it has a manifest");
    fs::write(source.join("Cargo.toml"), manifest + "\n[workspace]\n").expect("it is writable");
    let mut copy = Command::new("cp");
    run(copy.current_dir(source.join("examples")).args(["-R", "shop/.", EXAMPLE]), "cannot copy");

    // In our own target directory, where most of its dependencies are compiled already.
    let mut cargo = cargo();
    cargo.current_dir(source).args(["build", "--locked", "--all-features", "--example", EXAMPLE]);
    run(cargo.arg("--target-dir").arg(&target), "the release does not build");
    fs::rename(target.join("debug/examples").join(EXAMPLE), binary).expect("cargo made the shop");
}

fn run(command: &mut Command, failure: &str) {
    let output = command.output().unwrap_or_else(|error| panic!("{failure}: {command:?}: {error}"));
    assert!(output.status.success(), "{failure}\n{}", String::from_utf8_lossy(&output.stderr));
}
