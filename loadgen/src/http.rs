//! HTTP/1.1 connections, with or without TLS.
//!
//! A pooling client opens connections when it likes; a trial must open its own before the clock starts.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HOST, HeaderValue};
use hyper::{Method, Request, Response, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, rustls};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

pub struct Endpoint {
    host: String,
    port: u16,
    authority: String,
    /// The path under which a proxy mounts the server, or nothing.
    prefix: String,
    tls: Option<TlsConnector>,
    bearer: Option<HeaderValue>,
    pub timeout: Duration,
}

pub struct Connection {
    sender: SendRequest<Full<Bytes>>,
    used: bool,
}

/// A whole answer, of any status.
pub struct Reply {
    pub status: u16,
    pub request_id: String,
    pub has_retry_after: bool,
    pub body: Bytes,
}

impl Endpoint {
    /// `url` may end in `/v1`, as OpenAI clients want it.
    pub fn new(url: &str, api_key: Option<&str>, timeout: Duration) -> Result<Arc<Self>> {
        let malformed = || anyhow!("`--url` is not a server's address; write it like http://127.0.0.1:3000");
        let uri: Uri = url.parse().map_err(|_| malformed())?;
        let authority = uri.authority().ok_or_else(malformed)?;
        ensure!(!authority.as_str().contains('@'), "`--url` holds a password; give the key with `--api-key`");
        let (tls, default_port) = match uri.scheme_str() {
            Some("http") => (None, 80),
            Some("https") => (Some(tls_connector()?), 443),
            _ => return Err(malformed()),
        };
        let port = match authority.port_u16() {
            Some(port) => port,
            None if authority.as_str() == authority.host() => default_port,
            None => return Err(malformed()),
        };
        let bearer = api_key.filter(|key| !key.is_empty()).map(|key| HeaderValue::try_from(format!("Bearer {key}")));
        Ok(Arc::new(Self {
            host: authority.host().trim_matches(['[', ']']).into(),
            port,
            authority: authority.to_string(),
            prefix: uri.path().trim_end_matches('/').trim_end_matches("/v1").into(),
            tls,
            bearer: bearer.transpose().context("`--api-key` holds a control character; remove it")?,
            timeout,
        }))
    }

    pub async fn connect(&self) -> Result<Connection> {
        let open = async {
            let socket = TcpStream::connect((self.host.as_str(), self.port)).await?;
            socket.set_nodelay(true)?;
            match &self.tls {
                Some(tls) => handshake(tls.connect(self.host.clone().try_into()?, socket).await?).await,
                None => handshake(socket).await,
            }
        };
        let opened = tokio::time::timeout(CONNECT_TIMEOUT, open).await.unwrap_or_else(|_| Err(anyhow!("timed out")));
        opened.map_err(|error| {
            let tls_error = error.downcast_ref::<io::Error>().and_then(|error| error.get_ref()?.downcast_ref());
            let remedy = match tls_error {
                Some(rustls::Error::InvalidCertificate(_)) => "to trust a private authority, set SSL_CERT_FILE",
                _ => "start the server, or give its address with `--url`",
            };
            anyhow!("cannot connect to {} ({error}); {remedy}", self.authority)
        })
    }

    /// Posts JSON. Any status but 200 is an error that quotes the server.
    pub async fn post(&self, connection: &mut Connection, path: &str, body: Bytes) -> Result<Incoming> {
        let response = self.send(connection, Method::POST, path, body).await?;
        let status = response.status();
        if status == StatusCode::OK {
            return Ok(response.into_body());
        }
        let body = response.into_body().collect().await?.to_bytes();
        let remedy = match status {
            StatusCode::BAD_REQUEST => "; check that `--vocab-size` and `--prompt-tokens` suit the model",
            StatusCode::UNAUTHORIZED => "; give the server's key with `--api-key`",
            StatusCode::TOO_MANY_REQUESTS => "; lower `--requests`, `--clients` or `--batch-sizes`",
            _ => "",
        };
        bail!("the server answered {status}: {}{remedy}", error_message(&body))
    }

