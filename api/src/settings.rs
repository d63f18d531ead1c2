//! A pod's settings, read the same way from annotations and from flags.

use std::fmt;
use std::time::Duration;

use crate::names::ANNOTATION_PREFIX;
use crate::placement::{self, Placement};
use crate::terms::parse_switch;
use crate::{
    Bytes, EngineSettings, Key, MAX_CARDS, Problem, SettingsError, Terms, parse_budget, parse_duration,
};

/// The longest value that is read, and so the longest that a message repeats.
const MAX_VALUE: usize = 4096;
const MAX_MODELS_VALUE: usize = 65536;

/// How far down the reclaim ladder a pod goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reclaim {
    /// Nothing is taken back.
    Off,
    /// Caches and heaps are emptied.
    Caches,
    /// Idle processes are also shrunk and parked.
    Processes,
}

impl Reclaim {
    /// Every depth, shallowest first.
    pub const ALL: [Self; 3] = [Self::Off, Self::Caches, Self::Processes];

    /// The value as users write it.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Off => "off",
            Self::Caches => "caches",
            Self::Processes => "processes",
        }
    }
}

/// What a user asked for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// The budget on each card. It is zero exactly when `cards` is.
    pub memory: Bytes,
    /// What may change while it runs.
    pub terms: Terms,
    /// How many cards.
    pub cards: usize,
    /// The containers that use the cards, if the user chose them.
    pub containers: Option<Vec<String>>,
    /// Which cards it may get.
    pub placement: Placement,
    /// How far down the ladder to go.
    pub reclaim: Reclaim,
    /// Whether the ladder has the swap step, if the user chose. Otherwise it has wherever that is safe.
    pub swap: Option<bool>,
    /// How long a process goes without a CUDA call before its caches are emptied with no pressure.
    pub idle_after: Duration,
    /// How long an allocation or a wake waits for room while nothing moves.
    pub max_wait: Duration,
    /// How long one process gets to empty its caches or shrink before the ladder moves on.
    pub step_timeout: Duration,
    /// The shared inference engine, if it is on.
    pub engine: Option<EngineSettings>,
}

/// No cards, and the default of everything else.
impl Default for Settings {
    fn default() -> Self {
        Self {
            memory: Bytes::ZERO,
            terms: Terms::default(),
            cards: 0,
            containers: None,
            placement: Placement::default(),
            reclaim: Reclaim::Processes,
            swap: None,
            idle_after: Duration::from_secs(60),
            max_wait: Duration::from_secs(10),
            step_timeout: Duration::from_secs(2),
            engine: None,
        }
    }
}

impl Settings {
    /// Reads a pod's annotations. `None` means that it has none of ours.
    pub fn from_annotations<'a>(
        annotations: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> Result<Option<Self>, SettingsError> {
        let mut values = Vec::new();
        for (annotation, value) in annotations {
            let Some(name) = annotation.strip_prefix(ANNOTATION_PREFIX) else { continue };
            let key = Key::ALL.into_iter().find(|key| key.name() == name).ok_or_else(|| SettingsError {
                name: annotation.into(),
                problem: Problem::Unknown { nearest: Key::nearest(name) },
            })?;
            values.push((key, value));
        }
        if values.is_empty() { Ok(None) } else { Self::read(ANNOTATION_PREFIX, values).map(Some) }
    }

