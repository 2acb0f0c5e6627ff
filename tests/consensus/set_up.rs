//! URLs, TLS, credentials and the fence floor.

use std::fs;

use etcd_client::Permission;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;
use tower_lock::store::{Store, StoreError};

use crate::{
    backend::Backend,
    instance::Instance,
    support::{
        etcd::EtcdServer,
        process::{free_port, temp_dir},
        zookeeper::ZooKeeperServer,
    },
};

on_both! {
    fences_exceed_the_floor_even_where_it_is_not_given_again,
    roots_keep_their_locks_apart,
}

const PASSWORD: &str = "s3cr@t/:ü";
const ESCAPED_PASSWORD: &str = "s3cr%40t%2F%3A%C3%BC";

async fn fences_exceed_the_floor_even_where_it_is_not_given_again<B: Backend>() {
    let server = B::start().await;
    // As another store leaves it: microseconds times 1024, plus a place in a turn.
    let mut fence = 1_800_000_000_000_000 * 1024 + 1023;
    for parameters in [&format!("?fence_floor={fence}"), "", "?fence_floor=5"] {
        let instance = Instance::start::<B>(&(server.url() + parameters)).await;
        let (claim, grant) = instance.take("key").await;
        assert!(grant * 1024 > fence && grant < 1 << 53, "{grant} with {parameters:?}");
        fence = grant * 1024 + 1023;
        instance.withdraw(&claim).await;
    }
}

async fn roots_keep_their_locks_apart<B: Backend>() {
    let server = B::start().await;
    let start = async |root| Instance::start::<B>(&(server.url() + root)).await;
    let (one, other) = (start("/shop/live").await, start("/shop/test").await);
    one.take("key").await;
    other.take("key").await;
    assert_eq!(start("/shop/live/").await.claims("key").await, (1, 0));
}

#[test]
fn a_bad_url_is_refused_by_its_cause_and_without_its_password() {
    fn check<B: Backend>() {
        for (rest, cause) in [
            ("", "host"),
            ("app:s3cr@one:1,", "host"),
            ("app:s3cr@one:port", "port"),
            ("app:12/s3cr@one", "percent-encode"),
            ("app:12?s3cr@one", "percent-encode"),
            ("s3cr@one", "user:password"),
            ("app:s3cr@one?fence_flor=1", "`fence_flor`"),
            ("one?fence_floor=-1", "`fence_floor`"),
            ("one?fence_floor=9223372036854775807", "`fence_floor`"),
            ("one?tls=yes", "`tls`"),
            ("one?tls_cert=a.pem", "`tls_key`"),
            ("one?tls=false&tls_ca=a.pem", "`tls=false`"),
        ] {
            let error = B::store(&format!("{}://{rest}", B::SCHEME)).unwrap_err();
            assert_names(&error, cause);
        }
        let url = format!(" {}://app:s3cr@one, [::1]:7\n", B::SCHEME.to_uppercase());
        let shown = format!("{:?}", B::store(&url).unwrap());
        assert!(
            shown.contains("\"one:2") && shown.contains("[::1]:7") && !shown.contains("s3cr"),
            "{shown}"
        );
    }
    check::<EtcdServer>();
    check::<ZooKeeperServer>();
}

