//! The Lua module that `require("kube")` returns.

use super::convert::{JsonConverter, to_lua};
use mlua::{Error, Lua, Table, Value as LuaValue, Variadic};
use regatta_crds::quantity::Quantity;
use regatta_propagation::kinds::pod_spec;
use serde_json::{Value, json};

/// Parses `input`, treating nil and the empty string as zero.
fn parse_quantity(input: Option<String>) -> mlua::Result<Quantity> {
    input.filter(|input| !input.is_empty()).map_or(Ok(Quantity::ZERO), |input| input.parse().map_err(Error::runtime))
}

fn read_pod_spec(template: &LuaValue) -> mlua::Result<Value> {
    let template = JsonConverter::new(&[])
        .convert_result(template, &[])
        .map_err(|error| Error::runtime(format!("a pod template contains {error}")))?;
    Ok(template.get("spec").cloned().unwrap_or_default())
}

pub fn create_module(lua: &Lua) -> mlua::Result<Table> {
    let add_quantities = |_: &Lua, quantities: Variadic<Option<String>>| {
        let mut sum = Quantity::ZERO;
        for quantity in quantities {
            sum = sum + parse_quantity(quantity)?;
        }
        Ok(sum.to_string())
    };
    let quantity_to_number = |_: &Lua, quantity: Option<String>| match parse_quantity(quantity)? {
        quantity if quantity < Quantity::ZERO => Err(Error::runtime("a quantity may not be negative")),
        quantity => Ok(quantity.as_f64()),
    };
    let get_requirements = |lua: &Lua, template: LuaValue| {
        let spec = read_pod_spec(&template)?;
        let requirements = pod_spec::parse_pod_requirements(&spec).map_err(Error::runtime)?;
        to_lua(lua, &json!(requirements), &mut Vec::new())
    };
    let get_dependencies = |lua: &Lua, (template, namespace): (LuaValue, Option<String>)| {
        let namespace = namespace.filter(|namespace| !namespace.is_empty()).unwrap_or_else(|| "default".into());
        let build_entry =
            |(kind, name)| json!({"apiVersion": "v1", "kind": kind, "namespace": namespace, "name": name});
        let spec = read_pod_spec(&template)?;
        to_lua(lua, &pod_spec::list_pod_references(&spec).into_iter().map(build_entry).collect(), &mut Vec::new())
    };
    lua.create_table_from([
        ("resourceAdd", lua.create_function(add_quantities)?),
        ("getResourceQuantity", lua.create_function(quantity_to_number)?),
        ("accuratePodRequirements", lua.create_function(get_requirements)?),
        ("getPodDependencies", lua.create_function(get_dependencies)?),
    ])
}
