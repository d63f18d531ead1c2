//! The command line.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum, ValueHint};
use gpuslice_api::{Key, Settings, SettingsError, Terms};

/// Share a GPU's memory: hold programs to a budget, and take back what they leave idle.
#[derive(Parser)]
#[command(name = "gpuslice", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a command and all that it starts under one budget
    Run(RunArguments),
    /// Show who holds what, in this pod or run
    Status {
        /// Print JSON, with sizes in bytes
        #[arg(long)]
        json: bool,
    },
    /// Show who holds what, live
    Top,
    /// Change the terms on which a run shares its card
    Set(TermFlags),
    /// Give back all that is idle, now
    Reclaim {
        /// The last step to take [default: as far as the `reclaim` setting allows]
        #[arg(long, value_enum)]
        depth: Option<Depth>,
        /// Also take processes that were active a moment ago, if they have nothing in flight
        #[arg(long)]
        force: bool,
    },
    /// Check what works on this machine or in this pod, and say how to mend what does not
    Doctor {
        /// Programs that must be held to a budget; they are read and not run [default: python3]
        #[arg(value_name = "PROGRAM", value_hint = ValueHint::CommandName)]
        programs: Vec<PathBuf>,
    },
    /// Print a script that completes these commands in a shell
    Completions {
        /// The shell that will read it
        shell: Shell,
    },
    /// Run the reclaim ladder and the metrics for a pod (the webhook adds this container)
    Sidecar(SidecarArguments),
    /// Fill the folder of a pod that has no cards, and so no device plugin to do it
    #[command(hide = true)]
    Stage { folder: PathBuf },
    /// Start a run's sidecar, and again if it dies
    #[command(hide = true)]
    Keep {
        #[arg(long)]
        detach: bool,
        #[arg(last = true)]
        sidecar: Vec<String>,
    },
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Depth {
    Caches,
    Shrink,
    Swap,
    Park,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Shell {
    Bash,
    Zsh,
    Fish,
}

#[derive(Args)]
pub struct RunArguments {
    #[command(flatten)]
    pub settings: SettingFlags,
    #[command(flatten)]
    pub terms: TermFlags,
    /// A card to use, as `nvidia-smi -L` numbers or names it; repeat for more [default: the first visible]
    #[arg(long, value_name = "N|UUID")]
    pub card: Vec<String>,
    /// Serve Prometheus metrics here, such as 127.0.0.1:9400
    #[arg(long, value_name = "IP:PORT")]
    pub metrics_addr: Option<SocketAddr>,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    pub command: Vec<OsString>,
}

#[derive(Args)]
pub struct SidecarArguments {
    #[command(flatten)]
    pub settings: SettingFlags,
    /// Serve Prometheus metrics here, such as 0.0.0.0:9400
    #[arg(long, value_name = "IP:PORT")]
    pub metrics_addr: Option<SocketAddr>,
    /// Serve the run whose command has this pid, and clean up after it
    #[arg(long, hide = true)]
    pub run_of: Option<u32>,
    /// The working folder of that command
    #[arg(long, hide = true)]
    pub run_in: Option<PathBuf>,
}

/// The pod settings. They stay text here, so that they are read exactly as annotations are.
#[derive(Args)]
pub struct SettingFlags {
    /// The budget on each card, contexts included, such as 4Gi
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    memory: Option<String>,
    /// How many cards; 0 gives heap trimming alone [default: 1]
    #[arg(long, value_name = "COUNT", allow_negative_numbers = true)]
    cards: Option<String>,
    /// How far down the ladder to go: off, caches or processes [default: processes]
    #[arg(long, value_name = "DEPTH")]
    reclaim: Option<String>,
    /// Whether idle data is swapped, which is many times faster than parking [default: true with one card and no RDMA]
    #[arg(long, value_name = "true|false")]
    swap: Option<String>,
    /// Empty a process's caches after this long without a CUDA call [default: 60s]
    #[arg(long, value_name = "TIME")]
    idle_after: Option<String>,
    /// How long an allocation or a wake waits for room while nothing moves [default: 10s]
    #[arg(long, value_name = "TIME")]
    max_wait: Option<String>,
    /// How long a process gets to empty its caches or shrink [default: 2s]
    #[arg(long, value_name = "TIME")]
    step_timeout: Option<String>,
    /// Whether to offer the shared inference engine, which starts on first use [default: true in a run]
    #[arg(long, value_name = "true|false")]
    engine: Option<String>,
    /// A model for the engine, as the function that returns it; repeat for more
    #[arg(long, value_name = "NAME=module:function", value_parser = as_models)]
    model: Vec<String>,
    /// Models with options, as the YAML of the `models` annotation
    #[arg(long, value_name = "YAML", allow_hyphen_values = true)]
    models: Option<String>,
    /// Serve the Open Inference Protocol on this port of loopback, or at IP:PORT [default: off]
    #[arg(long, value_name = "PORT|IP:PORT")]
    grpc_addr: Option<String>,
}

/// The settings that may change while a run goes on.
#[derive(Args)]
pub struct TermFlags {
    /// The most that it may use by borrowing idle memory, such as 12Gi [default: the budget]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    memory_limit: Option<String>,
    /// Whether others may use its budget while it does not [default: true with --memory-limit]
    #[arg(long, value_name = "true|false")]
    lend: Option<String>,
    /// How long it may wait for borrowed memory before a call gets out-of-memory [default: 10m]
    #[arg(long, value_name = "TIME")]
    max_pause: Option<String>,
    /// Who computes first, and who keeps borrowed memory longest [default: normal]
    #[arg(long, value_name = "high|normal|low")]
    priority: Option<String>,
    /// Its share of a busy card among runs of its priority [default: the driver's time slices]
    #[arg(long, value_name = "1..100", allow_negative_numbers = true)]
    compute_weight: Option<String>,
}

impl TermFlags {
    /// Those that were given.
    pub fn given(&self) -> Vec<(Key, &str)> {
        let values = [&self.memory_limit, &self.lend, &self.max_pause, &self.priority, &self.compute_weight];
        Terms::KEYS
            .into_iter()
            .zip(values)
            .filter_map(|(key, value)| Some((key, value.as_deref()?)))
            .collect()
    }
}

fn as_models(flag: &str) -> Result<String, &'static str> {
    let (name, function) =
        flag.split_once('=').ok_or("write NAME=module:function, such as resnet=models:build")?;
    Ok(serde_json::json!({ name: function }).to_string())
}

impl SettingFlags {
    /// The settings. `defaults` stand where no flag does.
    pub fn read(&self, defaults: &[(Key, &str)]) -> Result<Settings, SettingsError> {
        let flags = [
            (Key::Memory, &self.memory),
            (Key::Cards, &self.cards),
            (Key::Reclaim, &self.reclaim),
            (Key::Swap, &self.swap),
            (Key::IdleAfter, &self.idle_after),
            (Key::MaxWait, &self.max_wait),
            (Key::StepTimeout, &self.step_timeout),
            (Key::Engine, &self.engine),
            (Key::Models, &self.models),
            (Key::GrpcAddr, &self.grpc_addr),
        ];
        let given = flags.into_iter().filter_map(|(key, value)| Some((key, value.as_deref()?)));
        let models = self.model.iter().map(|model| (Key::Models, model.as_str()));
        Settings::from_flags(defaults.iter().copied().chain(given).chain(models))
    }
}
