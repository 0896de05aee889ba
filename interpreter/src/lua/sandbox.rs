//! Runs each call in a new Lua state that has no access to files, processes or the network.

use super::{
    ScriptRequest,
    convert::{self, ConversionError, JsonConverter},
    kube_module,
};
use mlua::{Function, Lua, LuaOptions, MultiValue, StdLib, Table, chunk::ChunkMode};
use regatta_crds::{condition::truncate_message, interpreter::Operation};
use serde_json::Value;

/// Why a script cannot be compiled or run.
#[derive(Debug, thiserror::Error)]
pub enum ScriptError {
    #[error("{}", format_error(.0))]
    Compilation(mlua::Error),
    #[error("fails: {}", truncate_message(&format_error(.0), MAX_ERROR_BYTES))]
    Execution(mlua::Error),
    #[error("is not defined by its script")]
    UndefinedFunction,
    #[error("returns {0}")]
    InvalidResult(ConversionError),
}

const MEMORY_LIMIT: usize = 64 << 20;
/// A script controls its error message, which the parent process would otherwise read in full.
const MAX_ERROR_BYTES: usize = 1000;

/// These functions load code, which could be malicious bytecode, or run code after the call has ended.
const REMOVED_GLOBALS: [&str; 9] =
    ["load", "loadstring", "loadfile", "dofile", "module", "newproxy", "getfenv", "setfenv", "collectgarbage"];

