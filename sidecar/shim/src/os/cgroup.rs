//! The memory limits over this process, under cgroup v1 or v2.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use gpuslice_api::Bytes;

use crate::os::{self, Leaked};

/// An allocation that would pass this percentage of a limit trims first whatever that costs, and a park stays
/// below it.
pub const BRINK: u64 = 95;
/// Version 1 writes "no limit" as a number near 2^63.
const UNLIMITED: u64 = 1 << 62;
/// How long pages that are being given back are waited for.
const RELEASE_PATIENCE: Duration = Duration::from_secs(5);

/// Each thread that is giving pages back has a clone.
static RELEASING: Leaked<Arc<()>> = Leaked::new();

/// The names of a version's files, and of the counts of page cache that the kernel can drop.
struct Names {
    limit: &'static str,
    usage: &'static str,
    cache: [&'static str; 2],
}

const V1: Names = Names {
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    cache: ["total_active_file", "total_inactive_file"],
};
const V2: Names =
    Names { limit: "memory.max", usage: "memory.current", cache: ["active_file", "inactive_file"] };

/// This process's cgroup and those above it, as far up as is mounted.
struct Lineage {
    folders: Vec<PathBuf>,
    names: &'static Names,
}

/// A cgroup that has a limit.
pub struct Limit {
    pub bytes: Bytes,
    folder: PathBuf,
    names: &'static Names,
}

/// The limits now, innermost first. A container's can change while it runs.
pub fn limits() -> Vec<Limit> {
    static LINEAGE: Leaked<Option<Lineage>> = Leaked::new();
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let lineage = LINEAGE.get().unwrap_or_else(|| {
        LINEAGE.set(Lineage::find(&read("/proc/self/cgroup"), &read("/proc/self/mountinfo")))
    });
    lineage.iter().flat_map(Lineage::limits).collect()
}

/// Whether `bytes` more would stay below the brink of every limit, and fit the machine.
pub fn has_room_for(bytes: Bytes) -> bool {
    let fits = || {
        limits().iter().all(|limit| !limit.is_past(BRINK, bytes))
            && machine_available().is_none_or(|available| bytes < available)
    };
    bytes.is_zero() || now_or_once_released(fits)
}

fn now_or_once_released(fits: impl Fn() -> bool) -> bool {
    let have_gone = |releasing| os::within(RELEASE_PATIENCE, || Arc::strong_count(releasing) == 1);
    let releasing = RELEASING.get().filter(|releasing| Arc::strong_count(releasing) > 1);
    fits() || (releasing.is_some_and(have_gone) && fits())
}

/// Drops `pages` on another thread, or here if there is none.
pub fn release_meanwhile(pages: impl Send + 'static) {
    let pages_first = (pages, RELEASING.get_or_default().clone());
    let _ = os::spawn(c"gpuslice-free", move || drop(pages_first));
}

pub fn after_fork() {
    RELEASING.forget();
}

/// What the machine could give without swapping.
fn machine_available() -> Option<Bytes> {
    field(&fs::read_to_string("/proc/meminfo").ok()?, "MemAvailable:").map(|kib| Bytes::new(1024).times(kib))
}

fn field(table: &str, name: &str) -> Option<u64> {
    table
        .lines()
        .map(str::split_whitespace)
        .find_map(|mut words| (words.next()? == name).then(|| words.next()?.parse().ok())?)
}

fn number(path: PathBuf) -> Option<u64> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

impl Lineage {
    /// From the texts of `/proc/self/cgroup` and `/proc/self/mountinfo`. Where both versions are mounted,
    /// the memory controller is version 1's if that has one.
    fn find(cgroups: &str, mounts: &str) -> Option<Self> {
        let has_memory = |list: &str| list.split(',').any(|name| name == "memory");
        let own = |wanted: &dyn Fn(&str) -> bool| {
            cgroups
                .lines()
                .filter_map(|line| line.split_once(':')?.1.split_once(':'))
                .find(|(controllers, _)| wanted(controllers))
        };
        let (names, kind, (_, path)) = match own(&has_memory) {
            Some(own) => (&V1, "cgroup", own),
            None => (&V2, "cgroup2", own(&str::is_empty)?),
        };
        // A later mount covers an earlier one.
        mounts.lines().rev().find_map(|line| {
            let (mount, filesystem) = line.split_once(" - ")?;
            let (mut mount, mut filesystem) = (mount.split(' ').skip(3), filesystem.split(' '));
            let (root, point) = (mount.next()?, Path::new(mount.next()?));
            if filesystem.next()? != kind || (kind == "cgroup" && !has_memory(filesystem.nth(1)?)) {
                return None;
            }
            let own = point.join(Path::new(path).strip_prefix(root).ok()?);
            let folders =
                own.ancestors().take_while(|folder| folder.starts_with(point)).map(Path::to_path_buf);
            Some(Self { folders: folders.collect(), names })
        })
    }

