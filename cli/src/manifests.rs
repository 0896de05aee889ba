//! Reads Kubernetes manifests from files, directories and standard input, as kubectl does.

use anyhow::{Context, anyhow, bail, ensure};
use clap::Args;
use regatta_propagation::{
    object_key::{GroupKind, ObjectKey},
    yaml,
};
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::{
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
};

/// The maximum nesting depth of a document. Generated CRDs are deeply nested.
const MAX_DEPTH: usize = 120;
/// The stack size that a thread needs to parse [`MAX_DEPTH`] levels. The main thread has this much.
pub const PARSER_STACK_BYTES: usize = 8 << 20;

#[derive(Args, Default)]
#[command(about = None, long_about = None)]
pub struct FileOptions {
    /// A manifest file or directory, or - for standard input; may be repeated
    #[arg(short = 'f', long = "filename", value_name = "FILE", value_delimiter = ',')]
    pub paths: Vec<PathBuf>,
    /// Read directories recursively
    #[arg(short = 'R', long)]
    pub recursive: bool,
}

/// An object that has an `apiVersion`, a `kind` and a name.
#[derive(Clone)]
pub struct Manifest {
    pub object: Value,
    /// The source file and line, for error messages.
    pub location: String,
}

impl Manifest {
    fn get_string(&self, pointer: &str) -> &str {
        self.object.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
    }

    pub fn api_version(&self) -> &str {
        self.get_string("/apiVersion")
    }

    pub fn kind(&self) -> GroupKind {
        GroupKind::from_api_version(self.api_version(), self.get_string("/kind"))
    }

    pub fn key(&self) -> ObjectKey {
        ObjectKey::new(self.kind(), self.get_string("/metadata/namespace"), self.get_string("/metadata/name"))
    }

    /// Fails if a Secret has a value that is not a string. The hub's own error for that may quote the Secret, and so
    /// would be withheld.
    pub fn validate_secret_values(&self) -> anyhow::Result<()> {
        if !self.kind().is_secret() {
            return Ok(());
        }
        let location = &self.location;
        let key = self.key();
        for field in ["data", "stringData"] {
            let values = &self.object[field];
            ensure!(
                values.is_object() || values.is_null(),
                "{location}: {key}: {field} must be a map of keys to strings"
            );
            for (name, value) in values.as_object().into_iter().flatten() {
                ensure!(
                    value.is_string() || value.is_null(),
                    "{location}: {key}: {field}.{name} is not a string; quote it"
                );
            }
        }
        Ok(())
    }

    /// Sets or removes `metadata.namespace` as kubectl does. Fails if it conflicts with an explicit `--namespace`.
    pub fn resolve_namespace(&mut self, is_namespaced: bool, namespace: &DefaultNamespace) -> anyhow::Result<()> {
        let object_namespace = self.get_string("/metadata/namespace").to_owned();
        if !is_namespaced {
            if let Some(metadata) = self.object["metadata"].as_object_mut() {
                metadata.remove("namespace");
            }
        } else if object_namespace.is_empty() {
            self.object["metadata"]["namespace"] = namespace.name.as_str().into();
        } else if namespace.is_explicit && object_namespace != namespace.name {
            bail!(
                "{}: the object is in namespace {object_namespace}, but --namespace says {}",
                self.location,
                namespace.name
            );
        }
        Ok(())
    }
}

/// The namespace for objects that do not specify one.
pub struct DefaultNamespace {
    pub name: String,
    /// Whether it was set by `--namespace`, in which case no object may specify another.
    is_explicit: bool,
}

impl DefaultNamespace {
    pub fn new(flag: Option<&String>, default: &str) -> Self {
        Self { name: flag.map_or(default, String::as_str).into(), is_explicit: flag.is_some() }
    }
}

fn collect_files(path: &Path, recursive: bool, files: &mut Vec<PathBuf>) -> anyhow::Result<()> {
    if !path.is_dir() {
        files.push(path.into());
        return Ok(());
    }
    let entries = fs::read_dir(path).and_then(Iterator::collect::<io::Result<Vec<_>>>);
    let mut entries = entries.with_context(|| format!("cannot read {}", path.display()))?;
    entries.sort_by_key(fs::DirEntry::file_name);
    for entry in entries {
        // Symbolic links to directories are not followed, so there can be no cycle.
        let path = entry.path();
        let is_directory = entry.file_type()?.is_dir();
        let is_manifest =
            path.extension().is_some_and(|extension| ["json", "yaml", "yml"].iter().any(|known| extension == *known));
        if (is_directory && recursive) || (is_manifest && !path.is_dir()) {
            collect_files(&path, recursive, files)?;
        }
    }
    Ok(())
}

