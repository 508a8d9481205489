//! Accepts connections, and closes those on which no request comes or no answer is read.

use std::pin::pin;
use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use super::write_timeout::WriteTimeout;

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
    // The time runs from the connection's start or its last answer until a request's head is complete.
    let mut connection = pin!(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(patience)
            .serve_connection(TokioIo::new(WriteTimeout::new(stream, patience)), TowerToHyperService::new(routes))
    );
    tokio::select! {
        _ = connection.as_mut() => return,
        () = closing(&mut close) => connection.as_mut().graceful_shutdown(),
    }
    let _ = connection.await;
}

async fn closing(close: &mut watch::Receiver<bool>) {
    let _ = close.wait_for(|&close| close).await;
}
