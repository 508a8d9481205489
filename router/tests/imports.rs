//! The router's top-level modules import each other one way.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use regex_automata::meta::Regex;

type Graph = BTreeMap<String, BTreeSet<String>>;

/// The first name of each path that starts at the crate's root, in a file that lies `depth` modules below it.
fn first_names(source: &str, depth: usize) -> Vec<String> {
    let code: Vec<_> = source.lines().filter_map(|line| line.split("//").next()).collect();
    let code = code.join("\n");
    // An indented `use super::` belongs to an inline module, which lies one deeper.
    let root = Regex::new(&format!(r"\bcrate::|(?m)^(?:pub )?use (?:super::){{{depth}}}")).unwrap();
    let mut names = Vec::new();
    for start in root.find_iter(&code) {
        let rest = &code[start.end()..];
        let paths = rest.strip_prefix('{').map_or(vec![rest], |group| {
            let mut nesting = 0;
            let group = group.split(';').next().unwrap();
            let at_top_comma = |letter| {
                nesting += i32::from(letter == '{') - i32::from(letter == '}');
                letter == ',' && nesting == 0
            };
            group.split(at_top_comma).collect()
        });
        let name = |path: &str| path.trim().chars().take_while(|&it| it.is_alphanumeric() || it == '_').collect();
        names.extend(paths.into_iter().map(name));
    }
    names
}

fn names_in(path: &Path, depth: usize) -> Vec<String> {
    if path.is_dir() {
        return fs::read_dir(path).unwrap().flat_map(|entry| names_in(&entry.unwrap().path(), depth + 1)).collect();
    }
    if path.extension().is_none_or(|extension| extension != "rs") {
        return Vec::new();
    }
    first_names(&fs::read_to_string(path).unwrap(), depth - usize::from(path.ends_with("mod.rs")))
}

fn imports(src: &Path) -> Graph {
    // `crate::Settings` is an import of the module that lib.rs takes it from.
    let lib = fs::read_to_string(src.join("lib.rs")).unwrap();
    let mut homes = BTreeMap::new();
    for export in lib.split("pub use ").skip(1) {
        let mut words = export.split(';').next().unwrap().split(|it: char| !it.is_alphanumeric() && it != '_');
        let home = words.next().unwrap();
        homes.extend(words.filter(|word| !src.join(word).exists()).map(|word| (word.to_owned(), home.to_owned())));
    }
    let paths = fs::read_dir(src).unwrap().map(|entry| entry.unwrap().path());
    let module = |path: &Path| {
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        let used = names_in(path, 1).into_iter().map(|used| homes.get(&used).cloned().unwrap_or(used));
        let used = used.filter(|used| *used != name).collect();
        (name, used)
    };
    paths.filter(|path| !path.ends_with("lib.rs")).map(|path| module(&path)).collect()
}

/// What is left once every module that no cycle passes through has been peeled off.
fn cycles(mut graph: Graph) -> Graph {
    loop {
        let before = graph.clone();
        graph.values_mut().for_each(|used| used.retain(|name| before.contains_key(name)));
        graph.retain(|name, used| !used.is_empty() && before.values().any(|used| used.contains(name)));
        if graph == before {
            return graph;
        }
    }
}

#[test]
fn there_is_no_cycle_and_a_planted_one_is_found() {
    let mut graph = imports(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"));
    assert_eq!(cycles(graph.clone()), Graph::new());
    graph.get_mut("settings").unwrap().insert("adapters".to_owned());
    assert!(cycles(graph).contains_key("settings"));
}

#[test]
fn every_way_to_name_the_root_is_read() {
    let source = "use crate::{a::{b, c}, D};\nuse super::super::e::F;\nuse super::g;\nlet _ = crate::h(); // crate::i";
    assert_eq!(first_names(source, 2), ["a", "D", "e", "h"]);
}