impl FileOptions {
    /// Reads all manifests in `paths`. Fails if `paths` is not empty but contains no objects.
    pub fn read_manifests(&self) -> anyhow::Result<Vec<Manifest>> {
        let mut files = Vec::new();
        let mut manifests = Vec::new();
        for path in &self.paths {
            collect_files(path, self.recursive, &mut files)?;
        }
        for file in files {
            for (location, object) in read_located_documents(&file)? {
                let manifest = Manifest { object, location };
                for pointer in ["/apiVersion", "/kind", "/metadata/name"] {
                    let field = pointer[1..].replace('/', ".");
                    ensure!(
                        !manifest.get_string(pointer).is_empty(),
                        "{}: the object has no {field}, or it is not a string",
                        manifest.location
                    );
                }
                let namespace = &manifest.object["metadata"]["namespace"];
                ensure!(
                    namespace.is_null() || namespace.is_string(),
                    "{}: metadata.namespace is not a string",
                    manifest.location
                );
                manifests.push(manifest);
            }
        }
        let format_paths = || self.paths.iter().map(|path| path.display().to_string()).collect::<Vec<_>>().join(", ");
        ensure!(!manifests.is_empty() || self.paths.is_empty(), "there are no objects in {}", format_paths());
        Ok(manifests)
    }
}

/// Parses concatenated JSON documents, and returns each with its line number.
fn parse_json_stream(content: &[u8]) -> serde_json::Result<Vec<(u64, Value)>> {
    let mut stream = serde_json::Deserializer::from_slice(content).into_iter();
    let mut documents = Vec::new();
    let mut counted_offset = 0;
    let mut line = 1;
    loop {
        let start = content.len() - content[stream.byte_offset()..].trim_ascii_start().len();
        line += content[counted_offset..start].iter().filter(|byte| **byte == b'\n').count() as u64;
        counted_offset = start;
        let Some(document) = stream.next() else { return Ok(documents) };
        documents.push((line, document?));
    }
}

fn parse_documents(content: &[u8], is_json_file: bool) -> anyhow::Result<Vec<(u64, Value)>> {
    match content.trim_ascii_start().starts_with(b"{").then(|| parse_json_stream(content)) {
        Some(Ok(documents)) => Ok(documents),
        // YAML may start with a brace too.
        json => yaml::parse_documents_with_lines(content, MAX_DEPTH).map_err(|yaml_error| match json {
            Some(Err(error)) if is_json_file => anyhow!("not valid JSON: {error}"),
            _ => yaml_error.into(),
        }),
    }
}

fn flatten_lists(location: String, mut document: Value, documents: &mut Vec<(String, Value)>) {
    let is_list =
        document["kind"].as_str().is_some_and(|kind| kind.ends_with("List")) && document.get("items").is_some();
    match if is_list { document["items"].take() } else { document } {
        Value::Array(items) => {
            for (number, item) in (1..).zip(items) {
                flatten_lists(format!("{location}, item {number}"), item, documents);
            }
        }
        Value::Null => {}
        object => documents.push((location, object)),
    }
}

/// Returns the location and content of each document in `file`.
fn read_located_documents(file: &Path) -> anyhow::Result<Vec<(String, Value)>> {
    let is_stdin = file == Path::new("-");
    let name = if is_stdin { "standard input".into() } else { file.display().to_string() };
    let read_and_parse =
        || parse_documents(&read_utf8(file)?, file.extension().is_some_and(|extension| extension == "json"));
    let mut documents = Vec::new();
    for (line, document) in read_and_parse().with_context(|| format!("cannot read {name}"))? {
        flatten_lists(format!("{name}, line {line}"), document, &mut documents);
    }
    Ok(documents)
}

