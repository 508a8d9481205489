//! The prefix cache: a tree of whole blocks of prompt tokens, with one root for each tenant, adapter version and salt.
//!
//! LoRA changes keys and values, so sharing across adapters would give fluent, wrong output. Keys hold the tokens
//! themselves, so a hash collision costs only time.
//!
//! A block enters the tree when its request is admitted, before it has a page or any KV. Requests with the same
//! prompt therefore hold the same blocks from the start, and each row is computed by whichever gets to it first.
//! A request holds a whole path from the root, so a parent is held whenever its child is, and is evicted after it.

use std::collections::HashMap;

use super::pool::{Idle, Pool, Recency};
use crate::outbox::Outbox;
use crate::{AdapterHandle, CacheSalt, PageId, StepId, TenantId};

/// Nodes are stored by `index`, which is reused. `serial` is not, so a stale id can be recognised.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct NodeId {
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

pub(super) struct Node {
    key: Key,
    /// That of its root.
    adapter: Option<AdapterHandle>,
    serial: u64,
    holders: u32,
    /// It can no longer be found, and goes when its last holder does.
    disowned: bool,
    parked: Option<Recency>,
    /// The last step in which a former holder ran.
    last_step: StepId,
    pub page: Option<PageId>,
    /// How many rows of KV the steps sent so far write, and the last step that writes any.
    pub rows: u32,
    pub written_in: StepId,
}

/// The part of a prompt that may be shared, and whose KV it is.
#[derive(Clone, Copy)]
pub(crate) struct Prefix<'a> {
    pub root: Root,
    /// Whole blocks only.
    pub tokens: &'a [u32],
}

pub(super) struct PrefixCache {
    block_tokens: u32,
    nodes: Vec<Option<Node>>,
    vacant: Vec<usize>,
    by_key: HashMap<Key, NodeId>,
    serials: u64,
    idle_blocks: u32,
}

impl PrefixCache {
    pub fn new(block_tokens: u32) -> Self {
        Self { block_tokens, nodes: Vec::new(), vacant: Vec::new(), by_key: HashMap::new(), serials: 0, idle_blocks: 0 }
    }

    pub fn held_blocks(&self) -> u32 {
        (self.nodes.len() - self.vacant.len()) as u32 - self.idle_blocks
    }

    pub fn idle_blocks(&self) -> u32 {
        self.idle_blocks
    }

    pub fn node(&mut self, id: NodeId) -> &mut Node {
        self.nodes[id.index].as_mut().expect("a held or parked node exists")
    }

    /// Makes `path` the longest match for `prefix`, and returns how many of its blocks running requests hold.
    ///
    /// It goes on from the match already in `path`, so asking again for a request that is kept waiting is cheap.
    pub fn find(&self, prefix: Prefix, path: &mut Vec<NodeId>) -> u32 {
        let live = |id: &NodeId| self.nodes[id.index].as_ref().filter(|node| node.serial == id.serial);
        if path.first().and_then(live).is_none_or(|first| first.disowned) {
            path.clear();
        }
        path.truncate(path.partition_point(|id| live(id).is_some()));
        while let Some(&id) = self.next_key(prefix, path).and_then(|key| self.by_key.get(&key)) {
            path.push(id);
        }
        path.partition_point(|id| live(id).is_some_and(|node| node.holders > 0)) as u32
    }

    /// Holds every block of `prefix`, adding those that `path`, fresh from [`Self::find`], lacks.
    pub fn hold(&mut self, prefix: Prefix, path: &mut Vec<NodeId>, pool: &mut Pool) {
        while let Some(key) = self.next_key(prefix, path) {
            path.push(self.insert(key, prefix.root.adapter));
        }
        for &id in path.iter() {
            let node = self.node(id);
            node.holders += 1;
            if let Some(recency) = node.parked.take() {
                pool.unpark(recency);
                self.idle_blocks -= 1;
            }
        }
    }

    /// Lets go of a path, leaf first. Complete blocks stay cached.
    pub fn release(&mut self, path: &[NodeId], last_step: StepId, pool: &mut Pool, out: &mut Outbox) {
        let block_tokens = self.block_tokens;
        for &id in path.iter().rev() {
            let node = self.node(id);
            node.holders -= 1;
            node.last_step = node.last_step.max(last_step);
            if node.holders > 0 {
                continue;
            }
            if node.rows == block_tokens && !node.disowned {
                node.parked = Some(pool.park(Idle::Block(id), node.last_step));
                self.idle_blocks += 1;
            } else {
                let node = self.remove(id);
                pool.free_after(node.last_step, node.page.as_slice(), out);
            }
        }
    }

    /// Takes the blocks that match `prefix` out of the cache. Those that branch from them can no longer be found
    /// either, and wait for eviction.
    pub fn disown(&mut self, prefix: Prefix, pool: &mut Pool, out: &mut Outbox) {
        let mut path = Vec::new();
        self.find(prefix, &mut path);
        for id in path {
            if let Some(recency) = self.node(id).parked {
                pool.unpark(recency);
                self.idle_blocks -= 1;
                let node = self.remove(id);
                pool.free_after(node.last_step, node.page.as_slice(), out);
            } else {
                self.node(id).disowned = true;
                let key = self.node(id).key.clone();
                self.by_key.remove(&key);
            }
        }
    }

    /// Drops a block that the pool has chosen from its idle ones.
    pub fn evict(&mut self, id: NodeId, pool: &mut Pool, out: &mut Outbox) {
        self.idle_blocks -= 1;
        pool.free(self.remove(id).page.as_slice(), out);
    }

    /// Drops the blocks of an adapter that no request holds and no step in flight names.
    pub fn evict_all_of(&mut self, adapter: AdapterHandle, pool: &mut Pool, out: &mut Outbox) {
        for index in 0..self.nodes.len() {
            if let Some(node) = self.nodes[index].as_ref().filter(|node| node.adapter == Some(adapter))
                && let Some(recency) = node.parked
            {
                pool.unpark(recency);
                self.evict(NodeId { index, serial: node.serial }, pool, out);
            }
        }
    }

    fn next_key(&self, prefix: Prefix, path: &[NodeId]) -> Option<Key> {
        let tokens = prefix.tokens.chunks_exact(self.block_tokens as usize).nth(path.len())?;
        let parent = path.last().map_or(Parent::Root(prefix.root), |&id| Parent::Node(id));
        Some(Key { parent, tokens: tokens.into() })
    }

    fn insert(&mut self, key: Key, adapter: Option<AdapterHandle>) -> NodeId {
        let index = self.vacant.pop().unwrap_or_else(|| {
            self.nodes.push(None);
            self.nodes.len() - 1
        });
        self.serials += 1;
        let serial = self.serials;
        let id = NodeId { index, serial };
        self.by_key.insert(key.clone(), id);
        self.nodes[index] = Some(Node {
            key,
            adapter,
            serial,
            holders: 0,
            disowned: false,
            parked: None,
            last_step: 0,
            page: None,
            rows: 0,
            written_in: 0,
        });
        id
    }

    fn remove(&mut self, id: NodeId) -> Node {
        let node = self.nodes[id.index].take().expect("a node is removed once");
        self.vacant.push(id.index);
        if !node.disowned {
            self.by_key.remove(&node.key);
        }
        node
    }
}
