//! The library's reports as JSON, in the same shape for both programs.

use serde_json::{Value, json};
use ucr::{Lane, Lanes, Refusal};

pub fn names(lanes: &[Lane]) -> Vec<&'static str> {
    lanes.iter().map(|lane| lane.name()).collect()
}

pub fn lanes(lanes: &Lanes) -> Value {
    json!({ "message": lanes.message.map(Lane::name), "bulk": names(&lanes.bulk) })
}

pub fn refusal(refusal: &Refusal) -> Value {
    json!({
        "lane": refusal.lane.name(),
        "cause": format!("{:?}", refusal.cause),
        "reason": refusal.reason,
        "remedy": refusal.remedy,
    })
}

/// A value for people: strings without quotes, lists with commas, and `null` as `absent`.
pub fn plain(value: &Value, absent: &str) -> String {
    match value {
        Value::Null => absent.to_owned(),
        Value::String(text) => text.clone(),
        Value::Array(items) if items.is_empty() => absent.to_owned(),
        Value::Array(items) => {
            items.iter().map(|item| plain(item, absent)).collect::<Vec<_>>().join(", ")
        }
        other => other.to_string(),
    }
}

/// The result of [`lanes`], for people.
pub fn describe_lanes(lanes: &Value) -> String {
    format!("message {}; bulk {}", plain(&lanes["message"], "none"), plain(&lanes["bulk"], "none"))
}
