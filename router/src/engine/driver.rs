//! The engine's loop: take in all that has arrived, send the shard its commands, and only then tell the clients.

use std::collections::HashMap;
use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use futures_util::{FutureExt, StreamExt};
use lorax_scheduler::{
    self as scheduler, Action, AdapterHandle, Config, Event, Request, RequestId, Scheduler, TenantId,
};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};
use tokio::sync::oneshot;

use super::log::Log;
use super::outbox::Outbox;
use super::shards;
use super::wire::{self, Reports};
use super::{Ending, Generate, Grammar, Message, Progress, SharedId, Stats, Submission, Task, Update};
use crate::adapters::{PackedAdapter, Version};
use crate::pb::command::Command;
use crate::pb::report::Report;
use crate::{ShardClient, pb};

pub async fn run(
    config: Config,
    shards: Vec<ShardClient>,
    mut inbox: UnboundedReceiver<Message>,
    end: Arc<OnceLock<Ending>>,
    log: Arc<Mutex<Log>>,
) {
    let (commands, mut reports) = shards::open(&shards);
    let mut driver = Driver {
        scheduler: Scheduler::new(config),
        commands,
        clients: HashMap::new(),
        adapters: HashMap::new(),
        updates: Vec::new(),
        releases: Vec::new(),
        pausers: Vec::new(),
        log,
    };
    loop {
        if let Break(ending) = driver.receive(&mut inbox, &mut reports).await {
            end.get_or_init(|| ending);
            return;
        }
        if driver.send_commands() && !driver.updates.is_empty() {
            // Lets the connection write the step before a batch of clients is woken to compete with it.
            tokio::task::yield_now().await;
        }
        driver.tell_clients();
        driver.release_adapters();
        driver.tell_pausers();
    }
}

struct Driver {
    scheduler: Scheduler,
    commands: UnboundedSender<Command>,
    clients: HashMap<RequestId, Client>,
    adapters: HashMap<AdapterHandle, KnownAdapter>,
    /// These two wait until the commands are sent.
    updates: Vec<(RequestId, Update)>,
    releases: Vec<(AdapterHandle, Release)>,
    /// Those who wait for a pause to take effect. They are told whether it did.
    pausers: Vec<oneshot::Sender<bool>>,
    log: Arc<Mutex<Log>>,
}

struct Client {
    updates: Outbox,
    adapter: Option<AdapterHandle>,
    /// What each of its admissions tells the shard about sampling or pooling.
    settings: pb::Admission,
    /// Keeps it in the shard, for an admission after a preemption.
    _grammar: Option<Arc<Grammar>>,
}

struct KnownAdapter {
    /// Keeps the handle while the adapter is in a tier.
    version: Arc<Version>,
    /// Keeps the file for a copy that outlives its requests.
    packed: Option<Arc<PackedAdapter>>,
    clients: usize,
}

enum Release {
    PackedAdapter,
    Everything,
}

impl Driver {
    /// Waits for one input, then takes the rest that are ready, so that they can share a step.
    async fn receive(&mut self, inbox: &mut UnboundedReceiver<Message>, reports: &mut Reports) -> ControlFlow<Ending> {
        tokio::select! {
            biased;
            report = reports.next() => self.on_report(report)?,
            message = inbox.recv() => self.on_message(message.unwrap_or(Message::End(Ending::Stopped)))?,
        }
        // Counted first, so that a flood of requests cannot keep the next step waiting.
        for _ in 0..inbox.len() {
            let Ok(message) = inbox.try_recv() else { break };
            self.on_message(message)?;
        }
        while let Some(report) = reports.next().now_or_never() {
            self.on_report(report)?;
        }
        Continue(())
    }

    fn on_report(&mut self, report: Option<tonic::Result<pb::Report>>) -> ControlFlow<Ending> {
        let event = match report {
            Some(Ok(pb::Report { report: Some(Report::Step(result)) })) => {
                self.log.lock().unwrap().steps.finished(&result, Instant::now());
                wire::step_finished(result)
            }
            Some(Ok(pb::Report { report: Some(Report::Copy(result)) })) => {
                self.log.lock().unwrap().copies.finished(&result, Instant::now());
                wire::copy_finished(result)
            }
            Some(Ok(pb::Report { report: None })) => return shard_failed("it sent a report of an unknown kind"),
            // Only a status made on this side, from a broken connection, has a source.
            Some(Err(status)) if std::error::Error::source(&status).is_some() => return shard_failed("it went away"),
            Some(Err(status)) => return shard_failed(status.message()),
            None => return shard_failed("it closed its stream"),
        };
        self.scheduler.handle(event);
        Continue(())
    }

