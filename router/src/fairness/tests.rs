use std::collections::VecDeque;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::oneshot;

use super::room::Notice;
use super::*;
use crate::error::Kind;

fn party(tenant: u64, work: impl Hash) -> Party {
    Party::new(Tenant(tenant), work)
}

/// The order in which these get the one turn of a line, if all are waiting from the start.
fn order_of_turns(parties: &[Party]) -> Vec<Party> {
    let line = Line::new(1);
    let mut current = line.turn(party(99, ())).now_or_never();
    let mut waiting: VecDeque<_> = parties.iter().map(|&party| (party, line.turn(party).boxed())).collect();
    assert!(waiting.iter_mut().all(|(_, turn)| turn.now_or_never().is_none()));
    let mut order = Vec::new();
    while current.take().is_some() && !waiting.is_empty() {
        let next = waiting.iter_mut().position(|(_, turn)| {
            current = turn.now_or_never();
            current.is_some()
        });
        order.push(waiting.remove(next.unwrap()).unwrap().0);
    }
    order
}

#[test]
fn tenants_take_turns_however_many_adapters_one_has() {
    let parties: Vec<_> = (0..200).map(|adapter| party(1, adapter)).chain([party(2, 0); 3]).collect();
    let tenants: Vec<_> = order_of_turns(&parties).iter().map(|party| party.tenant.0).collect();
    assert_eq!((&tenants[..7], tenants.len()), ([1, 2, 1, 2, 1, 2, 1].as_slice(), 203));
}

#[test]
fn a_tenants_kinds_of_work_take_turns() {
    let (a, b) = (party(1, "a"), party(1, "b"));
    assert_eq!(order_of_turns(&[a, a, a, a, b, b]), [a, b, a, b, a, a]);
}

#[test]
fn a_waiter_that_leaves_takes_no_turn_with_it() {
    let line = Line::new(1);
    let first = line.turn(party(1, ())).now_or_never();
    let [mut early, mut granted, mut last] = [2, 3, 4].map(|tenant| line.turn(party(tenant, ())).boxed());
    assert!([&mut early, &mut granted, &mut last].into_iter().all(|turn| turn.now_or_never().is_none()));
    drop((early, first, granted));
    assert!(last.now_or_never().is_some());
}

#[test]
fn with_spares_a_party_waits_only_for_its_own_turns() {
    let line = Line::with_spares(2);
    let _stalled = [1, 1].map(|tenant| line.turn(party(tenant, ())).now_or_never().unwrap());
    assert!(line.turn(party(1, ())).now_or_never().is_none());
    let spare = line.turn(party(2, ())).now_or_never().unwrap();
    let mut second = line.turn(party(2, ())).boxed();
    assert!((&mut second).now_or_never().is_none());
    drop(spare);
    assert!(second.now_or_never().is_some());
}

#[tokio::test]
async fn a_paced_line_starts_a_few_at_a_time_in_order_and_another_tenant_at_once() {
    let line = Line::with_spares(16).paced(2, Duration::MAX);
    let [first, _second] = [1, 1].map(|tenant| line.turn(party(tenant, ())).now_or_never().unwrap());
    let [mut third, mut fourth] = [1, 1].map(|tenant| line.turn(party(tenant, ())).boxed());
    assert!([&mut third, &mut fourth].into_iter().all(|turn| turn.now_or_never().is_none()));
    assert!(line.turn(party(2, ())).now_or_never().is_some());
    drop(first);
    let _third = third.await;
    assert!(fourth.now_or_never().is_none());
}

#[tokio::test]
async fn work_that_stalls_holds_up_a_paced_line_only_until_it_is_full() {
    let line = Line::new(3).paced(1, Duration::from_millis(1));
    let _stalled = [line.turn(party(1, ())).await, line.turn(party(1, ())).await, line.turn(party(1, ())).await];
    assert!(tokio::time::timeout(Duration::from_millis(20), line.turn(party(1, ()))).await.is_err());
}

fn enter(room: &Room, party: Party, size: usize) -> Option<(Place, Notice)> {
    let notice = Notice::default();
    let mut place = room.place(party, notice.clone());
    place.resize(size).ok().map(|()| (place, notice))
}

