//! The prefix cache's index: a tree with a node for each whole block of prompt tokens, and a root for each tenant,
//! adapter version and salt.
//!
//! LoRA changes keys and values, so sharing across adapters would give fluent, wrong output. Keys hold the tokens
//! themselves, so a hash collision costs only time.
//!
//! A node has a place for one block of each cache group: the KV of its tokens, or a snapshot of the state after them.
//! Each is evicted by itself. A node lasts while it has a block or a child, or a running request's prompt ends in it.

use std::collections::HashMap;

use super::blocks::BlockId;
use crate::{AdapterHandle, CacheSalt, TenantId};

/// Nodes are stored by `index`, which is reused. `serial` is not, so a stale id can be recognised.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct NodeId {
    index: usize,
    serial: u64,
}

/// Whose KV a prefix is. Requests share blocks only if all of this is equal.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Root {
    pub tenant: TenantId,
    pub adapter: Option<AdapterHandle>,
    pub long_rope: bool,
    pub salt: Option<CacheSalt>,
}

/// The part of a prompt that may be shared.
#[derive(Clone, Copy)]
pub(crate) struct Prefix<'a> {
    pub root: Root,
    /// A last block that is not whole is ignored.
    pub tokens: &'a [u32],
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Parent {
    Root(Root),
    Node(NodeId),
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    parent: Parent,
    tokens: Box<[u32]>,
}

struct Node {
    key: Key,
    /// That of its root.
    adapter: Option<AdapterHandle>,
    serial: u64,
    /// Its blocks, its children, and the running requests whose path ends in it.
    references: u32,
    /// Look-ups no longer find it.
    invalid: bool,
}

pub(super) struct PrefixTree {
    block_tokens: usize,
    groups: usize,
    nodes: Vec<Option<Node>>,
    /// `groups` places for each node.
    blocks: Vec<Option<BlockId>>,
    vacant: Vec<usize>,
    by_key: HashMap<Key, NodeId>,
    serials: u64,
}

impl PrefixTree {
    pub fn new(block_tokens: u32, groups: usize) -> Self {
        Self {
            block_tokens: block_tokens as usize,
            groups,
            nodes: Vec::new(),
            blocks: Vec::new(),
            vacant: Vec::new(),
            by_key: HashMap::new(),
            serials: 0,
        }
    }

    /// Makes `path` the longest match for `prefix`.
    ///
    /// It goes on from the match already in `path`, so asking again for a request that is kept waiting is cheap.
    pub fn find(&self, prefix: Prefix, path: &mut Vec<NodeId>) {
        if !path.first().is_some_and(|&first| self.is_valid(first)) {
            path.clear();
        }
        path.truncate(path.partition_point(|&id| self.get(id).is_some()));
        while let Some(&id) = self.next_key(prefix, path).and_then(|key| self.by_key.get(&key)) {
            path.push(id);
        }
    }

    /// Adds the nodes that `path`, fresh from [`Self::find`], lacks. They all last until [`Self::release`].
    pub fn hold(&mut self, prefix: Prefix, path: &mut Vec<NodeId>) {
        while let Some(key) = self.next_key(prefix, path) {
            path.push(self.insert(key, prefix.root.adapter));
        }
        if let Some(&leaf) = path.last() {
            self.node(leaf).references += 1;
        }
    }

    pub fn release(&mut self, path: &[NodeId]) {
        if let Some(&leaf) = path.last() {
            self.unreference(leaf);
        }
    }

    pub fn block(&self, id: NodeId, group: usize) -> Option<BlockId> {
        self.blocks[id.index * self.groups + group]
    }

    /// The place must be empty.
    pub fn attach(&mut self, id: NodeId, group: usize, block: BlockId) {
        self.blocks[id.index * self.groups + group] = Some(block);
        self.node(id).references += 1;
    }

    pub fn detach(&mut self, id: NodeId, group: usize) {
        self.blocks[id.index * self.groups + group] = None;
        self.unreference(id);
    }

    pub fn is_valid(&self, id: NodeId) -> bool {
        self.get(id).is_some_and(|node| !node.invalid)
    }

    /// Hides the nodes that match `prefix`, and so all that branch from them. Returns their blocks.
    pub fn invalidate(&mut self, prefix: Prefix) -> Vec<BlockId> {
        let mut path = Vec::new();
        self.find(prefix, &mut path);
        for &id in &path {
            let node = self.nodes[id.index].as_mut().expect("a match exists");
            node.invalid = true;
            self.by_key.remove(&node.key);
        }
        path.iter().flat_map(|id| self.blocks_at(id.index)).collect()
    }

    /// Hides every node, and returns all blocks.
    pub fn invalidate_all(&mut self) -> Vec<BlockId> {
        self.nodes.iter_mut().flatten().for_each(|node| node.invalid = true);
        self.by_key.clear();
        self.blocks.iter().flatten().copied().collect()
    }

    pub fn blocks_of(&self, adapter: AdapterHandle) -> Vec<BlockId> {
        let is_its = |&index: &usize| self.nodes[index].as_ref().is_some_and(|node| node.adapter == Some(adapter));
        (0..self.nodes.len()).filter(is_its).flat_map(|index| self.blocks_at(index)).collect()
    }

    fn blocks_at(&self, index: usize) -> impl Iterator<Item = BlockId> {
        self.blocks[index * self.groups..][..self.groups].iter().flatten().copied()
    }

    fn get(&self, id: NodeId) -> Option<&Node> {
        self.nodes[id.index].as_ref().filter(|node| node.serial == id.serial)
    }

    fn node(&mut self, id: NodeId) -> &mut Node {
        self.nodes[id.index].as_mut().expect("a referenced node exists")
    }

    fn next_key(&self, prefix: Prefix, path: &[NodeId]) -> Option<Key> {
        let tokens = prefix.tokens.chunks_exact(self.block_tokens).nth(path.len())?;
        let parent = path.last().map_or(Parent::Root(prefix.root), |&id| Parent::Node(id));
        Some(Key { parent, tokens: tokens.into() })
    }

    fn insert(&mut self, key: Key, adapter: Option<AdapterHandle>) -> NodeId {
        if let Parent::Node(parent) = key.parent {
            self.node(parent).references += 1;
        }
        let index = self.vacant.pop().unwrap_or_else(|| {
            self.nodes.push(None);
            self.blocks.resize(self.nodes.len() * self.groups, None);
            self.nodes.len() - 1
        });
        self.serials += 1;
        let id = NodeId { index, serial: self.serials };
        self.by_key.insert(key.clone(), id);
        self.nodes[index] = Some(Node { key, adapter, serial: id.serial, references: 0, invalid: false });
        id
    }

    /// Removes the node if that was its last reference, and then its ancestors in the same way.
    fn unreference(&mut self, mut id: NodeId) {
        loop {
            self.node(id).references -= 1;
            let Some(node) = self.nodes[id.index].take_if(|node| node.references == 0) else { return };
            self.vacant.push(id.index);
            if !node.invalid {
                self.by_key.remove(&node.key);
            }
            let Parent::Node(parent) = node.key.parent else { return };
            id = parent;
        }
    }
}