    fn on_message(&mut self, message: Message) -> ControlFlow<Ending> {
        match message {
            Message::Submit(submission, id, updates) => self.submit(*submission, &id, updates),
            Message::Cancel(id) => {
                if let Some(&id) = id.get() {
                    self.scheduler.handle(Event::Cancel(id));
                    self.remove_client(id);
                }
            }
            Message::Stats(reply) => {
                let (counters, gauges) = (self.scheduler.counters(), self.scheduler.gauges());
                let log = self.log.lock().unwrap();
                let (steps, copies) = (log.steps.totals.clone(), log.copies.totals.clone());
                let _ = reply.send(Stats { counters, gauges, steps, copies });
            }
            Message::Adapters(reply) => {
                let _ = reply.send(self.scheduler.adapters());
            }
            Message::Forget(handle) => {
                let _ = self.commands.send(Command::Forget(handle));
            }
            Message::Retire(adapter) => self.scheduler.handle(Event::Retire(adapter)),
            Message::Pause(mode, reply) => {
                self.scheduler.handle(Event::Pause(mode));
                self.pausers.push(reply);
            }
            Message::Resume => self.scheduler.handle(Event::Resume),
            Message::IsPaused(reply) => {
                let _ = reply.send(self.scheduler.is_paused());
            }
            Message::ResetPrefixCache => self.scheduler.handle(Event::ResetPrefixCache),
            Message::End(ending) => return Break(ending),
        }
        Continue(())
    }

    fn submit(&mut self, submission: Submission, shared_id: &SharedId, updates: Outbox) {
        let Submission { tenant, merged, prompt, task, cache_salt, priority, packed } = submission;
        let adapter = packed.as_ref().map(|packed| packed.version.adapter);
        let longest = || self.scheduler.longest_sequence(adapter.map_or(0, |adapter| adapter.pages));
        let (task, settings, grammar) = split_task(task, || longest().saturating_sub(prompt.len() as u32));
        let request = Request { tenant: TenantId(tenant.0), merged, prompt, task, adapter, cache_salt, priority };
        let id = match self.scheduler.submit(request) {
            Ok(id) => id,
            Err(refusal) => {
                updates.send(Update::Refused(refusal));
                return;
            }
        };
        shared_id.get_or_init(|| id);
        self.clients.insert(
            id,
            Client { updates, adapter: adapter.map(|adapter| adapter.handle), settings, _grammar: grammar },
        );
        if let Some(packed) = packed {
            let new = || KnownAdapter { version: packed.version.clone(), packed: None, clients: 0 };
            let known = self.adapters.entry(packed.version.adapter.handle).or_insert_with(new);
            known.packed = Some(packed);
            known.clients += 1;
            self.log.lock().unwrap().copies.wanted(known.version.adapter.handle.0);
        }
    }

    /// Takes every action that the scheduler has. Returns whether the shard was sent anything.
    fn send_commands(&mut self) -> bool {
        let now = Instant::now();
        let mut sent = false;
        while let Some(action) = self.scheduler.poll_action() {
            if let Some(command) = self.command_for(action, now) {
                self.log.lock().unwrap().sent(&command, now);
                // If the stream is closed, the reports say why.
                sent |= self.commands.send(command).is_ok();
            }
        }
        sent
    }