    /// Posts `json`, or gets the path if there is none.
    pub async fn exchange(&self, connection: &mut Connection, path: &str, json: Option<&str>) -> Result<Reply> {
        let method = if json.is_some() { Method::POST } else { Method::GET };
        let body = Bytes::copy_from_slice(json.unwrap_or_default().as_bytes());
        let (head, body) = self.send(connection, method, path, body).await?.into_parts();
        let request_id = head.headers.get("x-request-id").and_then(|id| id.to_str().ok()).unwrap_or_default();
        let body = body.collect().await.context("the answer broke off")?.to_bytes();
        let has_retry_after = head.headers.contains_key("retry-after");
        Ok(Reply { status: head.status.as_u16(), request_id: request_id.to_owned(), has_retry_after, body })
    }

    /// Reads a route that only some servers have. Failing to connect is still an error.
    pub async fn get(&self, path: &str) -> Result<Option<Value>> {
        let mut connection = self.connect().await?;
        let read = async {
            let response = self.send(&mut connection, Method::GET, path, Bytes::new()).await.ok()?;
            let found = response.status() == StatusCode::OK;
            let body = response.into_body().collect().await.ok()?.to_bytes();
            serde_json::from_slice(&body).ok().filter(|_| found)
        };
        Ok(tokio::time::timeout(CONNECT_TIMEOUT, read).await.ok().flatten())
    }

    async fn send(
        &self,
        connection: &mut Connection,
        method: Method,
        path: &str,
        body: Bytes,
    ) -> Result<Response<Incoming>> {
        let mut request = Request::builder()
            .method(method)
            .uri(format!("{}{path}", self.prefix))
            .header(HOST, &self.authority)
            .header(CONTENT_TYPE, "application/json");
        if let Some(bearer) = &self.bearer {
            request = request.header(AUTHORIZATION, bearer);
        }
        let request = request.body(Full::new(body))?;
        let may_be_closed = connection.used || connection.sender.is_closed();
        let mut response = connection.send(request.clone()).await;
        // Some servers, llama.cpp's for one, close a connection after a stream without saying that they will.
        if response.is_err() && may_be_closed {
            *connection = self.connect().await?;
            response = connection.send(request).await;
        }
        response.context("the server did not answer; see its log")
    }
}

impl Connection {
    async fn send(&mut self, request: Request<Full<Bytes>>) -> hyper::Result<Response<Incoming>> {
        self.used = true;
        self.sender.ready().await?;
        self.sender.send_request(request).await
    }
}

async fn handshake(socket: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> Result<Connection> {
    let (sender, driver) = http1::handshake(TokioIo::new(socket)).await?;
    tokio::spawn(driver); // its errors reach the request in flight
    Ok(Connection { sender, used: false })
}

fn tls_connector() -> Result<TlsConnector> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    ensure!(!roots.is_empty(), "this machine has no root certificates; install some, or set SSL_CERT_FILE");
    // rustls prefers aws-lc for its post-quantum key exchange, but that adds minutes to every build.
    #[allow(deprecated)]
    let provider = rustls::crypto::ring::default_provider();
    let config = rustls::ClientConfig::builder_with_provider(Arc::new(provider))
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    Ok(Arc::new(config).into())
}

/// The message in an error body of OpenAI's, LoRAX's or any other shape, made fit for a terminal.
pub fn error_message(body: &[u8]) -> String {
    let json: Value = serde_json::from_slice(body).unwrap_or_default();
    let whole = String::from_utf8_lossy(body);
    let message = ["/error/message", "/error", "/message"].iter().find_map(|path| json.pointer(path)?.as_str());
    printable(message.unwrap_or(&whole)).chars().take(600).collect()
}

pub fn printable(text: &str) -> String {
    text.trim().replace(char::is_control, " ")
}
