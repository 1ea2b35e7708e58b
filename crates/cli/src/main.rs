//! The `anabranch` command.

#[macro_use]
mod output;

mod array;
mod bench;
mod check;
mod classify;
mod config;
mod dataset;
mod emulate;
mod generate;
mod hub;
mod info;
mod labels;
mod options;
mod photo;
mod profile;
mod temporary;
mod train;

use std::process::ExitCode;

use clap::Parser;

/// Runs deep-learning work on streams that cannot race, on an NVIDIA GPU or the CPU.
#[derive(Parser)]
#[command(name = "anabranch", version)]
enum Command {
    Info(info::Args),
    Check(check::Args),
    Emulate(emulate::Args),
    #[command(hide = true)]
    EmulateTool(emulate::ToolArgs),
    Bench(bench::Args),
    Classify(classify::Args),
    Generate(generate::Args),
    Train(train::Args),
    Array(array::Args),
    Config(config::Args),
}

fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Emulate(args) => return emulate::run(args),
        Command::EmulateTool(args) => return emulate::run_tool(args),
        Command::Info(args) => info::run(args),
        Command::Check(args) => check::run(args),
        Command::Bench(args) => bench::run(args),
        Command::Classify(args) => classify::run(args),
        Command::Generate(args) => generate::run(args),
        Command::Train(args) => train::run(args),
        Command::Array(args) => array::run(args),
        Command::Config(args) => config::run(args),
    }?;
    Ok(ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    match run(Command::parse()) {
        Ok(status) => status,
        // As a shell reports a command that SIGPIPE ended.
        Err(error) if output::is_closed_pipe(&error) => ExitCode::from(141),
        Err(error) => {
            note!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
