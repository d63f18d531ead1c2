//! The state file: creating it, mapping it and reading it.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;
use std::{ptr, slice};

use crate::layout::{Header, Layout, MAGIC, MAX_CARDS, State};
use crate::{MIB, Settings, children, hold, life, pid_namespace};

/// A mapped state file. The mapping lasts as long as the process.
pub struct Machine {
    pub(crate) layout: &'static Layout,
    path: PathBuf,
    /// The file's settings, overridden by this process's variables.
    pub settings: Settings,
}

/// One card of a [`Machine`].
#[derive(Clone, Copy)]
pub struct Card {
    pub(crate) layout: &'static Layout,
    /// The card's place in the machine, which is also its minor number.
    pub index: usize,
}

/// A living process that has called `cuInit`.
#[derive(Clone, Copy, Debug)]
pub struct Process {
    pub(crate) slot: usize,
    /// Its pid in its own namespace.
    pub pid: u32,
    /// The inode of its pid namespace.
    pub pid_namespace: u64,
    /// A stand-in for its pid on the host: unique, and too large to be any real pid.
    pub host_pid: u32,
    /// Where it stands with the checkpoint API.
    pub state: State,
}

impl Machine {
    /// Creates a state file that every user can use, with empty cards of these sizes.
    pub fn create(path: &Path, cards_mib: &[u64], settings: Settings) -> io::Result<()> {
        if cards_mib.len() > MAX_CARDS {
            return Err(io::Error::other(format!("a machine has at most {MAX_CARDS} cards")));
        }
        let mut header = Header {
            magic: MAGIC,
            cards: cards_mib.len() as u64,
            settings,
            total_mib: [0; MAX_CARDS],
            uuids: [[0; 16]; MAX_CARDS],
        };
        header.total_mib[..cards_mib.len()].copy_from_slice(cards_mib);
        File::open("/dev/urandom")?.read_exact(header.uuids.as_flattened_mut())?;
        // SAFETY: the header is made of integers with no padding between them.
        let bytes = unsafe { slice::from_raw_parts(ptr::from_ref(&header).cast(), size_of::<Header>()) };

        let draft = path.with_added_extension(std::process::id().to_string());
        let mut file = File::create_new(&draft)?;
        file.write_all(bytes)?;
        file.set_len(size_of::<Layout>() as u64)?;
        file.set_permissions(Permissions::from_mode(0o666))?;
        fs::rename(draft, path)
    }

    /// Maps a state file.
    pub fn open(path: &Path) -> Result<Self, String> {
        let layout = map(path).map_err(|error| {
            format!("cannot use {}: {error}; run under e2e/simulate, or see `simctl create`", path.display())
        })?;
        let path = std::path::absolute(path).map_err(|error| error.to_string())?;
        children::FILE.get_or_init(|| path.clone());
        Ok(Self { layout, path, settings: layout.header.settings.with_variables()? })
    }

    /// The cards, in order.
    pub fn cards(&self) -> impl ExactSizeIterator<Item = Card> + use<> {
        let layout = self.layout;
        (0..layout.header.cards as usize).map(move |index| Card { layout, index })
    }

    /// The cards that this process may use. A container has `/dev/nvidiactl`, and the nodes of its own cards.
    pub fn visible_cards(&self) -> impl Iterator<Item = Card> + use<> {
        let confined = self.settings.needs_device_nodes() && Path::new("/dev/nvidiactl").exists();
        self.cards()
            .filter(move |card| !confined || Path::new(&format!("/dev/nvidia{}", card.index)).exists())
    }

    /// The living processes.
    pub fn processes(&self) -> impl Iterator<Item = Process> {
        life::living(self.layout).map(|slot| {
            let entry = &self.layout.slots[slot];
            Process {
                slot,
                pid: entry.pid.load(SeqCst),
                pid_namespace: entry.pid_namespace.load(SeqCst),
                host_pid: 5_000_000 + entry.serial.load(SeqCst),
                state: State::from_word(entry.state.load(SeqCst)),
            }
        })
    }

    /// The living process that has this pid in the caller's namespace.
    pub fn process(&self, pid: u32) -> Option<Process> {
        self.processes().find(|process| process.pid == pid && process.pid_namespace == pid_namespace())
    }

