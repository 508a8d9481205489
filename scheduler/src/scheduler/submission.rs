//! Takes requests in, or refuses them.

use super::Scheduler;
use crate::queue::Queue;
use crate::sequence::Sequence;
use crate::{Failure, Refusal, Request, RequestId};

impl Scheduler {
    /// Queues a request, or refuses it now if it could never fit or the server is full.
    pub fn submit(&mut self, request: Request) -> Result<RequestId, Refusal> {
        self.check_fit(&request)?;
        let place = self.queues.get(request.adapter.map(|adapter| adapter.handle)).map_or(0, |queue| queue.live) + 1;
        if self.sequences.len() >= self.config.max_concurrent_requests as usize {
            let displaced = self.displaceable(place).ok_or(Refusal::Overloaded)?;
            self.fail(displaced, Failure::Displaced);
        }

        self.requests_submitted += 1;
        let id = RequestId(self.requests_submitted);
        self.sequences.insert(id, Sequence::new(request, place, &self.config));
        self.update_queue(id, None, |queue| {
            queue.waiting.insert(id);
            queue.live += 1;
        });
        self.stale = true;
        Ok(id)
    }

    /// The most that prompt plus `max_new_tokens` may be beside an adapter of this size (0 for the base model).
    pub fn longest_sequence(&self, adapter_pages: u32) -> u32 {
        let tokens = self.memory.max_blocks(adapter_pages).saturating_mul(self.config.block_tokens);
        tokens.min(self.config.max_total_tokens)
    }

    fn check_fit(&self, request: &Request) -> Result<(), Refusal> {
        let pages = request.adapter.map_or(0, |adapter| adapter.pages);
        let tokens = request.prompt.len() as u64 + u64::from(request.max_new_tokens);
        let limit = self.longest_sequence(pages);
        if request.prompt.is_empty() {
            Err(Refusal::EmptyPrompt)
        } else if request.max_new_tokens == 0 {
            Err(Refusal::NoNewTokens)
        } else if request.adapter.is_some() && pages >= self.config.device_pages {
            Err(Refusal::AdapterTooLarge { pages, device_pages: self.config.device_pages })
        } else if tokens > u64::from(limit) {
            Err(Refusal::TooLong { tokens, limit })
        } else {
            Ok(())
        }
    }

    /// The newest request of the longest queue that is longer than `place`. One that has started is never taken,
    /// since its client may already be reading the answer.
    fn displaceable(&self, place: u32) -> Option<RequestId> {
        let newest = |queue: &Queue| {
            let ids = [queue.waiting.last(), queue.running.last()].into_iter().flatten().copied();
            Some((queue.live, ids.filter(|id| !self.sequences[id].has_started()).max()?))
        };
        self.queues.iter().filter(|queue| queue.live > place).filter_map(newest).max().map(|(_, id)| id)
    }
}
