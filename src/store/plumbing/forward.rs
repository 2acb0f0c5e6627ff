use std::sync::Arc;

use crate::store::Store;

/// Implements [`Store`] for a wrapper by passing each call to the store inside it.
///
/// The methods are spelt as `async_trait` would, so that their futures are not boxed again.
macro_rules! forward_store {
    ($(<$generic:ident>)? for $wrapper:ty, |$this:ident| $inner:expr) => {
        const _: () = {
            use futures_util::future::BoxFuture;
            use $crate::store::{Capabilities, Inspection, KeyReport, Listener, Op, Page, Reply, Store, StoreError};

            impl$(<$generic: Store + ?Sized>)? Store for $wrapper {
                fn capabilities(&self) -> Capabilities {
                    let $this = self;
                    $inner.capabilities()
                }

                fn apply_now(&self, op: &Op) -> Result<Reply, StoreError> {
                    let $this = self;
                    $inner.apply_now(op)
                }

                forward_store!($this, $inner, check() -> Result<(), StoreError>);
                forward_store!($this, $inner, listen(listener: Listener) -> ());
                forward_store!($this, $inner, apply<'a>(batch: &'a [Op])
                    -> Result<Vec<Result<Reply, StoreError>>, StoreError>);
                forward_store!($this, $inner, inspect<'a>(name: &'a str)
                    -> Result<Inspection, StoreError>);
                forward_store!($this, $inner, force_release<'a>(name: &'a str)
                    -> Result<usize, StoreError>);
                forward_store!($this, $inner, describe<'a>(name: &'a str)
                    -> Result<KeyReport, StoreError>);
                forward_store!($this, $inner,
                    list<'a, 'b>(prefix: &'a str, cursor: Option<&'b str>, limit: usize)
                    -> Result<Page<String>, StoreError>);
                forward_store!($this, $inner, guarantees() -> Result<Vec<String>, StoreError>);
            }
        };
    };
    ($this:ident, $inner:expr,
        $method:ident$(<$($borrow:lifetime),+>)?($($argument:ident: $type:ty),*) -> $output:ty
    ) => {
        fn $method<'store, $($($borrow,)+)? 'call>(
            &'store self,
            $($argument: $type),*
        ) -> BoxFuture<'call, $output>
        where
            'store: 'call,
            $($($borrow: 'call,)+)?
            Self: 'call,
        {
            let $this = self;
            $inner.$method($($argument),*)
        }
    };
}
pub(in crate::store) use forward_store;

forward_store!(<S> for Arc<S>, |this| **this);
forward_store!(for Box<dyn Store>, |this| **this);
