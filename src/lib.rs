//! A Tower layer that holds a distributed lock on the resource that a request names.
#![cfg_attr(docsrs, feature(doc_cfg))]

pub mod store;
