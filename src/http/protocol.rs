use http::{HeaderMap, header};

/// What a client speaks, and so how it has to be refused.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Protocol {
    Http,
    Grpc,
    GrpcWeb,
    GrpcWebText,
}

impl Protocol {
    pub fn of(request: &HeaderMap) -> Self {
        let Some(sent) = request.get(header::CONTENT_TYPE) else { return Self::Http };
        let is_sent = |protocol: &Self| {
            let name = protocol.content_type().as_bytes();
            sent.as_bytes().split_at_checked(name.len()).is_some_and(|(start, rest)| {
                matches!(rest, [] | [b'+' | b';' | b' ', ..]) && start.eq_ignore_ascii_case(name)
            })
        };
        [Self::Grpc, Self::GrpcWeb, Self::GrpcWebText]
            .into_iter()
            .find(is_sent)
            .unwrap_or(Self::Http)
    }

    pub fn is_grpc(self) -> bool {
        self != Self::Http
    }

    /// That of a refusal.
    pub fn content_type(self) -> &'static str {
        match self {
            Self::Http => "application/problem+json",
            Self::Grpc => "application/grpc",
            Self::GrpcWeb => "application/grpc-web",
            Self::GrpcWebText => "application/grpc-web-text",
        }
    }
}
