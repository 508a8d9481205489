//! What the doctor found, as `/diagnostics` and `lorax-launcher doctor` show it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::engine::CostModel;

/// The check whose failure fails readiness.
const RESET: &str = "reset";

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
pub enum Status {
    Ok,
    Unknown,
    Warn,
    Fail,
}

impl Status {
    pub const ALL: [Self; 4] = [Self::Ok, Self::Unknown, Self::Warn, Self::Fail];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Unknown => "unknown",
            Self::Warn => "warn",
            Self::Fail => "fail",
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Finding {
    pub check: String,
    pub status: Status,
    pub detail: String,
    /// Empty if the status is `ok`.
    pub remedy: String,
}

impl Finding {
    pub fn new(check: &str, status: Status, detail: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { check: check.to_owned(), status, detail: detail.into(), remedy: remedy.into() }
    }

    /// Compares the step that was timed at the start with the card's roofline.
    pub fn of_speed(cost_model: &CostModel) -> Self {
        let measured = format!("a one-token step took {:.2} ms at the start", cost_model.step_seconds * 1e3);
        let Some(floor) = cost_model.floor_seconds else {
            let remedy = "compare it with the weights' size over the memory's bandwidth";
            return Self::new(
                "speed",
                Status::Unknown,
                format!("{measured}; this device's floor is not known"),
                remedy,
            );
        };
        let detail = format!("{measured}, {:.1} times this card's floor", cost_model.step_seconds / floor);
        if cost_model.started_slow() {
            let remedy = "see the other findings; if none explains it, reset the GPU or use another node";
            return Self::new("speed", Status::Warn, detail, remedy);
        }
        Self::new("speed", Status::Ok, detail, "")
    }

    /// Reads the list that `lorax_server.doctor` writes.
    pub fn parse_all(json: &str) -> serde_json::Result<Vec<Self>> {
        serde_json::from_str(json)
    }

    pub fn asks_for_reset(&self) -> bool {
        self.check == RESET && self.status == Status::Fail
    }
}

#[derive(Serialize, JsonSchema)]
pub struct Diagnosis {
    /// The worst of the findings. One that is `unknown` counts as `ok`.
    pub status: Status,
    /// The worst first, and a reset before all else.
    pub findings: Vec<Finding>,
}

impl Diagnosis {
    pub fn new(mut findings: Vec<Finding>) -> Self {
        findings.sort_by_key(|finding| (std::cmp::Reverse(finding.status), finding.check != RESET));
        let status = match findings.first().map(|worst| worst.status) {
            None => Status::Unknown,
            Some(Status::Unknown) => Status::Ok,
            Some(worst) => worst,
        };
        Self { status, findings }
    }
}