#[tokio::test]
async fn a_closed_port_and_a_missing_file_are_named() {
    async fn check<B: Backend>() {
        let url = B::url_of([format!("127.0.0.1:{}", free_port())]);
        let error = failure::<B>(&url).await;
        assert_names(&error, "refused");
        assert!(error.is_transient());
        assert_names(&failure::<B>(&format!("{url}?tls_ca=missing.pem")).await, "`tls_ca`");
    }
    check::<EtcdServer>().await;
    check::<ZooKeeperServer>().await;
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn etcd_takes_a_user_with_rights_to_the_root_alone() {
    let server = EtcdServer::start().await;
    let mut admin = server.client().await;
    for name in ["root", "app"] {
        admin.user_add(name, PASSWORD, None).await.unwrap();
        admin.role_add(name).await.unwrap();
        admin.user_grant_role(name, name).await.unwrap();
    }
    let rights = Permission::read_write("/tower-lock/").with_prefix();
    admin.role_grant_permission("app", rights).await.unwrap();
    admin.auth_enable().await.unwrap();

    let instance = logs_in::<EtcdServer>(&server.address()).await;
    let elsewhere = format!("etcd://app:{ESCAPED_PASSWORD}@{}/elsewhere", server.address());
    assert_names(&failure::<EtcdServer>(&elsewhere).await, "permission denied");
    // Tokens do not outlive the server.
    server.restart().await;
    instance.take("later").await;
}

#[tokio::test]
#[ignore = "needs zookeeper"]
async fn zookeeper_keeps_the_root_to_the_user_who_made_it() {
    let server = ZooKeeperServer::start().await;
    logs_in::<ZooKeeperServer>(&server.address()).await;
}

async fn logs_in<B: Backend>(address: &str) -> Instance {
    let instance =
        Instance::start::<B>(&B::url_of([format!("app:{ESCAPED_PASSWORD}@{address}")])).await;
    instance.take("key").await;
    assert_eq!(instance.claims("key").await, (1, 0));

    let wrong = failure::<B>(&B::url_of([format!("app:s3cr-wrong@{address}")])).await;
    assert_names(&wrong, "password");
    let anonymous = failure::<B>(&B::url_of([address.to_owned()])).await;
    assert_names(&anonymous, "user");
    assert!(!wrong.is_transient() && !anonymous.is_transient());
    instance
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn etcd_works_over_mutual_tls() {
    let files = Certificates::new();
    let server = EtcdServer::start_tls(&[
        format!("--cert-file={}", files.path("server.pem")),
        format!("--key-file={}", files.path("server.key")),
        format!("--trusted-ca-file={}", files.path("ca.pem")),
        "--client-cert-auth".into(),
    ])
    .await;
    needs_both_certificates::<EtcdServer>(&server.url(), &files).await;
}

#[tokio::test]
#[ignore = "needs zookeeper"]
async fn zookeeper_works_over_mutual_tls() {
    let (files, port) = (Certificates::new(), free_port());
    let _server = ZooKeeperServer::start_configured(&format!(
        "secureClientPort={port}\nsecureClientPortAddress=127.0.0.1\n\
         serverCnxnFactory=org.apache.zookeeper.server.NettyServerCnxnFactory\n\
         ssl.keyStore.location={}\nssl.trustStore.location={}",
        files.path("server-with-key.pem"),
        files.path("ca.pem"),
    ))
    .await;
    needs_both_certificates::<ZooKeeperServer>(&format!("zookeeper://127.0.0.1:{port}"), &files)
        .await;
}

async fn needs_both_certificates<B: Backend>(url: &str, files: &Certificates) {
    let identity =
        format!("tls_cert={}&tls_key={}", files.path("client.pem"), files.path("client.key"));
    let trusting = |files: &Certificates| format!("{url}?tls_ca={}", files.path("ca.pem"));
    Instance::start::<B>(&format!("{}&{identity}", trusting(files))).await.take("key").await;

    let strangers = Certificates::new();
    assert_names(
        &failure::<B>(&format!("{}&{identity}", trusting(&strangers))).await,
        "certificate",
    );
    failure::<B>(&trusting(files)).await;
    failure::<B>(url).await;
}

async fn failure<B: Backend>(url: &str) -> StoreError {
    B::store(url).unwrap().check().await.unwrap_err()
}

#[track_caller]
fn assert_names(error: &StoreError, cause: &str) {
    assert!(error.to_string().contains(cause), "`{error}` does not name {cause}");
    assert!(!format!("{error} {error:?}").contains("s3cr"), "{error:?}");
}

/// A private CA, with a certificate for a server on loopback and one for a client.
struct Certificates(TempDir);

impl Certificates {
    fn new() -> Self {
        let files = Self(temp_dir());
        let write = |name: &str, pem: &str| fs::write(files.path(name), pem).unwrap();
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority =
            CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
        write("ca.pem", &authority.pem());
        for name in ["server", "client"] {
            let key = KeyPair::generate().unwrap();
            let mut params = CertificateParams::new(["127.0.0.1".into()]).unwrap();
            params.distinguished_name.push(DnType::CommonName, name);
            let (cert, key) =
                (params.signed_by(&key, &authority).unwrap().pem(), key.serialize_pem());
            write(&format!("{name}.pem"), &cert);
            write(&format!("{name}.key"), &key);
            write(&format!("{name}-with-key.pem"), &(key + &cert));
        }
        files
    }

    fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }
}
