//! Copies the shim, the `gpuslice` binary and the Python package to the host, for the kubelet to mount.
//!
//! Running pods have the shim mapped, and their containers restart with the paths that they were first
//! given. So each build has a folder named after its content, and no file in it is ever replaced.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Context;
use gpuslice_api::Folder;
use ring::digest;

use super::files;
use crate::layout::Part;

/// How much of its content's hash names a build.
const NAME_BYTES: usize = 8;

/// A file's place in a build, its content and its mode.
type File = (PathBuf, Vec<u8>, u32);

/// Installs the build under `prefix` in `builds`, and returns its folder.
pub fn install(prefix: &Path, builds: &Path) -> anyhow::Result<PathBuf> {
    let root = Path::new("");
    let mut contents = vec![(Part::Preload.under(root), Folder::preload_line().into_bytes(), 0o444)];
    for place in [Folder::at(root).shim_file(), Part::Binary.under(root), Part::Python.under(root)] {
        gather(prefix, place, &mut contents)?;
    }
    contents.sort();
    let build = builds.join(version(&contents));
    for (place, content, mode) in &contents {
        let path = build.join(place);
        if !path.is_file() {
            let mut folders = place.ancestors().skip(1);
            folders
                .try_for_each(|folder| files::folder(&build.join(folder), 0o755))
                .and_then(|()| files::write(&path, content, *mode))
                .with_context(|| format!("cannot install {}", path.display()))?;
        }
    }
    Ok(build)
}

/// Deletes the builds beside `own` that are not `in_use`.
pub fn prune(own: &Path, in_use: &BTreeSet<String>) -> anyhow::Result<()> {
    for entry in fs::read_dir(own.parent().unwrap_or(own))? {
        let entry = entry?;
        let name = entry.file_name().display().to_string();
        let is_build = name.len() == 2 * NAME_BYTES && name.bytes().all(|digit| digit.is_ascii_hexdigit());
        if is_build && !in_use.contains(&name) {
            fs::remove_dir_all(entry.path()).with_context(|| format!("cannot remove the build {name}"))?;
            tracing::info!("removed the build {name}, which no pod uses");
        }
    }
    Ok(())
}

/// Adds the file at `place`, or every file under it.
fn gather(prefix: &Path, place: PathBuf, contents: &mut Vec<File>) -> anyhow::Result<()> {
    let source = prefix.join(&place);
    let unreadable = || format!("cannot read {}", source.display());
    if source.is_dir() {
        for entry in fs::read_dir(&source).with_context(unreadable)? {
            gather(prefix, place.join(entry.with_context(unreadable)?.file_name()), contents)?;
        }
    } else {
        contents.push((place, fs::read(&source).with_context(unreadable)?, 0o555));
    }
    Ok(())
}

fn version(contents: &[File]) -> String {
    let mut hash = digest::Context::new(&digest::SHA256);
    for part in
        contents.iter().flat_map(|(place, content, _)| [place.as_os_str().as_encoded_bytes(), content])
    {
        hash.update(&part.len().to_le_bytes());
        hash.update(part);
    }
    hash.finish().as_ref().iter().take(NAME_BYTES).map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    fn install_shim(shim: &str, builds: &Path) -> PathBuf {
        let prefix = tempfile::tempdir().unwrap();
        for (folder, file, content) in
            [("lib", "libgpuslice.so", shim), ("bin", "gpuslice", "binary"), ("python/a/b", "c.py", "code")]
        {
            fs::create_dir_all(prefix.path().join(folder)).unwrap();
            fs::write(prefix.path().join(folder).join(file), content).unwrap();
        }
        install(prefix.path(), builds).unwrap()
    }

    #[test]
    fn neither_a_restart_nor_an_upgrade_touches_an_installed_shim() {
        let builds = tempfile::tempdir().unwrap();
        let old = install_shim("old", builds.path());
        let shim = old.join("lib/libgpuslice.so");
        let inode = fs::metadata(&shim).unwrap().ino();

        assert_eq!(install_shim("old", builds.path()), old);
        let new = install_shim("new", builds.path());

        assert_eq!(fs::metadata(&shim).unwrap().ino(), inode);
        assert_eq!(fs::read_to_string(shim).unwrap(), "old");
        assert_eq!(fs::read_to_string(new.join("lib/libgpuslice.so")).unwrap(), "new");
        assert_eq!(fs::read_to_string(new.join("python/a/b/c.py")).unwrap(), "code");
        assert_eq!(
            fs::read_to_string(new.join("ld.so.preload")).unwrap(),
            "/run/gpuslice/lib/libgpuslice.so\n"
        );
    }

    #[test]
    fn pruning_takes_unused_builds_and_nothing_else() {
        let builds = tempfile::tempdir().unwrap();
        let [unused, used, own] = ["1", "2", "3"].map(|shim| install_shim(shim, builds.path()));
        let pairings = builds.path().join("pairings");
        fs::create_dir(&pairings).unwrap();
        prune(&own, &[&used, &own].map(|build| build.file_name().unwrap().display().to_string()).into())
            .unwrap();
        assert_eq!([unused, used, own, pairings].map(|path| path.exists()), [false, true, true, true]);
    }
}
