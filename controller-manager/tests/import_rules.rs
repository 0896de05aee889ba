//! The import rules of `docs/architecture.md`, for the workspace's crates and for the controller manager's modules.

#![allow(clippy::unwrap_used, reason = "a panic fails the test")]

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};
use syn::{UseTree, visit::Visit};

type ImportGraph = BTreeMap<String, BTreeSet<String>>;

/// The modules whose children are checked one by one. Any other module counts as one with its descendants.
const MODULE_GROUPS: [&str; 4] = ["controllers", "members", "runtime", "state"];

const PURE_CRATES: &str = "crds scheduler propagation";
const CLIENT_CRATES: &str = "multicluster interpreter members planner informers";

#[test]
fn crates_depend_only_on_lower_layers() {
    let libraries = format!("{PURE_CRATES} {CLIENT_CRATES}");
    let all_crates = format!("{libraries} apiserver controller-manager");
    let rules = BTreeMap::from([
        ("crds", ""),
        ("multicluster", ""),
        ("scheduler", "crds"),
        ("propagation", "crds"),
        ("interpreter", "crds propagation multicluster"),
        ("members", "crds propagation multicluster"),
        ("planner", "crds scheduler propagation multicluster interpreter"),
        ("informers", "crds propagation multicluster interpreter planner"),
        ("apiserver", &libraries),
        ("controller-manager", &libraries),
        ("standalone-scheduler", &libraries),
        ("e2e", &libraries),
        ("cli", &all_crates),
    ]);
    for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("..")).unwrap() {
        let directory = entry.unwrap().path();
        if !directory.join("Cargo.toml").is_file() {
            continue;
        }
        let name = directory.file_name().unwrap().to_str().unwrap();
        assert!(rules.contains_key(name), "crate {name} has no import rule");
        let manifest = fs::read_to_string(directory.join("Cargo.toml")).unwrap();
        for key in manifest.lines().filter_map(|line| line.split(['.', ' ']).next()) {
            let dependency = if key == "multicluster" { Some(key) } else { key.strip_prefix("regatta-") };
            if let Some(dependency) = dependency {
                assert!(rules[name].split(' ').any(|allowed| allowed == dependency), "{name} depends on {dependency}");
            }
        }
    }
}

#[test]
fn no_controller_imports_another() {
    let graph = read_import_graph();
    assert!(graph["controllers::binding"].contains("state::works"), "the imports were not read: {graph:?}");
    for (module, imports) in graph.iter().filter(|(module, _)| module.starts_with("controllers::")) {
        let controllers: Vec<_> = imports.iter().filter(|import| import.starts_with("controllers")).collect();
        assert!(controllers.is_empty(), "{module} imports {controllers:?}");
    }
}

#[test]
fn no_module_is_in_an_import_cycle() {
    let mut graph = read_import_graph();
    // A module that imports none of the remaining ones is in no cycle.
    while let Some((leaf, _)) = graph.iter().find(|(_, imports)| imports.iter().all(|name| !graph.contains_key(name))) {
        graph.remove(&leaf.clone());
    }
    assert!(graph.is_empty(), "these modules are in an import cycle, or import one that is: {graph:#?}");
}

fn read_import_graph() -> ImportGraph {
    let mut files = Vec::new();
    read_modules(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &[], &mut files);
    let modules: BTreeSet<_> = files.iter().map(|(module, _)| module.clone()).collect();
    let mut graph = ImportGraph::new();
    for (module, file) in &files {
        let mut collector = PathCollector { module: module.clone(), paths: Vec::new() };
        collector.visit_file(file);
        let name = get_checked_name(module, &modules);
        let imports = collector.paths.iter().map(|path| get_checked_name(path, &modules));
        graph.entry(name.clone()).or_default().extend(imports.filter(|import| *import != name && !import.is_empty()));
    }
    graph.remove("");
    graph
}

/// Adds the files under `directory`, which holds the module `parent`, each with its module path.
fn read_modules(directory: &Path, parent: &[String], files: &mut Vec<(Vec<String>, syn::File)>) {
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        let stem = path.file_stem().unwrap().to_str().unwrap();
        let mut module = parent.to_vec();
        if !["mod", "lib", "main"].contains(&stem) {
            module.push(stem.into());
        }
        if path.is_dir() {
            read_modules(&path, &module, files);
        } else if module.first().is_none_or(|name| name != "tests") {
            files.push((module, syn::parse_file(&fs::read_to_string(&path).unwrap()).unwrap()));
        }
    }
}

/// Returns the name under which the item at `path` is checked. It is empty for the crate's root and for other crates.
fn get_checked_name(path: &[String], modules: &BTreeSet<Vec<String>>) -> String {
    let is_grouped = path.first().is_some_and(|name| MODULE_GROUPS.contains(&name.as_str()));
    let max_length = path.len().min(if is_grouped { 2 } else { 1 });
    let mut prefixes = (0..=max_length).rev().map(|length| &path[..length]);
    prefixes.find(|prefix| modules.contains(*prefix)).unwrap_or_default().join("::")
}

/// Collects the paths in a file, each resolved against the crate's root.
struct PathCollector {
    module: Vec<String>,
    paths: Vec<Vec<String>>,
}

impl PathCollector {
    fn add_path(&mut self, segments: &[String]) {
        let mut path = self.module.clone();
        for segment in segments {
            match segment.as_str() {
                "crate" => path.clear(),
                "super" => path.truncate(path.len().saturating_sub(1)),
                "self" => {}
                name => path.push(name.into()),
            }
        }
        self.paths.push(path);
    }

    fn add_use_tree(&mut self, prefix: &[String], tree: &UseTree) {
        let append = |ident: &syn::Ident| [prefix, &[ident.to_string()]].concat();
        match tree {
            UseTree::Path(path) => self.add_use_tree(&append(&path.ident), &path.tree),
            UseTree::Name(name) => self.add_path(&append(&name.ident)),
            UseTree::Rename(rename) => self.add_path(&append(&rename.ident)),
            UseTree::Glob(_) => self.add_path(prefix),
            UseTree::Group(group) => {
                for item in &group.items {
                    self.add_use_tree(prefix, item);
                }
            }
        }
    }
}

impl Visit<'_> for PathCollector {
    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        self.module.push(item.ident.to_string());
        syn::visit::visit_item_mod(self, item);
        self.module.pop();
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_use_tree(&[], &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        // A single segment is a local name, or one that a `use` has imported.
        if path.segments.len() > 1 {
            self.add_path(&Vec::from_iter(path.segments.iter().map(|segment| segment.ident.to_string())));
        }
        syn::visit::visit_path(self, path);
    }
}