    /// Reads the flags of `gpuslice run` or `gpuslice sidecar`.
    pub fn from_flags<'a>(flags: impl IntoIterator<Item = (Key, &'a str)>) -> Result<Self, SettingsError> {
        Self::read("--", flags)
    }

    /// Whether the other settings allow swap.
    pub fn can_swap(&self) -> bool {
        self.cards == 1 && self.reclaim == Reclaim::Processes
    }

    /// The flags that give the sidecar these settings. `containers` and `placement` are the controller's alone,
    /// and the terms come with the grant.
    pub fn to_flags(&self) -> Vec<String> {
        let flag = |key: Key, value: &dyn fmt::Display| format!("--{}={value}", key.name());
        let duration = |key, value: Duration| flag(key, &format_args!("{}ms", value.as_millis()));
        let memory = (self.cards > 0).then(|| flag(Key::Memory, &self.memory.quantity()));
        let rest = [
            flag(Key::Cards, &self.cards),
            flag(Key::Reclaim, &self.reclaim.name()),
            duration(Key::IdleAfter, self.idle_after),
            duration(Key::MaxWait, self.max_wait),
            duration(Key::StepTimeout, self.step_timeout),
        ];
        let engine = self.engine.iter().flat_map(EngineSettings::for_sidecar);
        let swap = self.swap.map(|chosen| flag(Key::Swap, &chosen));
        memory
            .into_iter()
            .chain(rest)
            .chain(swap)
            .chain(engine.map(|(key, value)| flag(key, &value)))
            .collect()
    }

    fn read<'a>(
        prefix: &str,
        values: impl IntoIterator<Item = (Key, &'a str)>,
    ) -> Result<Self, SettingsError> {
        let refuse = |key: Key, problem| SettingsError { name: format!("{prefix}{}", key.name()), problem };
        let mut settings = Self { cards: 1, ..Self::default() };
        let (mut switch, mut of_engine) = (None, None);
        for (key, value) in values {
            settings.set(key, value, &mut switch).map_err(|problem| refuse(key, problem))?;
            of_engine = of_engine.or(settings.engine.is_some().then_some(key));
        }
        let has_models = settings.engine.as_ref().is_some_and(|engine| !engine.models.is_empty());
        match (switch.unwrap_or(has_models), of_engine) {
            (true, _) => _ = settings.engine.get_or_insert_default(),
            (false, Some(key)) => return Err(refuse(key, Problem::EngineIsOff)),
            (false, None) => {}
        }
        if settings.swap == Some(true) && !settings.can_swap() {
            return Err(refuse(Key::Swap, Problem::CannotSwap));
        }
        match (settings.cards, settings.memory.is_zero()) {
            (0, false) => Err(refuse(Key::Memory, Problem::MemoryWithoutCards)),
            (1.., true) => Err(refuse(Key::Memory, Problem::Missing)),
            _ => Ok(()),
        }?;
        let checked =
            settings.terms.check(settings.memory, settings.cards, settings.reclaim == Reclaim::Processes);
        checked.map(|()| settings).map_err(|problem| refuse(Key::MemoryLimit, problem))
    }

    fn set(&mut self, key: Key, text: &str, engine_switch: &mut Option<bool>) -> Result<(), Problem> {
        let limit = if key == Key::Models { MAX_MODELS_VALUE } else { MAX_VALUE };
        if text.len() > limit {
            return Err(Problem::TooLong(text.len(), limit));
        }
        let value = text.trim();
        let switch = || parse_switch(value);
        match key {
            Key::Memory => self.memory = parse_budget(value)?,
            Key::MemoryLimit | Key::Lend | Key::MaxPause | Key::Priority | Key::ComputeWeight => {
                self.terms.set(key, value)?;
            }
            Key::Cards => {
                let cards = value.parse().ok().filter(|cards| *cards <= MAX_CARDS);
                self.cards = cards.ok_or_else(|| Problem::Cards(value.into()))?;
            }
            Key::Containers => self.containers = Some(container_names(value)?),
            Key::CardModels => self.placement.models = placement::model_names(value)?,
            Key::AvoidCardModels => self.placement.avoided = placement::model_names(value)?,
            Key::Placement => self.placement.packing = Some(placement::packing(value)?),
            Key::Reclaim => {
                let depth = Reclaim::ALL.into_iter().find(|depth| depth.name().eq_ignore_ascii_case(value));
                self.reclaim = depth.ok_or_else(|| Problem::Reclaim(value.into()))?;
            }
            Key::IdleAfter => self.idle_after = parse_duration(value)?,
            Key::MaxWait => self.max_wait = parse_duration(value)?,
            Key::StepTimeout => self.step_timeout = parse_duration(value)?,
            Key::Swap => self.swap = Some(switch()?),
            Key::Engine => *engine_switch = Some(switch()?),
            // Untrimmed, because YAML's first line may be indented like the rest.
            Key::Models => self.engine.get_or_insert_default().set_models(text)?,
            Key::EngineMemory => self.engine.get_or_insert_default().set_memory(value)?,
            Key::EngineCpu => self.engine.get_or_insert_default().set_cpu(value)?,
            Key::GrpcAddr => self.engine.get_or_insert_default().set_grpc(value)?,
        }
        Ok(())
    }
}

