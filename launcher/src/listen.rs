//! Opens the HTTP port.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use anyhow::anyhow;
use rustix::process::{Resource, Rlimit};
use tokio::net::{TcpListener, TcpSocket};

/// Room for a burst of `--max-concurrent-requests` connections, which would otherwise wait a second to be retried.
const BACKLOG: u32 = 4096;

pub async fn bind(hostname: &str, port: u16) -> anyhow::Result<TcpListener> {
    raise_open_file_limit();
    let unknown = || anyhow!("`{hostname}` is not an address of this machine; try `--hostname 0.0.0.0` or `127.0.0.1`");
    let bare = hostname.trim_start_matches('[').trim_end_matches(']');
    let addresses = tokio::net::lookup_host((bare, port)).await.map_err(|_| unknown())?;
    for address in addresses {
        let error = match listen(address) {
            Ok(listener) => return Ok(listener),
            Err(error) => error,
        };
        let remedy = match error.kind() {
            // `localhost` may name ::1 first on a host that has no IPv6.
            ErrorKind::AddrNotAvailable => continue,
            ErrorKind::AddrInUse => "stop the program that has it, or choose another `--port` (0 picks a free one)",
            ErrorKind::PermissionDenied => "ports below 1024 need privileges, so choose a higher `--port`",
            _ => "choose another `--hostname` or `--port`",
        };
        return Err(anyhow!("cannot listen on port {port} of {hostname}: {error}; {remedy}"));
    }
    Err(unknown())
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// Each connection and each adapter in use takes a file, and the usual soft limit is 1,024.
pub fn raise_open_file_limit() {
    let limit = rustix::process::getrlimit(Resource::Nofile);
    if let Err(error) = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }) {
        tracing::debug!("the limit on open files stays as it is: {error}");
    }
}
