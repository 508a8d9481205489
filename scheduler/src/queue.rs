//! Fair queuing at two levels: the tenant that was served least goes next, and within it the queue that was.
//!
//! A tenant has a queue for the base model, one for each adapter, and one for all its merges. Service is counted in
//! tokens. Whoever had no request waiting starts again no lower than a virtual clock, so neither idleness nor light
//! use earns credit. Within a tenant, a request's priority comes before all of that.

use std::collections::{BTreeMap, BTreeSet};

use crate::memory::Demand;
use crate::{AdapterHandle, Request, RequestId, StepId, TenantId};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct QueueId {
    pub tenant: TenantId,
    model: Model,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Model {
    Base,
    Adapter(AdapterHandle),
    Merges,
}

impl QueueId {
    pub fn of(request: &Request) -> Self {
        let model = match request.adapter {
            None => Model::Base,
            Some(_) if request.merged => Model::Merges,
            Some(adapter) => Model::Adapter(adapter.handle),
        };
        Self { tenant: request.tenant, model }
    }
}

/// The highest tier that holds an adapter. Waiting requests are kept apart by it, so that a limit on copies skips many
/// at once. An adapter that is being copied has no location, and its requests are out of line.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Location {
    Device,
    Host,
    Disk,
}

impl Location {
    pub const COUNT: usize = 3;
}

/// A change in a request's state.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Move {
    Submit,
    Admit,
    Preempt,
    /// Its last step has been sent, and its last token is in flight.
    Vacate,
    End,
}

/// The live requests of a queue, or of an adapter.
#[derive(Default)]
pub(crate) struct Members {
    pub waiting: BTreeSet<RequestId>,
    pub running: BTreeSet<RequestId>,
    /// Those above, and those whose last token is in flight.
    pub live: u32,
}

impl Members {
    pub fn apply(&mut self, id: RequestId, change: Move) {
        self.waiting.remove(&id);
        self.running.remove(&id);
        match change {
            Move::Submit | Move::Preempt => drop(self.waiting.insert(id)),
            Move::Admit => drop(self.running.insert(id)),
            Move::Vacate | Move::End => {}
        }
        self.live = self.live + u32::from(change == Move::Submit) - u32::from(change == Move::End);
    }

    pub fn demand(&self) -> Demand {
        Demand { waiting: self.waiting.len() as u32, running: self.running.len() as u32, live: self.live }
    }
}

/// A request in line, ordered by whose turn it is within the queue.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Waiter {
    pub priority: i64,
    pub request: RequestId,
}

/// A queue's first waiting request at one location, ordered by whose turn it is within the tenant.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Head {
    pub priority: i64,
    service: u64,
    pub request: RequestId,
    pub queue: QueueId,
}

#[derive(Default)]
pub(crate) struct Queue {
    pub members: Members,
    waiters: [BTreeSet<Waiter>; Location::COUNT],
    service: u64,
    /// The last step that gave it prompt rows, or the one before its running requests began to want them.
    pub prefill_turn: StepId,
}

impl Queue {
    fn heads(&self, queue: QueueId) -> [Option<Head>; Location::COUNT] {
        let head = |&Waiter { priority, request }: &Waiter| Head { priority, service: self.service, request, queue };
        self.waiters.each_ref().map(|waiters| waiters.first().map(head))
    }
}

/// The virtual time of a set of peers: all tenants, or the queues of one.
#[derive(Default)]
struct Clock {
    now: u64,
    /// Tokens served that have not moved the clock yet.
    remainder: u64,
    most_service: u64,
}

impl Clock {
    /// Where a peer that begins to wait starts from. If no other waits, nobody is owed anything.
    fn start(&mut self, least_waiting: Option<u64>) -> u64 {
        self.now = self.now.max(least_waiting.unwrap_or(self.most_service));
        self.now
    }

    /// The clock advances by an equal share of the service. Otherwise an endless line of newcomers would hold it
    /// still, and all go ahead of any peer that had been served once.
    fn advance(&mut self, tokens: u32, peers: usize, service: u64) {
        self.most_service = self.most_service.max(service);
        self.remainder += u64::from(tokens);
        if self.remainder >= peers as u64 {
            self.now += self.remainder / peers as u64;
            self.remainder %= peers as u64;
        }
    }
}

#[derive(Default)]
pub(crate) struct Tenant {
    /// Only those with live requests.
    queues: BTreeMap<Model, Queue>,
    heads: [BTreeSet<Head>; Location::COUNT],
    clock: Clock,
    service: u64,
    /// Sums over its queues.
    pub demand: Demand,
    /// As a queue's.
    pub prefill_turn: StepId,
}

impl Tenant {
    pub fn queues(&self) -> impl ExactSizeIterator<Item = &Queue> {
        self.queues.values()
    }

    fn next(&self, open: impl Fn(Location) -> bool, accept: impl Fn(&Head) -> bool) -> Option<Head> {
        let locations = [Location::Device, Location::Host, Location::Disk].into_iter();
        let locations = locations.filter(|&location| !self.heads[location as usize].is_empty() && open(location));
        locations.filter_map(|location| self.heads[location as usize].iter().copied().find(&accept)).min()
    }

    /// Every change to a queue's waiters or service passes through here, so that the heads stay in order.
    fn update(&mut self, id: QueueId, change: impl FnOnce(&mut Queue)) -> &mut Queue {
        let queue = self.queues.entry(id.model).or_default();
        let (before, was_waiting) = (queue.heads(id), !queue.members.waiting.is_empty());
        change(queue);
        if queue.members.waiting.is_empty() && !was_waiting {
            return queue;
        }
        if !was_waiting {
            let least = self.heads.iter().filter_map(BTreeSet::first).map(|head| head.service).min();
            queue.service = queue.service.max(self.clock.start(least));
        }
        for ((heads, before), after) in self.heads.iter_mut().zip(before).zip(queue.heads(id)) {
            if before != after {
                before.map(|head| heads.remove(&head));
                heads.extend(after);
            }
        }
        queue
    }
}

