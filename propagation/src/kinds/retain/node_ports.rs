//! Keeps the node ports that a member allocated for a Service, whatever else changes in its ports.

use crate::{json, template::Template};
use regatta_crds::well_known;
use serde_json::Value;

/// The port number in [`well_known::HUB_NODE_PORTS`] for a port whose number was changed. No valid port has it.
const RENUMBERED: i64 = 0;

fn parse_hub_node_ports(live: &Value) -> Vec<(i64, i64)> {
    let parse_pair = |pair: &str| {
        let (port, node_port) = pair.split_once(':')?;
        Some((port.parse().ok()?, node_port.parse().ok()?))
    };
    json::get_str(&live["metadata"]["annotations"][well_known::HUB_NODE_PORTS])
        .split(',')
        .filter_map(parse_pair)
        .collect()
}

/// Removes the node ports that the hub allocated from `rendered`, and records them in an annotation of it.
///
/// Changing a port's number with `kubectl edit` makes the user the manager of the whole list item, so its allocated
/// node port then appears user-specified on the hub. Only the annotation on `live` distinguishes the two cases.
pub fn withhold_hub_node_ports(template: &Template, rendered: &mut Value, live: Option<&Value>) {
    let recorded = live.map(parse_hub_node_ports).unwrap_or_default();
    let mut withheld_ports = Vec::new();
    for &(port, node_port) in &template.node_ports {
        let is_rendered = json::get_items(&rendered["spec"]["ports"]).iter().any(|item| item["nodePort"] == node_port);
        let was_allocated = recorded.iter().any(|(_, recorded_node_port)| *recorded_node_port == node_port);
        if !is_rendered {
            withheld_ports.push((port, node_port));
        } else if was_allocated && !recorded.contains(&(port, node_port)) {
            withheld_ports.push((RENUMBERED, node_port));
        }
    }
    if withheld_ports.is_empty() {
        return;
    }
    for item in json::iter_items_mut(&mut rendered["spec"], "ports") {
        if withheld_ports.iter().any(|(_, node_port)| item["nodePort"] == *node_port) {
            json::remove_fields(item, "", &["nodePort"]);
        }
    }
    let pairs: Vec<_> = withheld_ports.iter().map(|(port, node_port)| format!("{port}:{node_port}")).collect();
    rendered["metadata"]["annotations"][well_known::HUB_NODE_PORTS] = pairs.join(",").into();
}

/// Sets each missing `nodePort` in `rendered` to that of the matching port in `live`.
pub(super) fn merge_node_ports(rendered: &mut Value, live: &Value) {
    if !matches!(json::get_str(&rendered["spec"]["type"]), "NodePort" | "LoadBalancer") {
        return;
    }
    let rendered_ports = json::get_items(&rendered["spec"]["ports"]);
    let mut unmatched: Vec<_> = json::get_items(&live["spec"]["ports"]).iter().collect();
    let is_single_port = rendered_ports.len() == 1 && unmatched.len() == 1;
    unmatched.retain(|live_port| {
        live_port["nodePort"].is_i64()
            && rendered_ports.iter().all(|rendered_port| rendered_port["nodePort"] != live_port["nodePort"])
    });
    for fields in [&["name"][..], &["port", "protocol"], &["targetPort", "protocol"]] {
        for rendered_port in json::iter_items_mut(&mut rendered["spec"], "ports")
            .filter(|rendered_port| rendered_port["nodePort"].is_null())
        {
            let is_counterpart =
                |live_port: &&Value| is_single_port || fields.iter().all(|name| rendered_port[name] == live_port[name]);
            if let Some(index) = unmatched.iter().position(is_counterpart) {
                rendered_port["nodePort"] = unmatched.remove(index)["nodePort"].clone();
            }
        }
    }
}
