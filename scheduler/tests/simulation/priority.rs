//! A request's priority orders its own tenant's line, and no other's.

use lorax_scheduler::{Config, Request, RequestId, TenantId};

use crate::sim::{Sim, adapter, prompt, request, roomy};

/// Submits requests of these tenants, adapters and priorities to one slot. Returns their places in the order run.
fn order(asked: &[(u64, Option<u64>, i64)]) -> Vec<usize> {
    let mut sim = Sim::new(Config { slots: 1, ..roomy() });
    sim.serve(request(adapter(1, 1), prompt(99, 4), 1));
    let submit = |(topic, &(tenant, id, priority)): (u32, &(u64, Option<u64>, i64))| {
        let plain = request(id.and_then(|id| adapter(id, 1)), prompt(topic, 4), 2);
        sim.submit(Request { tenant: TenantId(tenant), priority, ..plain })
    };
    let ids: Vec<RequestId> = (0..).zip(asked).map(submit).collect();
    sim.finish();
    let admitted = sim.steps.iter().flat_map(|step| &step.admissions);
    admitted.filter_map(|it| ids.iter().position(|&id| id == it.request)).collect()
}

#[test]
fn the_lowest_priority_goes_first_across_a_tenants_adapters() {
    assert_eq!(order(&[(0, None, 5), (0, Some(1), 0), (0, None, 0), (0, None, -3), (0, Some(1), 9)]), [3, 1, 2, 0, 4]);
}

#[test]
fn priority_takes_no_turn_from_another_tenant() {
    let with = |priority| order(&[(1, None, 0), (1, None, 0), (2, None, priority), (2, None, priority)]);
    assert_eq!((with(0), with(i64::MIN)), (vec![0, 2, 1, 3], vec![0, 2, 1, 3]));
}
