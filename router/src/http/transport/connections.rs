//! Accepts connections, and closes those on which no request comes or no answer is read.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::Request;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, watch};

use super::write_timeout::WriteTimeout;

/// In each request's extensions. It resets the connection, which frees whatever waits to be sent.
#[derive(Clone, Default)]
pub struct HangUp(Arc<Notify>);

impl HangUp {
    pub fn now(&self) {
        self.0.notify_one();
    }
}

/// Serves until `close` is true. The port and each connection hold a receiver of it for as long as they are open.
pub async fn serve(mut listener: TcpListener, routes: Router, patience: Duration, mut close: watch::Receiver<bool>) {
    loop {
        // axum's `accept` waits out errors, such as having no file to spare.
        let (stream, _) = tokio::select! {
            accepted = Listener::accept(&mut listener) => accepted,
            () = closing(&mut close) => return,
        };
        tokio::spawn(connection(stream, routes.clone(), patience, close.clone()));
    }
}

async fn connection(stream: TcpStream, routes: Router, patience: Duration, mut close: watch::Receiver<bool>) {
    // Tokens are tiny writes, which Nagle's algorithm would hold back. It only fails on a socket that is dead.
    let _ = stream.set_nodelay(true);
    let (hang_up, routes) = (HangUp::default(), TowerToHyperService::new(routes));
    let service = service_fn(|mut request: Request<_>| {
        request.extensions_mut().insert(hang_up.clone());
        routes.call(request)
    });
    // The time runs from the connection's start or its last answer until a request's head is complete.
    let mut connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(patience)
        .serve_connection(TokioIo::new(WriteTimeout::new(stream, patience)), service);
    let mut is_closing = false;
    loop {
        tokio::select! {
            _ = &mut connection => return,
            () = hang_up.0.notified() => return connection.into_parts().io.inner().reset(),
            () = closing(&mut close), if !is_closing => is_closing = true,
        }
        Pin::new(&mut connection).graceful_shutdown();
    }
}

async fn closing(close: &mut watch::Receiver<bool>) {
    let _ = close.wait_for(|&close| close).await;
}