#[derive(Default)]
pub(crate) struct Queues {
    /// Only those with live requests.
    tenants: BTreeMap<TenantId, Tenant>,
    clock: Clock,
}

impl Queues {
    pub fn tenant(&self, id: TenantId) -> Option<&Tenant> {
        self.tenants.get(&id)
    }

    pub fn tenants(&self) -> impl ExactSizeIterator<Item = &Tenant> {
        self.tenants.values()
    }

    pub fn get(&self, id: QueueId) -> Option<&Queue> {
        self.tenants.get(&id.tenant)?.queues.get(&id.model)
    }

    /// How many requests the queue has in each state, and how many its tenant has.
    pub fn demand(&self, id: QueueId) -> (Demand, Demand) {
        let Some(tenant) = self.tenant(id.tenant) else { return Default::default() };
        (tenant.queues.get(&id.model).map(|queue| queue.members.demand()).unwrap_or_default(), tenant.demand)
    }

    pub fn tenants_at(&self, location: Location) -> u32 {
        self.tenants().filter(|tenant| !tenant.heads[location as usize].is_empty()).count() as u32
    }

    /// The head whose turn it is, among those that `accept` takes at the locations that are open to their tenant.
    pub fn next(&self, open: impl Fn(TenantId, Location) -> bool, accept: impl Fn(&Head) -> bool) -> Option<Head> {
        let head = |(&id, tenant): (&TenantId, &Tenant)| {
            tenant.next(|location| open(id, location), &accept).map(|head| (tenant.service, head))
        };
        let heads = self.tenants.iter().filter_map(head);
        heads.min_by_key(|&(service, head)| (service, head.request)).map(|(_, head)| head)
    }

    /// A tenant that waits only for copies loses nothing to the others, so it earns no credit meanwhile.
    pub fn drop_credit_of_stalled(&mut self, open: impl Fn(TenantId, Location) -> bool) {
        for (&id, tenant) in &mut self.tenants {
            if tenant.service < self.clock.now && tenant.next(|location| open(id, location), |_| true).is_none() {
                tenant.service = self.clock.now;
            }
        }
    }

    /// A request that now waits is out of line until [`Self::set_location`].
    pub fn apply(&mut self, id: QueueId, waiter: Waiter, change: Move) {
        let (before, of_tenant) = self.demand(id);
        let begins_to_wait = of_tenant.waiting == 0 && matches!(change, Move::Submit | Move::Preempt);
        let start = begins_to_wait.then(|| {
            let waiting = self.tenants().filter(|tenant| tenant.demand.waiting > 0);
            self.clock.start(waiting.map(|tenant| tenant.service).min())
        });
        let tenant = self.tenants.entry(id.tenant).or_default();
        tenant.service = tenant.service.max(start.unwrap_or(0));
        let queue = tenant.update(id, |queue| {
            queue.members.apply(waiter.request, change);
            queue.waiters.iter_mut().for_each(|waiters| _ = waiters.remove(&waiter));
        });
        let after = queue.members.demand();
        tenant.demand = Demand {
            waiting: of_tenant.waiting + after.waiting - before.waiting,
            running: of_tenant.running + after.running - before.running,
            live: of_tenant.live + after.live - before.live,
        };
        if tenant.demand.live == 0 {
            self.tenants.remove(&id.tenant);
        } else if after.live == 0 {
            tenant.queues.remove(&id.model);
        }
    }

    pub fn set_location(&mut self, id: QueueId, waiting: Waiter, location: Option<Location>) {
        self.live_tenant(id).update(id, |queue| {
            queue.waiters.iter_mut().for_each(|waiters| _ = waiters.remove(&waiting));
            if let Some(location) = location {
                queue.waiters[location as usize].insert(waiting);
            }
        });
    }

    pub fn charge(&mut self, id: QueueId, tokens: u32) {
        let tenants = self.tenants.len();
        let tenant = self.tenants.get_mut(&id.tenant).expect("a live request has a tenant");
        let service = tenant.update(id, |queue| queue.service += u64::from(tokens)).service;
        tenant.clock.advance(tokens, tenant.queues.len(), service);
        tenant.service += u64::from(tokens);
        self.clock.advance(tokens, tenants, tenant.service);
    }

    /// Makes sure that `head` has its turn before the queue `id` does.
    pub fn put_behind(&mut self, id: QueueId, head: Head) {
        let ahead = self.live_tenant(head.queue).service;
        let tenant = self.live_tenant(id);
        if id.tenant == head.queue.tenant {
            tenant.update(id, |queue| queue.service = queue.service.max(head.service + 1));
        } else {
            tenant.service = tenant.service.max(ahead + 1);
        }
    }

    /// Moves the turns of the queue and of its tenant on to these steps, if they are later.
    pub fn take_prefill_turn(&mut self, id: QueueId, of_queue: StepId, of_tenant: StepId) {
        let tenant = self.live_tenant(id);
        tenant.prefill_turn = tenant.prefill_turn.max(of_tenant);
        tenant.update(id, |queue| queue.prefill_turn = queue.prefill_turn.max(of_queue));
    }

    fn live_tenant(&mut self, id: QueueId) -> &mut Tenant {
        self.tenants.get_mut(&id.tenant).expect("a live request has a tenant")
    }
}
