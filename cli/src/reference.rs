//! Generates `docs/cli-reference.md` from the commands' help, and checks that the checked-in page is current.

use crate::Cli;
use clap::{Command, CommandFactory};

const HEADER: &str = "# CLI reference

The output of `--help` for every command. The servers' flags are in [Servers](servers.md).
";

/// Appends a section for `command` and for each of its visible subcommands.
fn write_sections(markdown: &mut String, command_line: &str, command: &Command) {
    // Otherwise the help would show the values in this process's environment.
    let mut command = command.clone().mut_args(|argument| {
        let has_variable = argument.get_env().is_some();
        argument.hide_env_values(has_variable)
    });
    let help = command.render_help().to_string();
    let lines: Vec<_> = help.lines().map(str::trim_end).collect();
    *markdown += &format!("\n## {command_line}\n\n```text\n{}\n```\n", lines.join("\n"));
    for subcommand in command.get_subcommands() {
        if !subcommand.is_hide_set() && subcommand.get_name() != "help" {
            write_sections(markdown, &format!("{command_line} {}", subcommand.get_name()), subcommand);
        }
    }
}

#[test]
fn checked_in_reference_is_current() {
    let mut command = Cli::command().term_width(120);
    command.build();
    let mut markdown = String::from(HEADER);
    write_sections(&mut markdown, "regatta", &command);
    expect_test::expect_file!["../../docs/cli-reference.md"].assert_eq(&markdown);
}