    /// An action that is not for the shard is queued until the commands have been sent.
    fn command_for(&mut self, action: Action, now: Instant) -> Option<Command> {
        match action {
            Action::Step(step) => return Some(wire::step(step, |id| self.clients[&id].settings.clone())),
            Action::Stage { adapter, host_pages } => {
                let packed_path = self.adapters[&adapter].version.packed_path.clone();
                return Some(Command::Stage(pb::Stage { adapter: adapter.0, packed_path, host_pages }));
            }
            Action::Upload { adapter, device_pages } => {
                let packed_path = self.adapters[&adapter].version.packed_path.clone();
                return Some(Command::Upload(pb::Upload { adapter: adapter.0, packed_path, device_pages }));
            }
            Action::Evict { adapter, tier } => return Some(wire::evict(adapter, tier)),
            Action::PagesFreed(pages) => return Some(Command::Poison(pb::Poison { pages })),

            Action::Started { request, cached_tokens } => {
                self.note(request, Progress::Started { at: now, cached_tokens });
            }
            Action::PromptScored { request, scores } => self.note(request, Progress::Prompt(scores)),
            Action::Token { request, scored, finish, drafts } => {
                self.note(request, Progress::Token { scored, finish, drafts, at: now });
            }
            Action::PromptRead { request, pooled } => self.note(request, Progress::PromptRead { pooled, at: now }),
            Action::Failed { request, failure } => self.updates.push((request, Update::Failed(failure))),
            Action::AdapterUnused(adapter) => self.releases.push((adapter, Release::PackedAdapter)),
            Action::AdapterForgotten(adapter) => self.releases.push((adapter, Release::Everything)),
        }
        None
    }

    fn note(&mut self, request: RequestId, progress: Progress) {
        self.updates.push((request, Update::Progress(progress)));
    }

    fn tell_clients(&mut self) {
        for (id, update) in std::mem::take(&mut self.updates) {
            let is_last = !matches!(
                update,
                Update::Progress(Progress::Started { .. } | Progress::Prompt(_) | Progress::Token { finish: None, .. })
            );
            if let Some(client) = self.clients.get(&id) {
                client.updates.send(update);
            }
            if is_last {
                self.remove_client(id);
            }
        }
    }

    fn tell_pausers(&mut self) {
        if !self.pausers.is_empty() && !self.scheduler.is_pausing() {
            self.pausers.drain(..).for_each(|reply| _ = reply.send(self.scheduler.is_paused()));
        }
    }

    fn remove_client(&mut self, id: RequestId) {
        let adapter = self.clients.remove(&id).and_then(|client| client.adapter);
        if let Some(known) = adapter.and_then(|adapter| self.adapters.get_mut(&adapter)) {
            known.clients -= 1;
        }
    }

    fn release_adapters(&mut self) {
        for (adapter, release) in self.releases.drain(..) {
            // A request may have come for the adapter after the scheduler let go of it, in the same turn.
            let Some(known) = self.adapters.get_mut(&adapter).filter(|known| known.clients == 0) else { continue };
            match release {
                Release::PackedAdapter => known.packed = None,
                Release::Everything => drop(self.adapters.remove(&adapter)),
            }
        }
    }
}

/// Into the scheduler's part, the shard's, and the grammar that must be kept. `room` gives the new tokens that fit.
fn split_task(task: Task, room: impl FnOnce() -> u32) -> (scheduler::Task, pb::Admission, Option<Arc<Grammar>>) {
    match task {
        Task::Score { prompt_logprobs } => (scheduler::Task::Score { prompt_logprobs }, wire::reading(None), None),
        Task::Pool(pooling) => (scheduler::Task::Pool { start: pooling.start }, wire::reading(Some(pooling)), None),
        Task::Generate(Generate { max_new_tokens, mut end_tokens, sampling, grammar, prompt_logprobs, prediction }) => {
            end_tokens.extend(grammar.iter().flat_map(|grammar| &grammar.end_tokens));
            // At least one, so that a prompt that leaves no room is refused as too long.
            let max_new_tokens = max_new_tokens.unwrap_or_else(|| room().max(1));
            let needs_history = sampling.has_penalty() || grammar.is_some() || !sampling.bad_words.is_empty();
            let settings = wire::settings(sampling, grammar.as_ref().map(|grammar| grammar.id()), &end_tokens);
            let generate =
                scheduler::Generate { max_new_tokens, end_tokens, needs_history, prompt_logprobs, prediction };
            (scheduler::Task::Generate(generate), settings, grammar)
        }
    }
}

fn shard_failed(reason: &str) -> ControlFlow<Ending> {
    Break(Ending::ShardFailed(reason.to_owned()))
}