/// Reads `file`, or standard input for `-`, and transcodes it to UTF-8.
fn read_utf8(file: &Path) -> anyhow::Result<Vec<u8>> {
    let source: Box<dyn Read> = if file == "-" { Box::new(io::stdin()) } else { Box::new(File::open(file)?) };
    // Windows PowerShell's `>` writes UTF-16.
    let decoder = encoding_rs_io::DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(source);
    let mut bytes = Vec::new();
    decoder.take(yaml::MAX_INPUT_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= yaml::MAX_INPUT_BYTES, "it is larger than {} MiB", yaml::MAX_INPUT_BYTES >> 20);
    Ok(bytes)
}

pub fn read_text(file: &Path) -> anyhow::Result<String> {
    let bytes = read_utf8(file).with_context(|| format!("cannot read {}", file.display()))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Reads the documents of a YAML or JSON file, or of standard input for `-`. Lists are flattened into their items.
pub fn read_documents(file: &Path) -> anyhow::Result<Vec<Value>> {
    Ok(read_located_documents(file)?.into_iter().map(|(_, document)| document).collect())
}

/// Deserializes `document`. An error names `file` and the path of the field.
pub fn deserialize_document<T: DeserializeOwned>(document: &Value, file: &Path) -> anyhow::Result<T> {
    serde_path_to_error::deserialize(document).map_err(|error| anyhow!("in {}: {error}", file.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads `content` as the file `name`. Returns each object's name and line, or the error.
    fn summarize_file(name: &str, content: &[u8]) -> String {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join(name), content).unwrap();
        let files = FileOptions { paths: vec![directory.path().into()], recursive: false };
        let thread_builder = std::thread::Builder::new().stack_size(PARSER_STACK_BYTES);
        let summary = match thread_builder.spawn(move || files.read_manifests()).unwrap().join().unwrap() {
            Ok(documents) => documents
                .iter()
                .map(|manifest| format!("{}@{}", manifest.key().name, manifest.location))
                .collect::<Vec<_>>()
                .join(" "),
            Err(error) => format!("{error:#}"),
        };
        summary.replace(&format!("{}/", directory.path().display()), "").replace(&format!("@{name}, line "), "@")
    }

    #[test]
    fn read_manifests_accepts_common_encodings_and_locates_errors() {
        let yaml = |name| format!("apiVersion: v1\nkind: Secret\nmetadata: {{name: {name}}}\n");
        let json = |name| format!(r#"{{"apiVersion": "v1", "kind": "Secret", "metadata": {{"name": "{name}"}}}}"#);
        let two_documents = format!("# first\n{}---\n---\n# nothing\n---\n{}", yaml("a"), yaml("b"));
        let list = format!(r#"{{"kind": "List", "items": [{}, {}]}}"#, json("a"), json("b"));
        for (name, content, expected) in [
            ("x.yaml", two_documents.clone(), "a@2 b@9"),
            ("x.yml", format!("\u{feff}{}", two_documents.replace('\n', "\r\n")), "a@2 b@9"),
            ("x.json", format!("\n{}\n\n{}{}", json("a"), json("b"), json("c")), "a@2 b@4 c@4"),
            ("x.json", list, "a@1, item 1 b@1, item 2"),
            ("x.yaml", "{apiVersion: v1, kind: Secret, x: &m {name: a}, metadata: {<<: *m}}".into(), "a@1"),
            ("x.yaml", format!("{}---\nkind: Secret\n", yaml("a")), "x.yaml, line 5: the object has no apiVersion"),
            ("x.yaml", yaml("7"), "x.yaml, line 1: the object has no metadata.name"),
            ("x.yaml", "just words".into(), "x.yaml, line 1: the object has no apiVersion"),
            ("x.yaml", format!("{}data: [hush\n", yaml("a")), "cannot read x.yaml: not valid YAML at line "),
            ("x.json", "{\n\"a\": hush\n".into(), "cannot read x.json: not valid JSON: expected value at line 2"),
            ("x.yaml", "[".repeat(200) + &"]".repeat(200), "cannot read x.yaml: nested more than 120 deep at line 1"),
            ("x.txt", yaml("a"), "there are no objects in "),
        ] {
            let summary = summarize_file(name, content.as_bytes());
            assert!(summary.starts_with(expected) && !summary.contains("hush"), "{summary}");
        }
        let utf16: Vec<u8> = format!("\u{feff}{two_documents}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(summarize_file("x.yaml", &utf16), "a@2 b@9");
    }
}
