//! Runs the `console` blocks of `docs/tutorial.md`, and compares the output with the page.

use crate::harness::*;
use std::process::Command;

struct Step {
    command: String,
    expected_output: String,
}

/// A command starts with `$ ` and includes its here-document. The lines up to the next command are its output.
fn parse_steps(page: &str) -> Vec<Step> {
    let mut steps = Vec::new();
    for section in page.split("```console").skip(1) {
        let (block, _) = section.split_once("```").unwrap();
        for text in block.split("\n$ ").skip(1) {
            let terminator = if text.contains("<<EOF\n") { "\nEOF" } else { "\n" };
            let command_length = text.find(terminator).map_or(text.len(), |index| index + terminator.len());
            let (command, expected_output) = text.split_at(command_length);
            steps.push(Step { command: command.into(), expected_output: expected_output.into() });
        }
    }
    steps
}

/// Splits `output` into words, without the ages and the ports, which differ between runs.
fn normalize_output(output: &str) -> Vec<String> {
    let is_age =
        |word: &str| word.ends_with(['s', 'm']) && word.chars().all(|character| "0123456789sm".contains(character));
    let is_varying = |word: &str| is_age(word) || word.contains("127.0.0.1:");
    output.split_whitespace().filter(|word| !is_varying(word)).map(String::from).collect()
}

#[test]
fn tutorial_commands_print_the_documented_output() {
    let steps = parse_steps(include_str!("../../../docs/tutorial.md"));
    assert!(!steps.is_empty());
    let sandbox = start_unseeded_sandbox("--no-join");
    for step in steps {
        let run_command = || {
            let mut shell = Command::new("bash");
            shell.arg("-c").arg(format!("source \"$0\"\n{}", step.command)).arg(sandbox.directory.join("env"));
            shell.env("KUBECACHEDIR", sandbox.directory.join("kubectl-cache"));
            collect_output(shell.output().unwrap()).map(|output| normalize_output(&output))
        };
        let expected = Ok(normalize_output(&step.expected_output));
        // A read is repeated until the previous commands have taken effect.
        if step.command.split_whitespace().nth(1) == Some("get") {
            wait_until(run_command, |output| *output == expected).unwrap();
        } else {
            assert_eq!(run_command(), expected, "{}", step.command);
        }
    }
}
