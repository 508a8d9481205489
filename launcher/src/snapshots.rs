//! Holds the flags and the routes to the files that record them, so that no change to either passes unseen.

use std::path::Path;

use lorax_router::{Server, Settings};
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::flags;

/// `file` is relative to the workspace. With UPDATE_DOCS set, it is rewritten first.
fn assert_recorded(file: &str, text: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(file);
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(&path, text).unwrap();
    }
    let recorded = std::fs::read_to_string(&path).unwrap_or_default();
    let same = recorded.lines().zip(text.lines()).take_while(|(was, now)| was == now).count();
    let [was, now] = [&recorded, text].map(|text| text.lines().nth(same).unwrap_or("(the end)"));
    assert!(
        recorded == text,
        "{file} differs from the code, first in line {}:\n- {was}\n+ {now}\n\
         If the change is meant, run `make docs`, and check in `git diff` that it breaks no user.",
        same + 1
    );
}

#[test]
fn the_manual_lists_the_flags_as_they_are() {
    assert_recorded("docs/flags.md", &flags::manual::render());
}

#[test]
fn help_is_as_recorded() {
    // Or else the lines would be wrapped to this terminal.
    let command = flags::command().term_width(120);
    let subcommands = command.get_subcommands().map(|subcommand| format!(" {}", subcommand.get_name()));
    let help = |subcommand: String| {
        let line = format!("lorax-launcher{subcommand} --help");
        format!("$ {line}\n{}", command.clone().try_get_matches_from(line.split(' ')).unwrap_err())
    };
    let pages: Vec<_> = [String::new()].into_iter().chain(subcommands).map(help).collect();
    assert_recorded("launcher/tests/snapshots/help.txt", &pages.join("\n"));
}

#[tokio::test]
async fn the_openapi_document_is_as_recorded() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
    let _server = Server::start(listener, Settings::new("org/base"));
    client.write_all(b"GET /api-doc/openapi.json HTTP/1.0\r\n\r\n").await.unwrap();
    let mut answer = String::new();
    client.read_to_string(&mut answer).await.unwrap();

    let mut document: Value = serde_json::from_str(answer.split_once("\r\n\r\n").unwrap().1).unwrap();
    assert_eq!(document["info"]["version"], env!("CARGO_PKG_VERSION"));
    document["info"]["version"] = "any".into();
    assert_recorded("launcher/tests/snapshots/openapi.json", &format!("{document:#}\n"));
}