fn is_displaced((_, notice): &(Place, Notice)) -> bool {
    notice.given().now_or_never().is_some()
}

#[test]
fn a_full_room_is_split_by_tenant_and_then_by_kind() {
    let room = Room::new(8, "full");
    let flood = |party: fn(u32) -> Party| (0..20).filter_map(|it| enter(&room, party(it), 1)).collect::<Vec<_>>();
    let inside = |places: &[(Place, Notice)]| places.iter().filter(|place| !is_displaced(place)).count();
    let many_adapters = flood(|adapter| party(1, adapter));
    assert_eq!(inside(&many_adapters), 8);
    let (one_kind, another_kind) = (flood(|_| party(2, "a")), flood(|_| party(2, "b")));
    assert_eq!([inside(&many_adapters), inside(&one_kind), inside(&another_kind)], [4, 2, 2]);
}

#[test]
fn a_room_never_holds_more_than_its_capacity_and_is_empty_when_all_have_left() {
    let (room, mut random) = (Room::new(100, "full"), fastrand::Rng::with_seed(7));
    let mut places = Vec::new();
    for _ in 0..2000 {
        let (party, size) = (party(random.u64(..3), random.u8(..3)), random.usize(..40));
        let chosen = random.usize(..places.len().max(1));
        match (random.u8(..5), places.get_mut(chosen)) {
            (0, Some(_)) => drop(places.swap_remove(chosen)),
            (1, Some(((place, _), held))) => *held = Place::resize(place, size).map_or(*held, |()| size),
            (2, Some(((place, _), _))) => place.move_to(party),
            _ => places.extend(enter(&room, party, size).map(|place| (place, size))),
        }
        let inside = places.iter().filter(|(place, _)| !is_displaced(place));
        assert!(inside.map(|(_, size)| size).sum::<usize>() <= 100);
    }
    assert!(places.iter().any(|(place, _)| is_displaced(place)));
    drop(places);
    assert!(enter(&room, party(0, ()), 100).is_some());
}

#[test]
fn shared_work_runs_while_anyone_waits_and_gives_its_turn_back_when_nobody_does() {
    let (flights, line) = (Flights::new(), Line::new(1));
    let (sender, receiver) = oneshot::channel::<()>();
    let mut first = flights.share("key", &line, party(1, ()), receiver.map(drop)).boxed();
    let mut second = flights.share("key", &line, party(2, ()), async {}).boxed();
    assert!((&mut first).now_or_never().is_none() && (&mut second).now_or_never().is_none());
    drop(first);
    assert!(!sender.is_closed());
    drop(second);
    assert!(sender.is_closed());
    assert!(flights.share("key", &line, party(1, ()), async {}).now_or_never().is_some());
}

#[test]
fn work_that_waits_in_one_tenants_queue_begins_on_anothers_turn() {
    let (flights, line) = (Flights::new(), Line::with_spares(1));
    let _stalled = line.turn(party(1, ())).now_or_never().unwrap();
    let mut queued = flights.share("key", &line, party(1, ()), async { 1 }).boxed();
    assert_eq!((&mut queued).now_or_never(), None);
    assert_eq!(flights.share("key", &line, party(2, ()), async { 2 }).now_or_never(), Some(2));
    assert_eq!(queued.now_or_never(), Some(2));
}

#[test]
fn full_memory_refuses_large_requests_alone_and_only_until_one_shrinks_or_ends() {
    let (bound, megabyte) = (MemoryBound::new(4 << 20), 1 << 20);
    let [first, second] = [(); 2].map(|()| bound.account(party(1, ())));
    let mut large = first.charge(4 * megabyte + megabyte / 4).unwrap();
    let mut small = second.charge(megabyte / 4).unwrap();
    assert_eq!(small.grow(1).unwrap_err().kind, Kind::Overloaded);
    assert_eq!(large.grow(1).unwrap_err().kind, Kind::Invalid);
    large.resize(3 * megabyte).unwrap();
    small.grow(megabyte).unwrap();
    drop(large);
    small.resize(4 * megabyte).unwrap();
}