fn container_names(value: &str) -> Result<Vec<String>, Problem> {
    let names = value.split(|c: char| c == ',' || c.is_whitespace()).filter(|name| !name.is_empty());
    let names: Vec<String> = names.map(String::from).collect();
    if names.is_empty() { Err(Problem::NoContainers) } else { Ok(names) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn annotated(pairs: &[(&str, &str)]) -> Result<Option<Settings>, String> {
        Settings::from_annotations(pairs.iter().copied()).map_err(|error| error.to_string())
    }

    #[test]
    fn a_pod_without_our_annotations_has_no_settings() {
        assert_eq!(annotated(&[("example.com/memory", "4")]), Ok(None));
    }

    #[test]
    fn an_unknown_annotation_names_the_nearest() {
        for (typed, meant) in [
            ("memroy", "memory"),
            ("mem", "memory"),
            ("gpu-memory", "memory"),
            ("card", "cards"),
            ("idleAfter", "idle-after"),
        ] {
            let name = format!("gpuslice.io/{typed}");
            let expected = format!("{name}: no such annotation; did you mean gpuslice.io/{meant}?");
            assert_eq!(annotated(&[(&name, "4Gi")]), Err(expected));
        }
    }

    #[test]
    fn memory_is_required_exactly_when_there_are_cards() {
        assert!(
            annotated(&[("gpuslice.io/reclaim", "off")])
                .unwrap_err()
                .starts_with("gpuslice.io/memory: it is required")
        );
        assert_eq!(annotated(&[("gpuslice.io/cards", "0")]), Ok(Some(Settings::default())));
        assert!(
            annotated(&[("gpuslice.io/cards", "0"), ("gpuslice.io/memory", "4Gi")])
                .unwrap_err()
                .contains("cards is 0")
        );
    }

    #[test]
    fn a_bad_value_is_refused_under_the_flags_name() {
        for (key, value) in
            [(Key::Cards, "17"), (Key::Reclaim, "all"), (Key::IdleAfter, "60"), (Key::MaxWait, "0s")]
        {
            let message = Settings::from_flags([(Key::Memory, "4Gi"), (key, value)]).unwrap_err().to_string();
            assert!(message.starts_with(&format!("--{}: {value:?} is not", key.name())), "{message}");
        }
    }

    #[test]
    fn the_engine_is_on_with_models_or_when_asked_for() {
        let engine = |pairs: &[(&str, &str)]| {
            annotated(&[pairs, &[("gpuslice.io/cards", "0")]].concat()).map(|read| read.unwrap().engine)
        };
        let (on, off) = (("gpuslice.io/engine", "True"), ("gpuslice.io/engine", "false"));
        let (models, cpu) = (("gpuslice.io/models", "a: m:f"), ("gpuslice.io/engine-cpu", "1.5"));
        assert_eq!(engine(&[off]), Ok(None));
        assert_eq!(engine(&[on]), Ok(Some(EngineSettings::default())));
        assert_eq!(engine(&[cpu, models]).unwrap().unwrap().cpu, Some(1500));
        assert!(engine(&[cpu]).unwrap_err().starts_with("gpuslice.io/engine-cpu: it has no effect"));
        assert!(engine(&[off, models]).unwrap_err().starts_with("gpuslice.io/models: it has no effect"));
        assert!(engine(&[on, ("gpuslice.io/engine-memory", "4Mi")]).unwrap_err().contains("too little"));
        assert!(engine(&[on, ("gpuslice.io/grpc-addr", ":80")]).unwrap_err().contains("not an address"));
    }

    #[test]
    fn settings_reach_the_sidecar_unchanged() {
        let pairs = [
            ("gpuslice.io/memory", "5 GB"),
            ("gpuslice.io/reclaim", "Caches"),
            ("gpuslice.io/swap", "false"),
            ("gpuslice.io/idle-after", "1m30s"),
            ("gpuslice.io/models", "b: m:f\na: {function: 'm:g', graphs: false, outputs: ['y FP16[-1]']}"),
            ("gpuslice.io/grpc-addr", "9000"),
        ];
        let settings = annotated(&pairs).unwrap().unwrap();
        assert_eq!((settings.reclaim, settings.idle_after), (Reclaim::Caches, Duration::from_secs(90)));
        let flags = settings.to_flags();
        let read = flags.iter().map(|flag| {
            let (name, value) = flag[2..].split_once('=').unwrap();
            (Key::ALL.into_iter().find(|key| key.name() == name).unwrap(), value)
        });
        assert_eq!(Settings::from_flags(read), Ok(settings));
    }
}