    /// Opens the file itself, whose tail holds the data that processes share by IPC.
    pub fn file(&self) -> io::Result<File> {
        File::options().read(true).write(true).open(&self.path)
    }

    /// Sets aside a fresh stretch of the file's tail, and returns its offset.
    pub fn lend(&self, bytes: u64) -> u64 {
        let start = (size_of::<Layout>() as u64).next_multiple_of(MIB);
        start + self.layout.lent.fetch_add(bytes.next_multiple_of(4096), SeqCst)
    }
}

fn map(path: &Path) -> io::Result<&'static Layout> {
    let mut file = File::options().read(true).write(true).open(path)?;
    let mut start = [0; 9];
    let whole = file.metadata()?.len() >= size_of::<Layout>() as u64 && file.read_exact(&mut start).is_ok();
    if !whole || start[..8] != MAGIC || usize::from(start[8]) > MAX_CARDS {
        return Err(io::Error::other("it is not a state file of this version"));
    }
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: a fresh mapping at an address of the kernel's choice disturbs nothing.
    let address = unsafe {
        libc::mmap(ptr::null_mut(), size_of::<Layout>(), access, libc::MAP_SHARED, file.as_raw_fd(), 0)
    };
    if address == libc::MAP_FAILED {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the mapping is aligned, long enough and never removed. Every bit pattern is a valid
    // `Layout`, and all that changes after creation is atomic.
    Ok(unsafe { &*address.cast() })
}

impl Card {
    /// The card's identity.
    pub fn uuid(self) -> [u8; 16] {
        self.layout.header.uuids[self.index]
    }

    /// The identity as NVML spells it: `GPU-` and five groups of digits.
    pub fn uuid_text(self) -> String {
        let hex = format!("{:032x}", u128::from_be_bytes(self.uuid()));
        format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
    }

    /// The card's size in bytes.
    pub fn total(self) -> u64 {
        match self.layout.troubles[self.index].resized_mib.load(SeqCst) {
            0 => self.layout.header.total_mib[self.index] * MIB,
            mib => u64::from(mib) * MIB,
        }
    }

    /// The bytes that processes can have: the size, less what the driver reserves.
    pub fn capacity(self) -> u64 {
        self.total().saturating_sub(self.layout.header.settings.reserved_mib * MIB)
    }

    /// The bytes that living processes hold.
    pub fn used(self) -> u64 {
        self.layout.accounts[self.index].used_mib(self.layout, self.index).0 * MIB
    }

    /// The most bytes that living processes ever held at one moment.
    pub fn peak(self) -> u64 {
        self.used().max(self.layout.accounts[self.index].peak_mib.load(SeqCst) * MIB)
    }

    /// The bytes that one process holds, with the imports that it has inherited.
    pub fn held_by(self, process: &Process) -> u64 {
        let inherited = hold::inherited(self.layout, self.index).into_iter();
        let inherited: u64 = inherited.filter(|&(slot, _)| slot == process.slot).map(|(_, mib)| mib).sum();
        (inherited + self.layout.accounts[self.index].held_mib(process.slot)) * MIB
    }

    /// The part of [`held_by`](Self::held_by) that NVML reports.
    pub fn listed_for(self, process: &Process) -> u64 {
        let unlisted = self.layout.slots[process.slot].unlisted_mib[self.index].load(SeqCst);
        self.held_by(process).saturating_sub(u64::from(unlisted) * MIB)
    }

    /// Whether a process has a context on the card at this moment.
    pub fn hosts(self, process: &Process) -> bool {
        process.state != State::Checkpointed
            && self.layout.slots[process.slot].contexts.load(SeqCst) >> self.index & 1 == 1
    }

    /// The bytes that nobody holds.
    pub fn free(self) -> u64 {
        self.capacity().saturating_sub(self.used())
    }

    /// Notes that a kernel runs on the card until this time of [`now`](crate::now).
    pub fn occupy(self, until: u64) {
        self.layout.accounts[self.index].busy_until.fetch_max(until, SeqCst);
    }

    /// Whether a kernel is running.
    pub fn is_busy(self) -> bool {
        self.layout.accounts[self.index].busy_until.load(SeqCst) > crate::now()
    }
}