/// A `pairs` that iterates over the array part first, and then over string keys in sorted order. Scripts written for
/// Karmada rely on that order when they build lists from an object's fields.
const ORDERED_PAIRS: &str = "
    local next, type, sort, check = next, type, table.sort, pairs
    function pairs(t)
        check(t)
        local keys, names, at = {}, {}, 0
        for key in next, t do
            local list = type(key) == 'string' and names or keys
            list[#list + 1] = key
        end
        sort(names)
        for i = 1, #names do keys[#keys + 1] = names[i] end
        return function()
            repeat at = at + 1 until at > #keys or t[keys[at]] ~= nil
            if at <= #keys then return keys[at], t[keys[at]] end
        end, t, nil
    end";

fn create_state() -> mlua::Result<Lua> {
    let lua = Lua::new_with(StdLib::TABLE | StdLib::STRING | StdLib::MATH | StdLib::OS, LuaOptions::default())?;
    lua.set_memory_limit(MEMORY_LIMIT)?;
    let globals = lua.globals();
    for name in REMOVED_GLOBALS {
        globals.raw_remove(name)?;
    }
    globals.get::<Table>("string")?.raw_remove("dump")?;
    let os: Table = globals.get("os")?;
    globals.set("os", lua.create_table_from([("time", os.get::<Function>("time")?), ("date", os.get("date")?)])?)?;
    // `print` is a no-op, because stdout carries the worker's responses.
    globals.set("print", lua.create_function(|_, _: MultiValue| Ok(()))?)?;
    let require = |lua: &Lua, name: String| match name.as_str() {
        "kube" => kube_module::create_module(lua),
        "table" | "string" | "math" | "os" => lua.globals().get(name),
        _ => Err(mlua::Error::runtime(format!("there is no module {name}; the only one is kube"))),
    };
    lua.load(ORDERED_PAIRS).set_name("=pairs").exec()?;
    globals.set("require", lua.create_function(require)?)?;
    Ok(lua)
}

fn load_script(lua: &Lua, script: &str) -> mlua::Result<Function> {
    lua.load(script.trim_start_matches('\u{feff}')).set_name("=script").set_mode(ChunkMode::Text).into_function()
}

/// Returns the first line of `error`, without the traceback.
fn format_error(error: &mlua::Error) -> String {
    match error {
        mlua::Error::CallbackError { cause, .. } => format_error(cause),
        mlua::Error::MemoryError(_) => format!("it needs more than {} MiB", MEMORY_LIMIT >> 20),
        mlua::Error::SyntaxError { message, .. } | mlua::Error::RuntimeError(message) => {
            message.lines().next().unwrap_or_default().into()
        }
        other => other.to_string().lines().next().unwrap_or_default().into(),
    }
}

/// Compiles `script` without running it, and returns its syntax error if it has one.
pub fn check_syntax(script: &str) -> Result<(), ScriptError> {
    create_state().and_then(|lua| load_script(&lua, script).map(drop)).map_err(ScriptError::Compilation)
}

pub(super) fn run_script(
    ScriptRequest { script, operation, arguments }: &ScriptRequest,
) -> Result<Vec<Value>, ScriptError> {
    let lua = create_state().map_err(ScriptError::Execution)?;
    load_script(&lua, script).and_then(|chunk| chunk.call::<()>(())).map_err(ScriptError::Execution)?;
    let function: Function =
        lua.globals().raw_get(operation.get_script_names().1).map_err(|_| ScriptError::UndefinedFunction)?;
    let mut empty_tables = Vec::new();
    let lua_arguments = arguments.iter().map(|argument| convert::to_lua(&lua, argument, &mut empty_tables));
    let results: MultiValue = lua_arguments
        .collect::<mlua::Result<MultiValue>>()
        .and_then(|lua_arguments| function.call(lua_arguments))
        .map_err(ScriptError::Execution)?;
    // The results of these operations are applied to a member, where `emptyDir: {}` differs from an absent field.
    let is_applied = matches!(operation, Operation::Retain | Operation::ReviseReplica);
    let (mut converter, inputs) = if is_applied {
        (JsonConverter::new(&empty_tables), arguments.iter().collect())
    } else {
        (JsonConverter::new(&[]), Vec::new())
    };
    results
        .iter()
        .take(2)
        .map(|result| converter.convert_result(result, &inputs).map_err(ScriptError::InvalidResult))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn run_retain(body: &str, object: Value) -> Result<Value, String> {
        let script = format!("local kube = require('kube')\nfunction Retain(o) {body} end");
        run_script(&ScriptRequest { script, operation: Operation::Retain, arguments: vec![object] })
            .map(|mut results| results.remove(0))
            .map_err(|error| error.to_string())
    }

    #[test]
    fn unmodified_object_round_trips() {
        let object =
            json!({"a": {}, "b": [], "c": [{"emptyDir": {}}, 1.5, "é"], "big": 9_007_199_254_740_993_i64, "t": false});
        assert_eq!(run_retain("return o", object.clone()).unwrap(), object);
    }

    #[test]
    fn empty_table_takes_json_type_of_input() {
        let body = "table.insert(o.list, 1, {x = 1}); o.was = {}; o.new = {}; return o";
        let result = run_retain(body, json!({"list": [{"emptyDir": {}}], "was": [1]})).unwrap();
        assert_eq!(result, json!({"list": [{"x": 1}, {"emptyDir": {}}], "was": []}));
    }

    #[test]
    fn pairs_iterates_in_key_order_and_allows_removal() {
        let body = "local seen = '' for k, v in pairs(o) do seen = seen .. k .. v; o.m = nil end return seen";
        assert_eq!(
            run_retain(body, json!({"z": 1, "a": 2, "m": 3, "Worker": 4, "Launcher": 5})).unwrap(),
            "Launcher5Worker4a2z1"
        );
    }

    #[test]
    fn the_kube_module_reads_quantities_and_pods() {
        let pod = json!({"spec": {
            "nodeSelector": {"a": "b"},
            "imagePullSecrets": [{"name": "pull"}],
            "containers": [{"resources": {"limits": {"cpu": "1"}}}],
        }});
        for (expression, expected) in [
            ("kube.resourceAdd('1Gi', nil, '512Mi')", json!("1536Mi")),
            ("kube.resourceAdd('250m', 1)", json!("1250m")),
            ("kube.getResourceQuantity('250m')", json!(0.25)),
            ("kube.getResourceQuantity(nil)", json!(0)),
            (
                "kube.accuratePodRequirements(o)",
                json!({"nodeClaim": {"nodeSelector": {"a": "b"}}, "resourceRequest": {"cpu": "1"}}),
            ),
            ("kube.accuratePodRequirements({})", Value::Null),
            (
                "kube.getPodDependencies(o)",
                json!([{"apiVersion": "v1", "kind": "Secret", "namespace": "default", "name": "pull"}]),
            ),
        ] {
            assert_eq!(run_retain(&format!("return {expression}"), pod.clone()).unwrap(), expected, "{expression}");
        }
    }

    #[test]
    fn script_failures_return_descriptive_errors() {
        for (body, expected) in [
            ("return o.a.b", "fails: script:2: attempt to index field 'a'"),
            ("local s = 'x' while true do s = s .. s end", "more than 64 MiB"),
            ("local function f() return 1 + f() end return f()", "stack overflow"),
            ("o.o = o return o", "nest more than"),
            ("local t = {1} for i = 1, 60 do t = {t, t} end return t", "more than 8 MiB"),
            ("return {1, a = 2}", "neither a list nor an object"),
            ("return {f = print}", "a function"),
            ("return 0/0", "not finite"),
            ("return '\\255'", "not UTF-8"),
            ("return kube.getResourceQuantity('-1')", "negative"),
            ("return io.open('a')", "global 'io'"),
            ("return os.execute('true')", "field 'execute'"),
            ("return loadstring('return 1')", "global 'loadstring'"),
            ("return require('io')", "there is no module io"),
            ("return debug.sethook()", "global 'debug'"),
        ] {
            let error = run_retain(body, json!({})).unwrap_err();
            assert!(error.contains(expected), "{body}: {error}");
        }
        assert!(check_syntax("function f(").unwrap_err().to_string().starts_with("script:1:"));
        assert!(check_syntax("\u{1b}LuaQ").is_err() && check_syntax("while true do end").is_ok());
    }
}
