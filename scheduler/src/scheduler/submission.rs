//! Takes requests in, or refuses them.

use super::Scheduler;
use crate::queue::{Move, Queue, QueueId, Tenant};
use crate::sequence::{Place, Sequence};
use crate::{Failure, Generate, Refusal, Request, RequestId, Task};

impl Scheduler {
    /// Queues a request, or refuses it now if it could never fit or the server is full.
    pub fn submit(&mut self, request: Request) -> Result<RequestId, Refusal> {
        self.check_fit(&request)?;
        let queue = QueueId::of(&request);
        let (of_queue, of_tenant) = self.queues.demand(queue);
        let place = Place { in_queue: of_queue.live + 1, in_tenant: of_tenant.live + 1 };
        if self.sequences.len() >= self.config.max_concurrent_requests as usize {
            match self.displaceable(queue, place) {
                Some(displaced) => self.fail(displaced, Failure::Displaced),
                None if self.may_exceed_limit(queue, place) => {}
                None => return Err(Refusal::Overloaded),
            }
        }

        if let Some(adapter) = request.adapter {
            self.out.adapter_wanted(adapter.handle);
        }
        self.requests_submitted += 1;
        let id = RequestId(self.requests_submitted);
        self.sequences.insert(id, Sequence::new(request, place, &self.config));
        self.record_move(id, None, Move::Submit);
        self.stale = true;
        Ok(id)
    }

    /// The most that prompt plus `max_new_tokens` may be beside an adapter of this size (0 for the base model).
    pub fn longest_sequence(&self, adapter_pages: u32) -> u32 {
        self.memory.longest_sequence(self.config.max_total_tokens, adapter_pages)
    }

    fn check_fit(&self, request: &Request) -> Result<(), Refusal> {
        let pages = request.adapter.map_or(0, |adapter| adapter.pages);
        let tokens = request.total_tokens();
        let limit = self.longest_sequence(pages);
        let first_row = if let Task::Pool { start } = request.task { start } else { 0 };
        if request.prompt.len() <= first_row as usize {
            Err(Refusal::EmptyPrompt)
        } else if matches!(request.task, Task::Generate(Generate { max_new_tokens: 0, .. })) {
            Err(Refusal::NoNewTokens)
        } else if request.adapter.is_some() && limit == 0 {
            Err(Refusal::AdapterTooLarge { pages })
        } else if tokens > u64::from(limit) {
            Err(Refusal::TooLong { tokens, limit })
        } else {
            Ok(())
        }
    }

    /// The newest request of the longest queue of the tenant with the most requests, if that is more than the
    /// newcomer's would have. Failing that, of a longer queue of the newcomer's own tenant. A request that has started
    /// is never taken, since its client may already be reading the answer.
    fn displaceable(&self, queue: QueueId, place: Place) -> Option<RequestId> {
        let newest = |queue: &Queue| {
            let ids = [queue.members.waiting.last(), queue.members.running.last()].into_iter().flatten().copied();
            Some((queue.members.live, ids.filter(|id| !self.sequences[id].has_started()).max()?))
        };
        let in_queue_above = |tenant: &Tenant, length: u32| {
            tenant.queues().filter(|queue| queue.members.live > length).filter_map(newest).max().map(|(_, id)| id)
        };
        let larger = self.queues.tenants().filter(|tenant| tenant.demand.live > place.in_tenant);
        let of_larger = larger.filter_map(|tenant| Some((tenant.demand.live, in_queue_above(tenant, 0)?))).max();
        of_larger.map(|(_, id)| id).or_else(|| in_queue_above(self.queues.tenant(queue.tenant)?, place.in_queue))
    }

    /// A flood whose requests have all started would keep everyone else out, since it refills each place as it comes
    /// free. So a request within its equal share goes over the limit, and the flood is refused until the total is
    /// back under. Queues may take the total to one and a half times the limit, and tenants to twice.
    fn may_exceed_limit(&self, queue: QueueId, place: Place) -> bool {
        let (limit, total) = (self.config.max_concurrent_requests as usize, self.sequences.len());
        let tenants = self.queues.tenants().len() + usize::from(place.in_tenant == 1);
        let queues = self.queues.tenant(queue.tenant).map_or(0, |tenant| tenant.queues().len());
        let queues = queues + usize::from(place.in_queue == 1);
        let tenant_within_share = place.in_tenant as usize <= limit / tenants;
        let queue_within_share = place.in_queue as usize <= limit / tenants / queues;
        (tenant_within_share && total < 2 * limit) || (queue_within_share && total < limit + limit / 2)
    }
}
