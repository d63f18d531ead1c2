//! The cluster side of gpuslice: how an annotation becomes a container with a card and a budget.
//!
//! The [`controller`] rewrites an annotated pod so that a sidecar requests its slices and each GPU
//! container one access token, and chooses its cards. The [`node`] plugin offers both to the kubelet, turns
//! the slices into a grant, and hands the card, the shim and the pod's folder to each holder of a token.

#![forbid(unsafe_code)]

mod clean_up;
mod complaint;
mod controller;
mod count;
mod layout;
mod mirror;
mod node;
mod preload;
mod records;
mod scrape;
mod server;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use tokio::signal::unix::{SignalKind, signal};

use self::controller::overview;

/// The cluster side of gpuslice. The Helm chart runs these.
#[derive(Parser)]
#[command(name = "gpuslice-plugin", version)]
enum Command {
    /// Offer this node's cards to the kubelet, in slices
    Node(node::Options),
    /// Serve the admission webhooks that act on gpuslice.io annotations, and the scheduler extender
    Controller(controller::Options),
    /// After an uninstall, take the node plugin's annotation off every node
    CleanUp,
    Cards(overview::Options),
    /// In a pod, join the shim's ld.so.preload with each file in THEIRS, and write the results in JOINED
    Preload {
        theirs: PathBuf,
        joined: PathBuf,
    },
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let program = std::env::args_os().next().map(PathBuf::from).unwrap_or_default();
    let is_kubectls = program.ends_with("kubectl-gpuslice");
    let command = if is_kubectls { Command::Cards(overview::Options::parse()) } else { Command::parse() };
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).init();
    match run_until_stopped(command).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error:#}");
            ExitCode::FAILURE
        }
    }
}

/// No part has anything to save on the way out: each stores what it needs before it replies.
async fn run_until_stopped(command: Command) -> anyhow::Result<()> {
    let options = match command {
        Command::Node(options) => return node::run(options).await,
        Command::Cards(options) => return overview::run(options).await,
        Command::CleanUp => return clean_up::run().await,
        Command::Preload { theirs, joined } => return preload::join(&theirs, &joined),
        Command::Controller(options) => options,
    };
    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        result = controller::run(options) => result,
        _ = terminate.recv() => Ok(()),
    }
}
