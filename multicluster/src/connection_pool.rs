//! Distributes requests over several HTTP/2 connections.
//!
//! kube-apiserver allows 100 streams per HTTP/2 connection, and hyper opens no second connection at that limit, so
//! watches of many kinds would block all other requests.

use crate::client::Transport;
use parking_lot::Mutex;
use std::sync::Arc;

const MAX_STREAMS_PER_CONNECTION: usize = 64;

/// Each clone outside the pool counts as one in-flight request on the transport.
pub(crate) type PooledTransport = Arc<Transport>;

pub(crate) struct ConnectionPool {
    transports: Mutex<Vec<PooledTransport>>,
    build_transport: Box<dyn Fn() -> Option<Transport> + Send + Sync>,
}

impl ConnectionPool {
    /// If `build_transport` returns `None`, `first` takes the excess requests.
    pub fn new(first: Transport, build_transport: impl Fn() -> Option<Transport> + Send + Sync + 'static) -> Self {
        Self { transports: Mutex::new(vec![Arc::new(first)]), build_transport: Box::new(build_transport) }
    }

    pub fn acquire(&self) -> PooledTransport {
        let mut transports = self.transports.lock();
        let available_index = transports
            .iter()
            .position(|transport| Arc::strong_count(transport) <= MAX_STREAMS_PER_CONNECTION)
            .or_else(|| {
                transports.push(Arc::new((self.build_transport)()?));
                Some(transports.len() - 1)
            });
        transports[available_index.unwrap_or(0)].clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_transport_gets_no_more_requests_until_one_ends() {
        let transport = || Transport::new(tower::service_fn(|_| async { Err("unused".into()) }));
        let pool = ConnectionPool::new(transport(), move || Some(transport()));
        let mut acquired: Vec<_> = (0..=MAX_STREAMS_PER_CONNECTION).map(|_| pool.acquire()).collect();
        assert!(
            Arc::ptr_eq(&acquired[0], &acquired[MAX_STREAMS_PER_CONNECTION - 1])
                && !Arc::ptr_eq(&acquired[0], &acquired[MAX_STREAMS_PER_CONNECTION])
        );
        acquired.remove(1);
        assert!(Arc::ptr_eq(&acquired[0], &pool.acquire()));
    }
}
