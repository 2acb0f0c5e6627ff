use rustls::{
    DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{
        CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature,
    },
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
};

/// The usual checks, with two more ways to pass that hosted servers need:
///
/// - A server may show one of the trusted certificates itself, whatever name that bears.
/// - A server that was announced by its IP address may bear a name from the URL.
#[derive(Debug)]
pub(super) struct Verifier {
    algorithms: WebPkiSupportedAlgorithms,
    /// `None` accepts any certificate.
    trusted: Option<Vec<CertificateDer<'static>>>,
    roots: RootCertStore,
    hosts: Vec<ServerName<'static>>,
}

impl Verifier {
    pub(super) fn new(
        provider: &CryptoProvider,
        trusted: Option<Vec<CertificateDer<'static>>>,
        hosts: Vec<ServerName<'static>>,
    ) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trusted.iter().flatten().cloned());
        Self { algorithms: provider.signature_verification_algorithms, trusted, roots, hosts }
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if self.trusted.as_ref().is_some_and(|trusted| trusted.iter().all(|it| it != shown)) {
            let (shown, all) = (&ParsedCertificate::try_from(shown)?, self.algorithms.all);
            verify_server_cert_signed_by_trust_anchor(shown, &self.roots, intermediates, now, all)?;
            let was_announced =
                matches!(name, ServerName::IpAddress(_)) && self.hosts.iter().all(|it| it != name);
            if !(was_announced && self.hosts.iter().any(|it| verify_server_name(shown, it).is_ok()))
            {
                verify_server_name(shown, name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        shown: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, shown, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        shown: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, shown, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
