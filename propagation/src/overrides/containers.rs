//! The image, command, args and env overriders, which edit the containers of a pod spec.

use super::{
    EditError,
    image::Image,
    pointer::{count_segments, get_string_mut},
};
use crate::{
    json,
    kinds::pod_spec,
    limits::{Budget, LimitExceeded, Size, WORK_PER_VALUE},
    object_key::GroupKind,
};
use regatta_crds::overrides::{CommandArgsOperator, CommandArgsOverrider, EnvOverrider, ImageOverrider, Operator};
use serde_json::{Value, json};
use std::collections::HashSet;

/// Returns a pointer to each container, or to those named `name`.
fn list_container_pointers(
    kind: &GroupKind,
    object: &Value,
    name: Option<&str>,
    include_init_containers: bool,
    budget: &mut Budget,
) -> Result<Vec<String>, LimitExceeded> {
    let mut pointers = Vec::new();
    budget.charge_work(WORK_PER_VALUE)?;
    let Some(spec_pointer) = pod_spec::get_pod_spec_pointer(kind) else { return Ok(pointers) };
    let lists: &[&str] = if include_init_containers { &["containers", "initContainers"] } else { &["containers"] };
    for &list in lists {
        let items = object.pointer(spec_pointer).map_or(&[][..], |spec| json::get_items(&spec[list]));
        budget.charge_work(items.len() * (WORK_PER_VALUE + name.map_or(0, str::len)))?;
        for (index, container) in items.iter().enumerate() {
            if name.is_none_or(|name| json::get_str(&container["name"]) == name) {
                pointers.push(format!("{spec_pointer}/{list}/{index}"));
            }
        }
    }
    Ok(pointers)
}

/// Calls `edit` on the list `field` of the container at the pointer `container`. `edit` may grow the list by `added`.
/// An empty result is omitted.
fn edit_list(
    object: &mut Value,
    container: &str,
    field: &str,
    added: Size,
    budget: &mut Budget,
    edit: impl FnOnce(&mut Vec<Value>),
) -> Result<(), LimitExceeded> {
    budget.reserve_size(added, count_segments(container) + 1)?;
    let Some(container) = json::get_object_mut(object, container) else { return Ok(()) };
    budget.charge_work(container.get(field).map_or(0, |list| Size::from_value(list).to_work()))?;
    let mut list = match container.remove(field) {
        Some(Value::Array(items)) => items,
        _ => Vec::new(),
    };
    edit(&mut list);
    if !list.is_empty() {
        container.insert(field.to_owned(), list.into());
    }
    Ok(())
}

pub fn apply_image_overrider(
    overrider: &ImageOverrider,
    kind: &GroupKind,
    object: &mut Value,
    budget: &mut Budget,
) -> Result<(), EditError> {
    let all_containers = overrider.all_containers == Some(true);
    let paths = match &overrider.predicate {
        Some(predicate) => vec![predicate.path.clone()],
        None => list_container_pointers(kind, object, None, all_containers, budget)?
            .into_iter()
            .map(|container| container + "/image")
            .collect(),
    };
    let value = overrider.value.as_deref().unwrap_or_default();
    for path in paths {
        let reference = get_string_mut(object, &path)?;
        budget.charge_work(path.len() + reference.len())?;
        budget.reserve_size(Size::from_scalar_length(value.len()), count_segments(&path))?;
        let mut image = Image::parse(reference).ok_or_else(|| EditError::InvalidImage { path: path.clone() })?;
        image.edit_component(overrider.component, overrider.operator, value);
        *reference = image.to_string();
    }
    Ok(())
}

pub fn apply_command_args_overrider(
    overrider: &CommandArgsOverrider,
    field: &str,
    kind: &GroupKind,
    object: &mut Value,
    budget: &mut Budget,
) -> Result<(), EditError> {
    let mut size = Size::EMPTY_COLLECTION;
    for argument in &overrider.value {
        size.add_child("", Size::from_scalar_length(argument.len()));
    }
    budget.charge_work(size.to_work())?;
    let overrider_arguments: HashSet<&str> = overrider.value.iter().map(String::as_str).collect();
    for container in list_container_pointers(kind, object, Some(&overrider.container_name), false, budget)? {
        edit_list(object, &container, field, size, budget, |arguments| match overrider.operator {
            CommandArgsOperator::Add => arguments.extend(overrider.value.iter().map(|argument| json!(argument))),
            CommandArgsOperator::Remove => arguments
                .retain(|argument| argument.as_str().is_none_or(|argument| !overrider_arguments.contains(argument))),
        })?;
    }
    Ok(())
}

pub fn apply_env_overrider(
    overrider: &EnvOverrider,
    kind: &GroupKind,
    object: &mut Value,
    budget: &mut Budget,
) -> Result<(), EditError> {
    let container_name = overrider.container_name.as_deref();
    let new_variable = match &overrider.value_from {
        Some(source) => json!({"name": overrider.name, "valueFrom": source}),
        None => json!({"name": overrider.name, "value": overrider.value}),
    };
    let mut size = Size::EMPTY_COLLECTION;
    size.add_child("", Size::from_value(&new_variable));
    budget.charge_work(size.to_work())?;
    for container in list_container_pointers(kind, object, container_name, container_name.is_some(), budget)? {
        edit_list(object, &container, "env", size, budget, |variables| {
            // A replaced variable keeps its index, because later variables may refer to it.
            let index = variables.iter().position(|variable| variable["name"] == overrider.name);
            variables.retain(|variable| variable["name"] != overrider.name);
            match (overrider.operator, index) {
                (Operator::Remove, _) | (Operator::Replace, None) => {}
                (_, index) => variables.insert(index.unwrap_or(variables.len()), new_variable.clone()),
            }
        })?;
    }
    Ok(())
}