    fn limits(&self) -> impl Iterator<Item = Limit> {
        self.folders.iter().filter_map(|folder| {
            let bytes = number(folder.join(self.names.limit)).filter(|bytes| *bytes < UNLIMITED)?;
            Some(Limit { bytes: Bytes::new(bytes), folder: folder.clone(), names: self.names })
        })
    }
}

impl Limit {
    /// The same for every process under this limit, in any container.
    pub fn id(&self) -> u64 {
        self.folder.metadata().map_or(0, |folder| folder.ino())
    }

    /// Whether `coming` more bytes would take the cgroup past `percent` of its limit, in memory that the
    /// kernel cannot simply drop.
    pub fn is_past(&self, percent: u64, coming: Bytes) -> bool {
        let mark = Bytes::new(self.bytes.get() / 100 * percent);
        let usage = Bytes::new(number(self.folder.join(self.names.usage)).unwrap_or(0)) + coming;
        let cache = || {
            let stat = fs::read_to_string(self.folder.join("memory.stat")).unwrap_or_default();
            self.names.cache.iter().filter_map(|name| field(&stat, name)).map(Bytes::new).sum()
        };
        usage > mark && usage - cache() > mark
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;
    use std::sync::atomic::Ordering::SeqCst;

    use super::*;

    fn write(folder: &Path, files: &[(&str, &str)]) {
        fs::create_dir_all(folder).unwrap();
        files.iter().for_each(|(name, text)| fs::write(folder.join(name), text).unwrap());
    }

    #[test]
    fn pages_that_are_being_given_back_count_as_room() {
        struct Slow(Arc<AtomicBool>);
        impl Drop for Slow {
            fn drop(&mut self) {
                std::thread::sleep(Duration::from_millis(50));
                self.0.store(true, SeqCst);
            }
        }
        let are_free = Arc::new(AtomicBool::new(false));
        release_meanwhile(Slow(are_free.clone()));
        assert!(now_or_once_released(|| are_free.load(SeqCst)));
        assert!(!now_or_once_released(|| false));
    }

    #[test]
    fn version_2_finds_a_limit_further_up_and_leaves_out_the_page_cache() {
        let mount = tempfile::tempdir().unwrap();
        let stat = "anon 500\nactive_file 100\ninactive_file 200\n";
        write(&mount.path().join("pod/app"), &[("memory.max", "max\n")]);
        write(
            &mount.path().join("pod"),
            &[("memory.max", "1000\n"), ("memory.current", "900\n"), ("memory.stat", stat)],
        );
        let mounts = format!("30 1 0:26 / {} rw shared:4 - cgroup2 cgroup2 rw\n", mount.path().display());
        let limits: Vec<_> = Lineage::find("0::/pod/app\n", &mounts).unwrap().limits().collect();
        assert_eq!(limits.iter().map(|limit| limit.bytes.get()).collect::<Vec<_>>(), [1000]);
        assert!(!limits[0].is_past(80, Bytes::new(200)));
        assert!(limits[0].is_past(80, Bytes::new(201)));
    }

    #[test]
    fn version_1_wins_on_a_hybrid_machine_and_a_container_sees_only_its_own_folder() {
        let mount = tempfile::tempdir().unwrap();
        write(mount.path(), &[("memory.limit_in_bytes", "2000\n"), ("memory.usage_in_bytes", "1700\n")]);
        let mounts = format!(
            "30 1 0:26 /kubepods/c1 {} ro - cgroup cgroup rw,memory\n\
             31 1 0:27 /kubepods/c1 /sys/fs/cgroup/cpu ro - cgroup cgroup rw,cpu\n\
             32 1 0:28 / /sys/fs/cgroup/unified ro - cgroup2 cgroup2 rw\n",
            mount.path().display()
        );
        let lineage = Lineage::find("5:cpu:/kubepods/c1\n4:memory:/kubepods/c1\n0::/\n", &mounts).unwrap();
        assert_eq!(lineage.folders, [mount.path()]);
        assert!(lineage.limits().next().unwrap().is_past(80, Bytes::ZERO));
        write(mount.path(), &[("memory.limit_in_bytes", "9223372036854771712\n")]);
        assert_eq!(lineage.limits().count(), 0);
    }
}
